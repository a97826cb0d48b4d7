"""Builds the gathers and scatters that replace one-hot products, over a *space* of positions."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshard.ir.builder import Builder
from jaxshard.ir.program import Shape, Value
from jaxshard.ir.source import Source
from jaxshard.ir.tracing import inline

# For one dimension of an array: an axis of the space, an index for each position, or None for all of it.
Coordinate = int | Value | None


def taken(builder: Builder, source: Source, x: Value, at: Sequence[Coordinate], space: Shape) -> Value:
    """In the shape of the space, followed by the dimensions that are taken whole. Indices are clamped."""
    access = _Access(x.shape, at, space)
    return inline(builder, source, access.take, x, *access.indices)[0]


def summed(builder: Builder, source: Source, terms: Value, at: Sequence[Coordinate], shape: Shape) -> Value:
    """The reverse of `taken`: an array of this shape, with the sum of the terms at each place."""
    access = _Access(shape, at, terms.shape[: terms.ndim - at.count(None)])
    return inline(builder, source, access.add, terms, *access.indices)[0]


class _Access:
    """Works on the array with its whole dimensions last, where each row is one piece of memory."""

    def __init__(self, shape: Shape, at: Sequence[Coordinate], space: Shape) -> None:
        axes = {dim: place for dim, place in enumerate(at) if isinstance(place, int) and shape[dim] > 1}
        indexed = {dim: place for dim, place in enumerate(at) if isinstance(place, Value) and shape[dim] > 1}
        whole = [dim for dim, place in enumerate(at) if place is None]
        self.order = [*sorted(axes, key=axes.__getitem__), *indexed, *whole]
        self.order += [dim for dim in range(len(shape)) if dim not in self.order]  # of size 1
        self.shape, self.indices, self.axes = shape, list(indexed.values()), tuple(sorted(axes.values()))
        self.ordered = tuple(shape[dim] for dim in self.order[: len(axes) + len(indexed) + len(whole)])
        self.result = (*space, *(shape[dim] for dim in whole))
        self.trailing = tuple(range(len(space), len(self.result)))
        picked = tuple(range(len(axes), len(axes) + len(indexed)))
        self.numbers = self.trailing, picked, picked, tuple(range(len(axes))), self.axes

    def take(self, x: Any, *indices: Any) -> Any:
        x = x.transpose(self.order).reshape(self.ordered)
        if not indices:
            return lax.broadcast_in_dim(x, self.result, self.axes + self.trailing)
        sizes = [size if dim >= x.ndim - len(self.trailing) else 1 for dim, size in enumerate(x.shape)]
        return lax.gather(
            x, jnp.stack(indices, -1), lax.GatherDimensionNumbers(*self.numbers), sizes, mode="clip"
        )

    def add(self, terms: Any, *indices: Any) -> Any:
        if indices:
            zeros, numbers = jnp.zeros(self.ordered, terms.dtype), lax.ScatterDimensionNumbers(*self.numbers)
            total = lax.scatter_add(zeros, jnp.stack(indices, -1), terms, numbers, mode="clip")
        else:
            total = terms.sum([axis for axis in range(terms.ndim) if axis not in self.axes + self.trailing])
        return total.reshape([self.shape[dim] for dim in self.order]).transpose(np.argsort(self.order))
