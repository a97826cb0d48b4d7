"""How an array lies on the mesh.

Along each mesh axis a value is whole, split on one dimension, or *pending*: each device holds a part
of a sum not yet taken. A split need not divide. Shards are then padded at the end of the dimension,
and the padding holds anything.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jax.sharding import PartitionSpec

from jaxshard.ir.program import Shape, Value, dtype_name

# A value's *state* along one mesh axis is one of these, or the number of the dimension that it splits.
WHOLE = -1
PENDING = -2

Axes = tuple[str, ...]


class Grid(NamedTuple):
    """The mesh axes that have more than one device."""

    names: Axes
    sizes: tuple[int, ...]

    @staticmethod
    def of(mesh: Any) -> Grid:
        axes = {name: size for name, size in mesh.shape.items() if size > 1}
        return Grid(tuple(axes), tuple(axes.values()))

    def count(self, axes: Iterable[str]) -> int:  # type: ignore[override]
        """The number of devices along these axes together."""
        return math.prod([self.sizes[self.names.index(axis)] for axis in axes])

    def in_order(self, axes: Iterable[str]) -> Axes:
        return tuple(sorted(axes, key=self.names.index))


class Layout(NamedTuple):
    dims: tuple[Axes, ...]  # the axes that split each dimension, major first
    pending: Axes = ()

    @staticmethod
    def whole(ndim: int) -> Layout:
        return Layout(((),) * ndim)

    @staticmethod
    def from_states(states: Sequence[int], ndim: int, grid: Grid) -> Layout:
        axes_in = lambda state: tuple(name for name, s in zip(grid.names, states) if s == state)
        return Layout(tuple(map(axes_in, range(ndim))), axes_in(PENDING))

    @staticmethod
    def from_spec(spec: Iterable[Any], ndim: int, grid: Grid) -> Layout:
        dims = [tuple(axis for axis in spec_axes(entry) if axis in grid.names) for entry in spec]
        return Layout((*dims, *[()] * (ndim - len(dims))))

    def states(self, grid: Grid) -> tuple[int, ...]:
        known = {axis: dim for dim, axes in enumerate(self.dims) for axis in axes}
        return tuple(PENDING if axis in self.pending else known.get(axis, WHOLE) for axis in grid.names)

    @property
    def split_axes(self) -> Axes:
        return tuple(axis for axes in self.dims for axis in axes)

    @property
    def spec(self) -> PartitionSpec:
        entries = [axes[0] if len(axes) == 1 else axes or None for axes in self.dims]
        while entries and entries[-1] is None:
            entries.pop()
        return PartitionSpec(*entries)

    def with_dim(self, dim: int, axes: Axes) -> Layout:
        return Layout((*self.dims[:dim], axes, *self.dims[dim + 1 :]), self.pending)

    @functools.lru_cache(maxsize=1 << 14)  # noqa: B019
    def local_shape(self, shape: Shape, grid: Grid) -> Shape:
        return tuple([-(-size // grid.count(axes)) if axes else size for size, axes in zip(shape, self.dims)])

    def divides(self, shape: Shape, grid: Grid) -> bool:
        return all(size % grid.count(axes) == 0 for size, axes in zip(shape, self.dims))

    def describe(self, value: Value) -> str:
        """The notation of plans and errors: `f32[512@data, 64]`, with `+model` for a pending sum."""
        sizes = (
            f"{size}@{'*'.join(axes)}" if axes else str(size) for size, axes in zip(value.shape, self.dims)
        )
        return f"{dtype_name(value.dtype)}[{', '.join(sizes)}]" + "".join(f"+{a}" for a in self.pending)


def spec_axes(entry: Any) -> Axes:
    """The axis names in one entry of a PartitionSpec."""
    if entry is None or entry is PartitionSpec.UNCONSTRAINED:
        return ()
    return entry if isinstance(entry, tuple) else (entry,)
