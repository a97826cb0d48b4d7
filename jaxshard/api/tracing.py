"""Traces the user's function on one device's shapes."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType

from jaxshard.api.arguments import Structure, Tree, is_array
from jaxshard.errors import ShardingError
from jaxshard.trace import to_jaxpr

NO_MESH = AbstractMesh((), ())


@dataclass(frozen=True, eq=False)
class Traced:
    closed: Any  # the jaxpr
    results: Tree
    axis: str | None = None  # the one that bare specs inside the function name, if no mesh was known

    @property
    def outer_tracers(self) -> list[Any]:
        """Values of an enclosing transformation that the function closes over."""
        return [const for const in self.closed.consts if isinstance(const, jax.core.Tracer)]

    def result_paths(self) -> list[str]:
        return ["result" + jax.tree_util.keystr(path) for path in self.results.key_paths()]


def auto_axes(mesh: Any) -> AbstractMesh:
    return AbstractMesh(tuple(mesh.shape.values()), tuple(mesh.shape), (AxisType.Auto,) * len(mesh.shape))


def under(mesh: AbstractMesh, work: Callable[[], Any]) -> Any:
    """JAX lets a context mesh of one size give way to another only through the empty one."""
    with jax.sharding.use_abstract_mesh(NO_MESH), jax.sharding.use_abstract_mesh(mesh):
        return work()


def trace_call(fn: Callable[..., Any], structure: Structure, structs: Sequence[Any], mesh: Any) -> Traced:
    trees = []

    def flat(*arrays: Any) -> list[Any]:
        dynamic = structure.tree.fill(arrays)
        args, kwargs = structure.arguments(dynamic)
        returned = fn(*args, **kwargs)
        _refuse_mutation(dynamic, arrays, returned, structure)
        results, tree = Tree.of(returned)
        trees.append(tree)
        return results

    attempt = lambda mesh: (under(mesh, lambda: to_jaxpr(lambda *xs: flat(*xs), *structs)), trees[-1])
    context = NO_MESH if mesh is None else auto_axes(mesh)
    try:
        return Traced(*attempt(context))
    except (RuntimeError, ValueError) as error:
        if isinstance(error, ShardingError) or not (found := _unknown_axis(error, attempt, mesh)):
            raise
        axis, cause = found, error
    if mesh is None:
        try:
            return Traced(*attempt(AbstractMesh((jax.device_count(),), (axis,), (AxisType.Auto,))), axis)
        except ValueError as error:
            if not (other := _unknown_axis(error, attempt, context)):
                raise
            raise ShardingError(
                f"Pins inside the function name the axes {axis!r} and {other!r}. More than one needs a `mesh`."
            ) from error
    raise ShardingError(
        f"A pin inside the function names the axis {axis!r}, but the mesh has {list(mesh.shape)}. Use one of those."
    ) from cause


def _unknown_axis(error: Exception, attempt: Callable[[AbstractMesh], Any], mesh: Any) -> str | None:
    """The axis in a bare spec that JAX could not resolve. It names one only when there is some mesh."""
    if found := re.search(r"Resource axis: (\S+) of .* is not found in mesh", str(error)):
        return found[1]
    if mesh is None and "non-empty mesh" in str(error):
        probe = AbstractMesh((1,), ("",), (AxisType.Auto,))
        try:
            attempt(probe)
        except ValueError as second:
            return _unknown_axis(second, attempt, probe)
        return "x"
    return None


def _refuse_mutation(dynamic: Any, arrays: Sequence[Any], returned: Any, structure: Structure) -> None:
    """The function works on copies of the containers, so a value written into one would be lost."""
    given = set(map(id, arrays))
    for name, argument in zip((*structure.names, "a keyword argument"), dynamic):
        written = [
            p for p, leaf in jax.tree.leaves_with_path(argument) if is_array(leaf) and id(leaf) not in given
        ]
        is_argument = lambda node: node is argument  # noqa: B023
        if written and not any(map(is_argument, jax.tree.leaves(returned, is_leaf=is_argument))):
            raise ShardingError(
                f"The function changes {name}{jax.tree_util.keystr(written[0])} in place, and the caller would "
                f"never see it. Return {name}, or change a copy. With Flax NNX, use nnx.split and nnx.merge."
            )
