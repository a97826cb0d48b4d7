"""Trees of shardings as JSON. Reading one imports nothing and calls none of the user's code."""

import collections
import functools
import keyword
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import DictKey, GetAttrKey


def tupled(data: Any) -> Any:
    return tuple(map(tupled, data)) if isinstance(data, list) else data


def to_json(node: Any) -> Any:
    if node is None:
        return None
    if isinstance(node, NamedSharding):
        return {"spec": list(node.spec)}
    entries = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    keys, children = [path[0] for path, _ in entries], [to_json(child) for _, child in entries]
    kind = type(node)
    if kind in (tuple, list):
        return {kind.__name__: children}
    has_fields = all(isinstance(key, GetAttrKey) and _is_field(key.name) for key in keys)
    if has_fields and not isinstance(node, dict):
        fields = [key.name for key in keys]
        return {"record": children, "keys": fields, "type": f"{kind.__module__}:{kind.__qualname__}"}
    names = [key.key if isinstance(key, DictKey) else str(key).strip(".[]") for key in keys]
    if all(map(_is_plain, names)):
        return {"dict" if kind is dict else "ordered": children, "keys": names}
    return {"ordered": children, "keys": list(map(repr, names))}


def from_json(data: Any, mesh: Any) -> Any:
    return _node(data, functools.cache(lambda spec: NamedSharding(mesh, PartitionSpec(*spec))))


def _node(data: Any, sharding: Callable[[Any], NamedSharding]) -> Any:
    each = lambda children: [_node(child, sharding) for child in children]
    match data:
        case None:
            return None
        case {"spec": spec}:
            return sharding(tupled(spec))
        case {"tuple": children}:
            return tuple(each(children))
        case {"list": children}:
            return each(children)
        case {"dict": children, "keys": keys}:
            return dict(zip(tupled(keys), each(children)))
        case {"ordered": children, "keys": keys}:
            return collections.OrderedDict(zip(tupled(keys), each(children)))
        case {"record": children, "keys": keys, "type": name}:
            return tuple.__new__(_named_tuple(name, tupled(keys)), each(children))
    raise ValueError(f"{data!r:.60} is not a tree of shardings")


def _named_tuple(name: str, fields: Sequence[str]) -> Any:
    """The class itself if it is a named tuple that is already imported, as Optax's are; else a look-alike."""
    module, _, qualified = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type) and issubclass(found, tuple) and getattr(found, "_fields", None) == fields:
        return found
    return _look_alike(module, qualified, fields)


@functools.cache
def _look_alike(module: str, qualified: str, fields: Sequence[str]) -> type:
    base = collections.namedtuple("Record", fields)  # type: ignore[misc]
    return type(qualified.rpartition(".")[2], (base,), {"__module__": module, "__qualname__": qualified})


def _is_field(name: str) -> bool:
    return name.isidentifier() and not name.startswith("_") and not keyword.iskeyword(name)


def _is_plain(key: Any) -> bool:
    return all(map(_is_plain, key)) if type(key) is tuple else type(key) in (str, int, bool)
