"""Takes a call's arguments apart into arrays and a hashable rest, and puts them together again."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxshard.errors import ShardingError
from jaxshard.ir.offloading import is_on_host
from jaxshard.jax_internals import struct

HostValue = np.ndarray | np.generic | int | float | complex


class Tree(NamedTuple):
    """A pytree without its arrays. Other leaves, such as an Equinox module's functions, are part of it."""

    treedef: Any
    others: tuple[tuple[int, Any], ...]

    @staticmethod
    def of(tree: Any) -> tuple[list[Any], Tree]:
        leaves, treedef = jax.tree_util.tree_flatten(tree)
        if all(map(_is_array_type, set(map(type, leaves)))):
            return leaves, Tree(treedef, ())
        others = tuple([(i, leaf) for i, leaf in enumerate(leaves) if not is_array(leaf)])
        return list(filter(is_array, leaves)), Tree(treedef, others)

    @property
    def array_count(self) -> int:
        return self.treedef.num_leaves - len(self.others)

    def fill(self, arrays: Iterable[Any], keep_others: bool = True) -> Any:
        leaves = list(arrays)
        for position, leaf in self.others:
            leaves.insert(position, leaf if keep_others else None)
        return self.treedef.unflatten(leaves)

    def arrays_only(self, leaves: Sequence[Any]) -> list[Any]:
        """Of one entry for each leaf, those of the arrays."""
        skipped = dict(self.others)
        return [leaf for i, leaf in enumerate(leaves) if i not in skipped]

    def path_of(self, position: int) -> tuple[Any, ...]:
        """Of any leaf, array or not."""
        return Tree(self.treedef, ()).key_paths()[position]

    def key_paths(self) -> list[tuple[Any, ...]]:
        stand_in = self.treedef.unflatten(range(self.treedef.num_leaves))
        return self.arrays_only([path for path, _ in jax.tree.leaves_with_path(stand_in)])


def is_array(leaf: Any) -> bool:
    return _is_array_type(type(leaf))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def _is_array_type(kind: type) -> bool:
    return issubclass(kind, HostValue | jax.Array | jax.core.Tracer | jax.ShapeDtypeStruct)


def result_name(path: Sequence[Any]) -> str:
    return "result" + jax.tree_util.keystr(tuple(path))


