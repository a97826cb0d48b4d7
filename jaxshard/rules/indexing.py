"""Gather and scatter. In a split table each device serves the rows that it holds.

If the indices are known and have a band, they split with the table, and each device fetches its window.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshard.collectives.exact import exact_pmax, exact_pmin
from jaxshard.collectives.rounds import mine
from jaxshard.ir.program import Op
from jaxshard.ir.traits import Trait
from jaxshard.rules.bands import Band
from jaxshard.rules.reductions import has_order, identity
from jaxshard.rules.rule import Rule, Way, Work, builtin
from jaxshard.rules.site import Site

_FLOPS_AN_INDEX = 60
_Mode = lax.GatherScatterMode
SCATTERS = ("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")


class Access:
    """The dimensions that a gather and a scatter share: those of the table, the indices and the rows."""

    def __init__(self, op: Op) -> None:
        window_dims, dropped, self.indexed, table_batch, index_batch = op.params["dimension_numbers"]
        table, indices, rows, *written = op.inputs + op.outputs
        kept = [dim for dim in range(table.ndim) if dim not in (*dropped, *table_batch)]
        self.window = [rows.shape[window_dims[kept.index(d)]] if d in kept else 1 for d in range(table.ndim)]
        self.shape = table.shape
        # Dimensions from which each index picks one row, and those that every index takes in full.
        self.picked = [dim for dim in self.indexed if self.window[dim] == 1 < table.shape[dim]]
        # An index into a dimension that is taken in full is 0 or out of range, in a shard as in the whole.
        self.full = [dim for dim in kept if self.window[dim] == table.shape[dim]]
        paired = dict(zip(index_batch, table_batch))
        self.listed = [("index", dim) for dim in range(indices.ndim - 1) if dim not in paired]
        self.table: list[Hashable] = [
            d if d in (*self.picked, *self.full, *table_batch) else None for d in range(table.ndim)
        ]
        self.indices: list[Hashable] = [*(paired.get(d, ("index", d)) for d in range(indices.ndim - 1)), None]
        self.batch_dims = [dim for dim in range(rows.ndim) if dim not in window_dims]
        named = dict(zip(self.batch_dims, self.indices))
        named |= {at: dim for at, dim in zip(window_dims, kept) if dim in self.full}
        self.rows = [named.get(dim) for dim in range(rows.ndim)]
        self.flops = _FLOPS_AN_INDEX * indices.size
        self.bands: Sequence[Band] = op.params.get("bands", ())
        states = lambda band: (band.dim, band.along, self.batch_dims[band.along], *[band.dim] * len(written))
        self.banded_ways = [Way(states(band), band, exchanges=True) for band in self.bands]

    def split_bands(self, site: Site) -> list[Band]:
        return [band for band in self.bands if () != site.axes(0, band.dim) == site.axes(1, band.along)]

    def served(self, site: Site) -> list[int]:
        """The split dimensions along which every device sees every index."""
        banded = [band.dim for band in self.split_bands(site)]
        return [dim for dim in self.picked if site.axes(0, dim) and dim not in banded]

    def with_halos(self, site: Site, table: Any) -> Any:
        for band in self.split_bands(site):
            table = band.fetch(table, site.axes(0, band.dim), site.parts(0, band.dim))
        return table

    def localize(self, site: Site, indices: Any) -> tuple[Any, Any, Any]:
        """The clamped indices within this shard, whether each lies in it, and whether it was in range."""
        if indices.dtype.itemsize < 4:
            indices = indices.astype(np.int32)
        last = np.array([self.shape[dim] - self.window[dim] for dim in self.indexed], indices.dtype)
        clamped = jnp.clip(indices, 0, last)
        served = self.served(site)
        first = lambda dim: site.offset(0, dim) if dim in served else np.int32(0)
        offsets = jnp.stack([first(dim) for dim in self.indexed]).astype(indices.dtype)
        held = lambda dim: (site.local_shape(0) if dim in served else self.shape)[dim]
        sizes = np.array([held(dim) for dim in self.indexed], indices.dtype)
        is_mine = ((clamped >= offsets) & (clamped < offsets + sizes)).all(-1)
        local = (clamped - offsets).astype(np.int32)
        for band in self.split_bands(site):
            start = mine(band.windows(site.parts(0, band.dim)).starts, site.axes(0, band.dim))
            local = jnp.where(np.equal(self.indexed, band.dim), (local - start) % band.size, local)
        return local, is_mine, (clamped == indices).all(-1)

    def is_table_split(self, site: Site) -> bool:
        return bool(self.served(site) or self.split_bands(site))

    def has_padding(self, site: Site) -> bool:
        return not site.layouts[1].divides(site.shape(1), site.grid)


@builtin("gather", traits=Trait.MOVES)
def _gather(op: Op, *, slice_sizes: Sequence[int], mode: Any, **_: Any) -> Rule:
    access = Access(op)

    def run(site: Site, table: Any, indices: Any) -> Sequence[Any]:
        sizes = tuple(
            table.shape[dim] if dim in access.full else size for dim, size in enumerate(slice_sizes)
        )
        promises = {"unique_indices": False, "indices_are_sorted": False}
        if not access.is_table_split(site):
            return site.bind(
                table, indices, slice_sizes=sizes, **(promises if access.has_padding(site) else {})
            )
        local, is_mine, in_range = access.localize(site, indices)
        if mode == _Mode.FILL_OR_DROP:
            local = jnp.where(in_range[..., None], local, -1)
        local_mode = mode if mode == _Mode.FILL_OR_DROP else _Mode.CLIP
        (rows,) = site.bind(
            access.with_halos(site, table), local, slice_sizes=sizes, mode=local_mode, **promises
        )
        if not access.served(site):
            return [rows]
        return [jnp.where(lax.broadcast_in_dim(is_mine, rows.shape, access.batch_dims), rows, 0)]

    return Rule(
        ([access.table, access.indices], [access.rows]),
        summed=access.picked,
        others=access.banded_ways,
        fits={band: band.fits for band in access.bands},
        flops=access.flops,
        unshared=access.picked,
        work=Work.REDUCTION,
        touches=[1, 2, 2],
        run=run,
    )


def _merge_of(op: Op) -> str | None:
    """The reduction that merges the tables of devices that each wrote some rows, unless it is a sum."""
    merges = {"scatter-max": "max", "scatter-min": "min"}
    if op.inputs[0].dtype != np.float16:  # a part of a product could overflow where the product does not
        merges |= {"scatter-mul": "prod"}
    return merges.get(op.name) if has_order(op) else None


@builtin("scatter-add", "scatter-sub", traits=Trait.PLAIN | Trait.ACCUMULATES)
@builtin("scatter", "scatter-mul", "scatter-min", "scatter-max", traits=Trait.PLAIN)
def _scatter(op: Op, *, mode: Any, **_: Any) -> Rule:
    access, adds = Access(op), op.has(Trait.ACCUMULATES)
    merge = _merge_of(op)

    def run(site: Site, table: Any, indices: Any, rows: Any) -> Sequence[Any]:
        axes = site.grid.in_order(tuple(set(site.layouts[1].split_axes) - set(site.layouts[0].split_axes)))
        if not (merge and axes):
            return write(site, table, indices, site.masked(2, rows, access.batch_dims if adds else ()))
        rows = site.masked(2, rows, access.batch_dims, identity(merge, rows.dtype))
        if merge != "prod":
            across = exact_pmax if merge == "max" else exact_pmin
            return [across(write(site, table, indices, rows)[0], axes)]
        (factors,) = write(site, jnp.where(lax.axis_index(axes) == 0, table, 1), indices, rows)
        return [lax.reduce_prod(lax.all_gather(factors, axes), [0])]

    def write(site: Site, table: Any, indices: Any, rows: Any) -> Sequence[Any]:
        promises = {"unique_indices": False, "indices_are_sorted": False}
        if not access.is_table_split(site):
            return site.bind(table, indices, rows, **(promises if access.has_padding(site) else {}))
        local, is_mine, in_range = access.localize(site, indices)
        is_written = is_mine if mode == _Mode.CLIP else is_mine & in_range
        local = jnp.where(is_written[..., None], local, -1)
        write_into = lambda target: site.bind(target, local, rows, mode=_Mode.FILL_OR_DROP, **promises)
        if not access.split_bands(site):
            return write_into(table)
        fetch = functools.partial(access.with_halos, site)
        (window,) = write_into(jnp.zeros_like(jax.eval_shape(fetch, table)))
        (added,) = jax.linear_transpose(fetch, table)(window)  # each halo returns to its owner
        return [jnp.where(added == 0, table, table + added)]  # adding zero would change a -0.0

    return Rule(
        ([access.table, access.indices, access.rows], [access.table]),
        summed=access.listed if adds else (),
        exchanged=access.listed if merge else (),
        others=access.banded_ways,
        fits={band: band.fits for band in access.bands},
        accumulator=0,
        linear=[0, 2] if adds else (),
        flops=access.flops + 4 * op.inputs[2].size,
        unshared=access.picked,
        work=Work.UPDATE,
        touches=[1, 2, 2, 2],
        run=run,
    )
