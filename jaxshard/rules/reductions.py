"""Reductions and cumulative operations."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshard.collectives.exact import exact_pmax, exact_pmin
from jaxshard.ir.program import Op
from jaxshard.ir.traits import Trait
from jaxshard.rules.rule import Rule, Work, builtin, dims
from jaxshard.rules.site import Site

_REDUCES = Trait.PLAIN | Trait.REDUCES | Trait.ANY_WIDTH
_COMBINE: dict[str, Any] = {
    "sum": lax.add,
    "prod": lax.mul,
    "max": lax.max,
    "min": lax.min,
    "logsumexp": jnp.logaddexp,
}


def identity(kind: str, dtype: Any) -> Any:
    """The value that leaves a reduction of this kind unchanged."""
    if kind in ("sum", "or", "xor", "prod"):
        return np.asarray(kind == "prod", dtype)
    if kind == "and":
        return ~np.zeros((), dtype)
    if jnp.issubdtype(dtype, jnp.inexact):
        return np.asarray(np.inf if kind == "min" else -np.inf, dtype)
    if dtype == np.bool_:
        return np.asarray(kind == "min")
    return np.asarray(jnp.iinfo(dtype).max if kind == "min" else jnp.iinfo(dtype).min, dtype)


def _factors(op: Op, axes: Sequence[int]) -> tuple[list[list[Hashable]], list[list[Hashable]]]:
    kept = [dim for dim in dims(op.inputs[0]) if dim not in axes]
    return [dims(value) for value in op.inputs], [kept] * len(op.outputs)


def _mesh_axes(site: Site, reduced: Sequence[int]) -> tuple[str, ...]:
    return tuple(axis for dim in reduced for axis in site.axes(0, dim))


def has_order(op: Op) -> bool:
    """Whether padding can be masked with a lowest or highest value."""
    return str(op.inputs[0].dtype).startswith(
        ("bool", "int", "uint", "bfloat", "float16", "float32", "float64")
    )


@builtin("reduce_sum", traits=_REDUCES)
def _sum(op: Op, *, axes: Sequence[int], **_: Any) -> Rule:
    return Rule(_factors(op, axes), summed=axes, linear=[0], flops=op.inputs[0].size, work=Work.REDUCTION)


@builtin("reduce_max", "reduce_min", "reduce_and", "reduce_or", traits=_REDUCES | Trait.IDEMPOTENT)
@builtin("reduce_prod", "reduce_xor", traits=_REDUCES)
def _reduce(op: Op, *, axes: Sequence[int], **_: Any) -> Rule:
    kind, dtype = op.name.removeprefix("reduce_"), op.inputs[0].dtype
    extremes = {"max": exact_pmax, "min": exact_pmin}
    if dtype == np.bool_:
        extremes |= {"or": exact_pmax, "and": exact_pmin}

    def run(site: Site, x: Any) -> Sequence[Any]:
        if not (mesh_axes := _mesh_axes(site, axes)):
            return site.bind(x)
        (partial,) = site.bind(site.masked(0, x, axes, identity(kind, dtype)))
        if kind in extremes:
            return [extremes[kind](partial, mesh_axes)]
        return site.bind(lax.all_gather(partial, mesh_axes), axes=(0,))

    exchanged = axes if has_order(op) and not (kind == "prod" and dtype == np.float16) else ()
    return Rule(
        _factors(op, axes), exchanged=exchanged, flops=op.inputs[0].size, work=Work.REDUCTION, run=run
    )


@builtin("reduce", traits=Trait.PLAIN)
def _custom_reduce(op: Op, *, dimensions: Sequence[int], **_: Any) -> Rule:
    return Rule(_factors(op, dimensions), flops=op.inputs[0].size, work=Work.REDUCTION)


@builtin("argmax", "argmin", traits=Trait.PLAIN)
def _arg_extreme(op: Op, *, axes: Sequence[int], index_dtype: Any) -> Rule:
    (dim,) = axes

    def run(site: Site, x: Any) -> Sequence[Any]:
        if not (mesh_axes := site.axes(0, dim)):
            return site.bind(x)
        x = site.masked(0, x, axes, identity(op.name.removeprefix("arg"), x.dtype))
        (index,) = site.bind(x)
        best = jnp.take_along_axis(x, jnp.expand_dims(index, dim), dim, mode="clip").squeeze(dim)
        (winner,) = site.bind(lax.all_gather(best, mesh_axes), axes=(0,))  # the first, as on one device
        indices = lax.all_gather(index + site.offset(0, dim).astype(index_dtype), mesh_axes)
        return [jnp.take_along_axis(indices, winner[None], 0, mode="clip")[0]]

    exchanged = axes if has_order(op) else ()
    return Rule(
        _factors(op, axes), exchanged=exchanged, flops=4 * op.inputs[0].size, work=Work.REDUCTION, run=run
    )


@builtin("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", traits=Trait.PLAIN | Trait.ANY_WIDTH)
def _cumulative(op: Op, *, axis: int, reverse: bool) -> Rule:
    """A local scan, then each device folds in the totals of those before it."""
    kind, (value,) = op.name.removeprefix("cum"), op.inputs

    def run(site: Site, x: Any) -> Sequence[Any]:
        if not (mesh_axes := site.axes(0, axis)):
            return site.bind(x)
        neutral, me = identity(kind, x.dtype), lax.axis_index(mesh_axes)
        (local,) = site.bind(site.masked(0, x, [axis], neutral))
        last = lax.index_in_dim(local, 0 if reverse else -1, axis)
        (totals,) = site.bind(lax.all_gather(last, mesh_axes, axis=axis, tiled=True))
        previous, is_first = (me + 1, me == site.parts(0, axis) - 1) if reverse else (me - 1, me == 0)
        earlier = jnp.where(is_first, neutral, lax.dynamic_slice_in_dim(totals, previous, 1, axis))
        return [_COMBINE[kind](earlier, local)]

    can_cross = has_order(op) or (
        kind in ("sum", "prod") and jnp.issubdtype(value.dtype, jnp.complexfloating)
    )
    return Rule(
        ([dims(value)], [dims(value)]),
        exchanged=[axis],
        whole=[] if can_cross and value.dtype != np.float16 else [axis],
        flops=4 * value.size * math.log2(max(value.shape[axis], 2)),
        run=run,
    )
