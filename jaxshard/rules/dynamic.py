"""Slices and updates at a position that may be known only at run time."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshard.ir.layout import WHOLE
from jaxshard.ir.program import Op, Shape, Value
from jaxshard.ir.traits import Trait
from jaxshard.rules.rule import Rule, Way, Work, builtin, dims
from jaxshard.rules.site import Site
from jaxshard.rules.slicing import fetch_window


def _partial_dims(whole: Shape, window: Shape) -> list[int]:
    return [dim for dim, (size, taken) in enumerate(zip(whole, window)) if size != taken]


def _clamped(start: Any, last: int) -> Any:
    wide = start if start.dtype.itemsize >= 4 else jnp.asarray(start, np.int32)
    return jnp.clip(wide, 0, last).astype(np.int32)


def known_start(start: Value, last: int) -> int:
    return min(max(np.asarray(start.constant).item(), 0), last)


def _as_indices(starts: Sequence[Any], whole: Shape, window: Shape) -> list[Any]:
    return [_clamped(start, size - taken) for start, size, taken in zip(starts, whole, window)]


def _along(mask: Any, dim: int, like: Any) -> Any:
    return lax.broadcast_in_dim(mask, like.shape, [dim])


@builtin("dynamic_slice", traits=Trait.MOVES)
def _dynamic_slice(op: Op, *, slice_sizes: Shape) -> Rule:
    value = op.inputs[0]
    partial = _partial_dims(value.shape, slice_sizes)

    def run(site: Site, x: Any, *given: Any) -> Sequence[Any]:
        if not (crossed := set(site.split_dims(0)).intersection(partial)):
            return site.bind(x, *given, slice_sizes=site.local_shape(-1))
        starts = _as_indices(given, value.shape, slice_sizes)
        for dim in sorted(crossed):
            rows, held = (
                starts[dim] + lax.iota(np.int32, slice_sizes[dim]) - site.offset(0, dim),
                x.shape[dim],
            )
            x = jnp.take(x, rows, dim, mode="clip")
            x = jnp.where(_along((rows >= 0) & (rows < held), dim, x), x, 0)
            starts[dim] = np.int32(0)
        return site.bind(x, *starts, slice_sizes=site.local_shape(-1))

    return Rule(
        ([dims(value), *[[]] * value.ndim], [dims(value, partial)]),
        summed=partial,
        linear=[0],
        work=Work.FUSED,
        touches=[-1, -1],
        run=run,
    )


@builtin("dynamic_update_slice", traits=Trait.PLAIN | Trait.COPIES)
def _dynamic_update_slice(op: Op) -> Rule:
    """Every device gets the whole update, or, if its position is static, just the rows that it needs."""
    value, patch, *positions = op.inputs
    partial = _partial_dims(value.shape, patch.shape)

    def run(site: Site, x: Any, update: Any, *given: Any) -> Sequence[Any]:
        if not (crossed := set(site.split_dims(0)).intersection(partial)):
            return site.bind(x, update, *given)
        starts, inside = _as_indices(given, value.shape, patch.shape), {}
        for dim in sorted(crossed):
            held, first = x.shape[dim], starts[dim] - site.offset(0, dim)
            if site.axes(1, dim):
                start = known_start(positions[dim], value.shape[dim] - patch.shape[dim])
                update, starts[dim] = fetch_window(site, 1, update, dim, -start, held, held), np.int32(0)
                rows = lax.iota(np.int32, held) - first
            else:
                count = min(held, patch.shape[dim])
                starts[dim] = jnp.clip(first, 0, held - count)
                rows = starts[dim] + lax.iota(np.int32, count) - first
                update = jnp.take(update, rows, dim, mode="clip")
            inside[dim] = (rows >= 0) & (rows < patch.shape[dim])
        old = lax.dynamic_slice(x, starts, update.shape, allow_negative_indices=False)
        for dim, mask in inside.items():
            update = lax.select(_along(mask, dim, old), update, old)
        return site.bind(x, update, *starts)

    is_static = lambda dim: positions[dim].constant is not None and patch.shape[dim] > 1
    scalars = (WHOLE,) * value.ndim
    return Rule(
        ([dims(value), dims(patch, partial), *[[]] * value.ndim], [dims(value)]),
        others=[Way((dim, dim, *scalars, dim), exchanges=True) for dim in partial if is_static(dim)],
        linear=[0, 1],
        work=Work.UPDATE,
        touches=[1, 1],
        run=run,
    )
