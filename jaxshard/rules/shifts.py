"""`shifts`: copies of an array, each moved by a static offset. What enters at the edges holds anything."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxshard.program import Op, Shape
from jaxshard.rules.rule import Rule, Work, builtin, dims
from jaxshard.rules.site import Site
from jaxshard.rules.slicing import fetch_window


def shifts(x: Any, *, offsets: Sequence[Shape]) -> list[Any]:
    return [lax.pad(x, jnp.zeros((), x.dtype), [(rows, -rows, 0) for rows in offset]) for offset in offsets]


@builtin("shifts")
def _shifts(op: Op, *, offsets: Sequence[Shape]) -> Rule:
    (value,) = op.inputs
    moved = [dim for dim in range(value.ndim) if any(offset[dim] for offset in offsets)]

    def across(site: Site, x: Any, crossed: Sequence[int], wanted: Sequence[Shape]) -> dict[Shape, Any]:
        """Each halo is fetched once. Joined to `x` only where it is read, it needs no copy of `x`."""
        if not crossed:
            local = [
                [0 if site.axes(0, dim) else rows for dim, rows in enumerate(offset)] for offset in wanted
            ]
            return dict(zip(wanted, site.bind(x, offsets=local)))
        dim, found = crossed[0], {}
        rows, steps = x.shape[dim], sorted({offset[dim] for offset in wanted})
        before, after = max(steps[-1], 0), max(-steps[0], 0)
        halo = lambda start, length: [fetch_window(site, 0, x, dim, start, rows, length)] if length else []
        parts = [*halo(-before, before), x, *halo(rows, after)]
        for step in steps:
            alike = [offset for offset in wanted if offset[dim] == step]
            found |= across(site, _rows_of(parts, before - step, rows, dim), crossed[1:], alike)
        return found

    def run(site: Site, x: Any) -> Sequence[Any]:
        found = across(site, x, [dim for dim in site.split_dims(0) if dim in moved], offsets)
        return [found[offset] for offset in offsets]

    return Rule(
        ([dims(value)], [dims(value)] * len(offsets)),
        exchanged=moved,
        linear=[0],
        work=Work.FUSED,
        touches=[0],
        run=run,
    )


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
