"""Sorts and top-k, with one device's order among ties."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshard.collectives.halo import Piece, fetch_rows
from jaxshard.collectives.rounds import resized
from jaxshard.ir.program import Op
from jaxshard.ir.traits import Trait
from jaxshard.rules.rule import Rule, builtin, dims
from jaxshard.rules.site import Site

_FLOPS_A_COMPARISON = 40
_COLUMNSORT_PASSES = 4


@builtin("sort", traits=Trait.PLAIN | Trait.ANY_WIDTH)
def _sort(op: Op, *, dimension: int, num_keys: int, counter: int | None = None, **_: Any) -> Rule:
    """`counter` is an operand that holds each element's position, as in `argsort`."""
    x = op.inputs[0]
    size = x.shape[dimension]

    def run(site: Site, *shards: Any) -> Sequence[Any]:
        if not (axes := site.axes(0, dimension)):
            return site.bind(*shards)
        parts, rows = site.parts(0, dimension), site.local_shape(0)[dimension]
        height = rows + -rows % math.lcm(2, parts)
        column = lambda a: resized(jnp.moveaxis(a, dimension, -1), height, x.ndim - 1)
        positions = site.positions(0, dimension)
        # A first key sends padding to the end. The position, as a last key, puts ties in a stable order.
        first = [~column(positions < size)] if height * parts > size else []
        keys = [*first, *map(column, shards[:num_keys]), column(positions)]
        carried = [column(a) for i, a in enumerate(shards) if i >= num_keys and i != counter]
        columns = _columnsort([*keys, *carried], len(keys), axes)[len(first) :]
        origins = columns.pop(num_keys)
        if counter is not None:
            columns.insert(counter, origins.astype(shards[counter].dtype))
        starts = range(0, rows * parts, rows)
        dealt = (fetch_rows([a], [Piece(0, 0, size)], starts, rows, x.ndim - 1, axes) for a in columns)
        return [jnp.moveaxis(a, -1, dimension) for a in dealt]

    return Rule(
        ([dims(x)] * len(op.inputs), [dims(x)] * len(op.outputs)),
        exchanged=[dimension],
        fits={dimension: lambda parts: size >= 2 * parts * (parts - 1) ** 2},
        flops=_FLOPS_A_COMPARISON * x.size * math.log2(max(size, 2)),
        repeats={dimension: _COLUMNSORT_PASSES},
        run=run,
    )


def _columnsort(arrays: list[Any], keys: int, axes: tuple[str, ...]) -> list[Any]:
    """Leighton's columnsort along the last dimension; each device holds one column."""
    parts, me, last = lax.axis_size(axes), lax.axis_index(axes), arrays[0].ndim - 1
    shape, half = arrays[0].shape, arrays[0].shape[-1] // 2
    ordered = lambda columns: lax.sort(tuple(columns), num_keys=keys, is_stable=False)
    swapped = lambda a: lax.all_to_all(a, axes, last, last, tiled=True)
    dealt = ordered(swapped(a.reshape(*shape[:-1], -1, parts).mT.reshape(shape)) for a in ordered(arrays))
    near = ordered(map(swapped, dealt))
    # Every element is now within half a column of its place, so only the seams are left to sort.
    up = [(rank, rank + 1) for rank in range(parts - 1)]
    down = [pair[::-1] for pair in up]
    seams = ordered(jnp.concatenate([lax.ppermute(a[..., half:], axes, up), a[..., :half]], -1) for a in near)
    return [
        jnp.concatenate(
            [
                jnp.where(me == 0, a[..., :half], seam[..., half:]),
                jnp.where(me == parts - 1, a[..., half:], lax.ppermute(seam[..., :half], axes, down)),
            ],
            -1,
        )
        for a, seam in zip(near, seams)
    ]


@builtin("top_k", traits=Trait.PLAIN)
def _top_k(op: Op, *, k: int, axis: int, **_: Any) -> Rule:
    (value,) = op.inputs
    size = value.shape[axis]

    def run(site: Site, x: Any) -> Sequence[Any]:
        if not (axes := site.axes(0, axis)):
            return site.bind(x)
        # No value ranks below every NaN on every backend, so padding is not masked but outnumbered.
        spare = -size % site.parts(0, axis)
        best, indices = site.bind(x, k=k + spare)
        indices += site.offset(0, axis)
        if spare:
            real_first = lax.sort((indices >= size, best, indices), axis)[1:]
            best, indices = (resized(a, k, axis) for a in real_first)
        gathered = lambda a: lax.all_gather(a, axes, axis=axis, tiled=True)
        best, picks = site.bind(gathered(best))
        return [best, jnp.take_along_axis(gathered(indices), picks, axis, mode="clip")]

    return Rule(
        ([dims(value)], [dims(value, [axis])] * 2),
        exchanged=[axis],
        fits={axis: lambda parts: k + -size % parts <= -(-size // parts)},
        flops=_FLOPS_A_COMPARISON * value.size,
        run=run,
    )


@builtin("approx_top_k", traits=Trait.PURE | Trait.TOTAL)
def _approximate_top_k(op: Op, *, reduction_dimension: int, **_: Any) -> Rule:
    names = dims(op.inputs[0], [int(np.mod(reduction_dimension, op.inputs[0].ndim))])
    return Rule(([names], [names] * 2), flops=_FLOPS_A_COMPARISON * op.inputs[0].size)
