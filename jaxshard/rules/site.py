"""One operation with its layouts decided: what a rule's `run` works with."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshard.ir.layout import Axes, Grid, Layout
from jaxshard.ir.program import Op, Shape
from jaxshard.rules.rule import Rule

BLOCKS = "<blocks>"


@dataclass(frozen=True, eq=False)
class Site:
    """`layouts`, and every `index` below, count the operands and then the results: -1 is the last result."""

    op: Op
    rule: Rule
    grid: Grid
    layouts: tuple[Layout, ...]

    def __call__(self, *shards: Any) -> Sequence[Any]:
        if self.rule.run is not None:
            return self.rule.run(self, *shards)
        return self.bind(*self.without_summed_padding(shards))

    def bind(self, *shards: Any, **changed: Any) -> Sequence[Any]:
        """The operation itself, on these operands, with some parameters changed."""
        return self.op.apply(*self.op.regions, *shards, **{**self.op.params, **changed})

    def shape(self, index: int) -> Shape:
        return (self.op.inputs + self.op.outputs)[index].shape

    def local_shape(self, index: int) -> Shape:
        return self.layouts[index].local_shape(self.shape(index), self.grid)

    def axes(self, index: int, dim: int) -> Axes:
        return self.layouts[index].dims[dim]

    def split_dims(self, index: int) -> list[int]:
        return [dim for dim, axes in enumerate(self.layouts[index].dims) if axes]

    def parts(self, index: int, dim: int) -> int:
        return self.grid.count(self.axes(index, dim))

    def offset(self, index: int, dim: int) -> Any:
        """The global position of this device's first row."""
        axes = self.axes(index, dim)
        return lax.axis_index(axes) * self.local_shape(index)[dim] if axes else np.int32(0)

    def positions(self, index: int, dim: int) -> jax.Array:
        """The global position of each element along `dim`, in the shape of the shard."""
        return lax.broadcasted_iota(np.int32, self.local_shape(index), dim) + self.offset(index, dim)

    def masked(self, index: int, shard: Any, dims: Iterable[int], fill: Any = 0) -> Any:
        """`shard` with `fill` in the padding of `dims`."""
        for dim in dims:
            if self.shape(index)[dim] % self.parts(index, dim):
                is_real = self.positions(index, dim) < self.shape(index)[dim]
                shard = jnp.where(is_real, shard, jnp.asarray(fill, shard.dtype))
        return shard

    def without_summed_padding(self, shards: Sequence[Any]) -> list[Any]:
        summed = set(self.layouts[-1].pending)
        return [
            self.masked(i, shard, [dim for dim in self.split_dims(i) if summed & set(self.axes(i, dim))])
            for i, shard in enumerate(shards)
        ]


@dataclass(frozen=True, eq=False)
class BlockSite(Site):
    """Its grid has a last axis, `BLOCKS`, whose "devices" are the trips of a loop. This is trip `number`."""

    number: Any

    @staticmethod
    def runner(site: Site) -> Callable[..., Sequence[Any]]:
        """A function of the operands' blocks, and then of their number."""
        return lambda *xs: BlockSite(site.op, site.rule, site.grid, site.layouts, xs[-1])(*xs[:-1])

    def offset(self, index: int, dim: int) -> Any:
        axes = self.axes(index, dim)
        if BLOCKS not in axes:
            return super().offset(index, dim)
        shard = lax.axis_index(axes[:-1]) if axes[:-1] else 0
        return (shard * self.grid.sizes[-1] + self.number) * self.local_shape(index)[dim]


def with_local_shape(parameter: str) -> Any:
    """A `run` for operations that name the shape of their result in a parameter."""
    return lambda site, *shards: site.bind(*shards, **{parameter: site.local_shape(-1)})
