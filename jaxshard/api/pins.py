"""Spreads `in_shardings` and `out_shardings`, which are pytree prefixes, over the arrays of a call."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxshard.api.arguments import Structure, Tree, result_name
from jaxshard.errors import ShardingError
from jaxshard.ir.offloading import names_host_memory
from jaxshard.jax_internals import struct


def of_arguments(options: Any, structure: Structure) -> list[Any]:
    """One pin, or None, for each array."""
    pins = options.in_shardings
    if structure.has_keywords and type(pins) is tuple and len(pins) == len(structure.names):
        pins = (*pins, None)
    return _spread("in_shardings", pins, structure.tree, structure.name_of)


def of_results(options: Any, results: Tree) -> list[Any]:
    return _spread("out_shardings", options.out_shardings, results, result_name)


def of_call(options: Any, structure: Structure, results: Tree) -> tuple[list[Any], list[Any]]:
    return of_arguments(options, structure), of_results(options, results)


def in_pinned_memory(structs: Sequence[Any], options: Any, structure: Structure) -> tuple[Any, ...]:
    """A `NamedSharding` also says whether its array is in the host's memory."""
    if not any(isinstance(pin, NamedSharding) for pin in options.pins):
        return tuple(structs)
    moved = lambda x, pin: struct(x.shape, x.dtype, names_host_memory(pin), weak_type=x.weak_type)
    pairs = zip(structs, of_arguments(options, structure))
    return tuple(moved(x, pin) if isinstance(pin, NamedSharding) else x for x, pin in pairs)


def _spread(option: str, pins: Any, tree: Tree, name_of: Callable[[Any], str]) -> list[Any]:
    stand_in = tree.treedef.unflatten(range(tree.treedef.num_leaves))
    try:
        spread = jax.tree.broadcast(pins, stand_in, is_leaf=lambda pin: pin is None)
    except (ValueError, TypeError) as error:
        raise ShardingError(
            f"{option} does not fit the tree that it pins: {_first_mismatch(pins, stand_in, name_of)}. "
            "Give one entry for each item, with None for those left free. One pin may stand for a subtree."
        ) from error
    return tree.arrays_only(tree.treedef.flatten_up_to(spread))


def _first_mismatch(pins: Any, tree: Any, name_of: Callable[[Any], str], path: tuple[Any, ...] = ()) -> str:
    if isinstance(pins, PartitionSpec | NamedSharding | None):
        return ""
    (given, found), (children, wanted) = (
        jax.tree.flatten_with_path(node, is_leaf=lambda child, node=node: child is not node)  # type: ignore[misc]
        for node in (pins, tree)
    )
    if cast(Any, found) != wanted:
        show = lambda treedef: str(treedef).removeprefix("PyTreeDef(")[:-1][:200]
        return f"for {name_of(path)}, of the form {show(wanted)}, it has {show(found)}"
    below = (
        _first_mismatch(pin, child, name_of, path + key) for (key, pin), (_, child) in zip(given, children)
    )
    return next(filter(None, below), "")