class Structure(NamedTuple):
    """Everything about a call but its arrays."""

    tree: Tree  # of the dynamic arguments: those with a position, then a dict of any that have none
    has_keywords: bool
    statics: tuple[tuple[int | str, Any], ...]
    names: tuple[str, ...]  # of the dynamic arguments that have a position
    donated: frozenset[int | str]  # among the dynamic arguments
    # The type and hash of each static argument and leaf. As under jit, these tell 1 from 1.0, and an object
    # from itself before it changed.
    hashes: tuple[tuple[type, int], ...] = ()

    def arguments(self, dynamic: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """What to call the function with."""
        args = list(dynamic)
        kwargs = dict(args.pop()) if self.has_keywords else {}
        for key, value in self.statics:
            if isinstance(key, int):
                args.insert(key, value)
            else:
                kwargs[key] = value
        return args, kwargs

    def name_of(self, path: Sequence[Any]) -> str:
        """A path in the dynamic arguments, such as `batch['x']`."""
        if path and path[0].idx < len(self.names):
            return self.names[path[0].idx] + jax.tree_util.keystr(tuple(path[1:]))
        if len(path) > 1:
            return path[1].key + jax.tree_util.keystr(tuple(path[2:]))
        return "the keywords" if path else f"the arguments ({', '.join(self.names)})"

    def paths(self) -> list[str]:
        return list(map(self.name_of, self.tree.key_paths()))

    def donated_arrays(self) -> frozenset[int]:
        owner = lambda path: path[0].idx if path[0].idx < len(self.names) else path[1].key
        return frozenset(i for i, path in enumerate(self.tree.key_paths()) if owner(path) in self.donated)


class Binder:
    """Binds keywords to positions, and sets the static arguments aside."""

    def __init__(self, fn: Callable[..., Any], static: tuple[Any, Any], donated: tuple[Any, Any]) -> None:
        try:
            self.signature = inspect.signature(fn, follow_wrapped=not isinstance(fn, type))
        except ValueError:
            self.signature = inspect.signature(lambda *args, **kwargs: None)
        parameters = self.signature.parameters.values()
        self.positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self.rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), None)
        self.takes_any_name = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.static, self.donated = self._selected("static", *static), self._selected("donate", *donated)
        if both := self.static & self.donated:
            raise ShardingError(
                f"The arguments {sorted(both, key=str)} are both static and donated. Choose one."
            )
        self._roles = functools.cache(self._sort_out)

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], Structure]:
        positional, keywords, static, names, donated = self._roles(len(args), *kwargs)
        given = (*args, *kwargs.values())
        dynamic = tuple(map(given.__getitem__, positional))
        arrays, tree = Tree.of((*dynamic, {name: given[i] for name, i in keywords}) if keywords else dynamic)
        statics = tuple([(place, given[i]) for place, i in static]) if static else ()
        hashes = []
        for place, value in statics + tree.others:
            try:
                hashes.append((type(value), hash(value)))
            except TypeError as error:
                if len(hashes) < len(statics):
                    subject = f"The static argument {self._name(place)}"
                else:
                    subject = Structure(tree, True, (), names, donated).name_of(tree.path_of(place))
                raise ShardingError(
                    f"{subject} is a {type(value).__name__}, which is not hashable. Pass arrays, in pytrees, "
                    "as ordinary arguments, and anything else as a tuple or a frozen dataclass."
                ) from error
        return arrays, Structure(tree, bool(keywords), statics, names, donated, tuple(hashes))

    def _sort_out(self, count: int, *keywords: str) -> tuple[Any, ...]:
        """Which of `count` positions and `keywords` play which part. A call's values do not matter."""
        bound = self.signature.bind(*range(count), **{name: i for i, name in enumerate(keywords, count)})
        places: list[tuple[Any, Any]] = [*enumerate(bound.args), *sorted(bound.kwargs.items())]
        is_among = lambda chosen, at: at in chosen or (isinstance(at, int) and at - len(bound.args) in chosen)
        dynamic = [(place, key) for place, key in places if not is_among(self.static, place)]
        renumbered = {place: i if isinstance(place, int) else place for i, (place, _) in enumerate(dynamic)}
        return (
            [key for place, key in dynamic if isinstance(place, int)],
            [(place, key) for place, key in dynamic if isinstance(place, str)],
            [(place, key) for place, key in places if is_among(self.static, place)],
            tuple(self._name(place) for place, _ in dynamic if isinstance(place, int)),
            frozenset(new for place, new in renumbered.items() if is_among(self.donated, place)),
        )

    def _name(self, key: int | str) -> str:
        if isinstance(key, str):
            return key
        beyond = key - len(self.positional)
        return self.positional[key] if beyond < 0 else f"{self.rest}[{beyond}]"

    def _selected(self, option: str, numbers: Any, names: Any) -> frozenset[int | str]:
        """Both the position and the name of each chosen argument."""
        numbers = [numbers] if isinstance(numbers, int) else list(numbers or ())
        names = [names] if isinstance(names, str) else list(names or ())
        count = len(self.positional)
        unknown = [n for n in numbers if not isinstance(n, int) or not (self.rest or -count <= n < count)]
        unknown += [n for n in names if n not in self.signature.parameters and not self.takes_any_name]
        if unknown:
            raise ShardingError(
                f"{option}_argnums or {option}_argnames has {unknown}, but the function's parameters are "
                f"{list(self.signature.parameters)}."
            )
        numbers += [self.positional.index(name) for name in names if name in self.positional]
        return frozenset([*numbers, *names, *(self.positional[n] for n in numbers if 0 <= n < count)])


def structs_of(arrays: Sequence[Any], structure: Structure) -> tuple[jax.ShapeDtypeStruct, ...]:
    """Shapes, dtypes and memories alone: a mesh must not leak into the trace."""
    avals: list[Any] = []
    try:
        avals.extend(map(jax.typeof, arrays))
    except (TypeError, OverflowError) as error:
        raise ShardingError(
            f"{structure.paths()[len(avals)]} is not a value that JAX can take. Convert it, or make it "
            f"static. {error}"
        ) from None
    for i, aval in enumerate(avals):
        if aval.sharding.spec.unreduced or not all(isinstance(size, int) for size in aval.shape):
            raise ShardingError(
                f"{structure.paths()[i]} is {aval}, which has a symbolic size or an unreduced axis. "
                "Give it a fixed shape, and finish its sum with jax.reshard."
            )
    return tuple(struct(aval.shape, aval.dtype, is_on_host(aval), weak_type=aval.weak_type) for aval in avals)


def arrivals_of(arrays: Sequence[Any]) -> list[Any]:
    """The sharding of each argument that has one."""
    return [None if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None) for x in arrays]


def refuse_structs(arrays: Sequence[Any], structure: Structure) -> None:
    for i, array in enumerate(arrays):
        if isinstance(array, jax.ShapeDtypeStruct):
            raise ShardingError(
                f"{structure.paths()[i]} is a ShapeDtypeStruct, which has no values. Only `plan` and `lower` "
                "take those; pass an array here."
            )
