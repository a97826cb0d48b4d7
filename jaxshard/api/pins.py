"""Spreads `in_shardings` and `out_shardings`, which are pytree prefixes, over the arrays of a call."""

from collections.abc import Callable
from typing import Any, cast

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxshard.api.arguments import Structure, Tree, result_name
from jaxshard.errors import ShardingError


def _is_free(pin: Any) -> bool:
    return pin is None


def of_call(options: Any, structure: Structure, results: Tree) -> tuple[list[Any], list[Any]]:
    """One pin, or None, for each array of the arguments and for each of the results."""
    pins = options.in_shardings
    if structure.has_keywords and type(pins) is tuple and len(pins) == len(structure.names):
        pins = (*pins, None)
    return (
        _spread("in_shardings", pins, structure.tree, structure.name_of),
        _spread("out_shardings", options.out_shardings, results, result_name),
    )


def _spread(option: str, pins: Any, tree: Tree, name_of: Callable[[Any], str]) -> list[Any]:
    leaves, prefix = jax.tree.flatten(pins, is_leaf=_is_free)
    stand_in = tree.treedef.unflatten(range(tree.treedef.num_leaves))
    try:
        subtrees = cast(Any, prefix).flatten_up_to(stand_in)
    except (ValueError, TypeError) as error:
        raise ShardingError(
            f"{option} does not fit the tree that it pins: {_first_mismatch(pins, stand_in, name_of)}. "
            "Give one entry for each item, with None for those left free. One pin may stand for a subtree."
        ) from error
    return tree.arrays_only([pin for pin, subtree in zip(leaves, subtrees) for _ in jax.tree.leaves(subtree)])


def _first_mismatch(pins: Any, tree: Any, name_of: Callable[[Any], str], path: tuple[Any, ...] = ()) -> str:
    if _is_free(pins) or isinstance(pins, PartitionSpec | NamedSharding):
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
