"""`shifts`: copies of an array, each moved by a static offset. What enters at the edges holds anything."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxshard.ir.program import Op, Shape
from jaxshard.ir.traits import Trait
from jaxshard.rules.rule import Rule, Work, builtin, dims
from jaxshard.rules.site import Site
from jaxshard.rules.slicing import fetch_window


class _Halos(NamedTuple):
    before: list[Any]  # one array, or none
    after: list[Any]
    depth: int  # the rows before


def shifts(x: Any, *, offsets: Sequence[Shape]) -> list[Any]:
    return [lax.pad(x, jnp.zeros((), x.dtype), [(rows, -rows, 0) for rows in offset]) for offset in offsets]


@builtin("shifts", traits=Trait.MOVES | Trait.READS_NEIGHBOURS)
def _shifts(op: Op, *, offsets: Sequence[Shape]) -> Rule:
    (value,) = op.inputs
    moved = [dim for dim in range(value.ndim) if any(offset[dim] for offset in offsets)]

    def run(site: Site, x: Any) -> Sequence[Any]:
        crossed = [dim for dim in site.split_dims(0) if dim in moved]
        halos: dict[int, _Halos] = {}
        framed = x
        for dim in crossed:  # the halos of one dimension travel on with the next one's, as its corners
            rows, steps = x.shape[dim], [0, *(offset[dim] for offset in offsets)]
            fetch = functools.partial(fetch_window, site, 0, framed, dim, step=rows)
            sides = ((-max(steps), max(steps)), (rows, -min(steps)))
            before, after = ([fetch(start, length=length)] if length else [] for start, length in sides)
            halos[dim] = _Halos(before, after, max(steps))
            framed = lax.concatenate([*before, framed, *after], dim)

        def shifted(offset: Shape) -> Any:
            """Slices of `framed` would make XLA store it. Joined where they are read, the parts fuse."""
            result, starts = x, dict[int, int]()
            for dim, (before, after, depth) in halos.items():
                first, last = ([_cropped(part, starts, x.shape) for part in side] for side in (before, after))
                result = _rows_of([*first, result, *last], depth - offset[dim], x.shape[dim], dim)
                starts[dim] = depth - offset[dim]
            within = tuple(0 if dim in halos else rows for dim, rows in enumerate(offset))
            return shifts(result, offsets=[within])[0]

        return list(map(shifted, offsets))

    return Rule(
        ([dims(value)], [dims(value)] * len(offsets)),
        exchanged=moved,
        linear=[0],
        work=Work.FUSED,
        touches=[0],
        run=run,
    )


def _cropped(x: Any, starts: Mapping[int, int], shape: Shape) -> Any:
    for dim, start in starts.items():
        x = lax.slice_in_dim(x, start, start + shape[dim], axis=dim)
    return x


def _rows_of(parts: Sequence[Any], start: int, length: int, dim: int) -> Any:
    """A slice of the concatenation of `parts`."""
    edges = itertools.pairwise(itertools.accumulate((part.shape[dim] for part in parts), initial=-start))
    return lax.concatenate(
        [
            lax.slice_in_dim(part, max(-first, 0), min(end, length) - first, axis=dim)
            for part, (first, end) in zip(parts, edges)
            if first < length and end > 0
        ],
        dim,
    )
