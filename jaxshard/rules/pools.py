"""`lookup_product`: rows are looked up in a pool, and multiplied with another array, as in paged attention.

If the pool is split, each device works on the rows that it holds, and only the results are summed. It never
multiplies by a zero that stands for another device's row, so an infinity makes no NaN of its own.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshard.ir.program import Op, Shape, Value
from jaxshard.ir.traits import Trait
from jaxshard.rules.indexing import Access
from jaxshard.rules.rule import Rule, builtin
from jaxshard.rules.site import Site

_BATCHES = 4  # in which a device works through an even share of the rows
_PASSES = 4  # over each row: it is read, stored, read again, and met by as much of the other arrays


@dataclasses.dataclass(frozen=True)
class LookupProduct:
    """An einsum whose names are numbers. The dimensions of the looked-up rows are 0, 1, 2, ..."""

    lookup: Mapping[str, Any]  # the parameters of the gather
    rows: Shape
    other: tuple[int, ...]
    result: tuple[int, ...]
    dtype: Any
    precision: Any

    def __call__(self, pool: Any, indices: Any, other: Any) -> list[Any]:
        rows = lax.gather_p.bind(pool, indices, **self.lookup)
        return [self.einsum(rows, range(rows.ndim), other, self.other, self.result).astype(self.dtype)]

    @property
    def wide(self) -> Any:
        return jnp.promote_types(self.dtype, np.float32)

    def einsum(self, rows: Any, row_names: Any, other: Any, other_names: Any, names: Any) -> Any:
        operands = rows.astype(other.dtype), list(row_names), other, list(other_names), list(names)
        return jnp.einsum(*operands, precision=self.precision, preferred_element_type=self.wide)


@builtin("lookup_product", traits=Trait.PLAIN)
def _lookup_product(op: Op) -> Rule:
    product, (pool, indices, other) = op.apply, op.inputs
    assert isinstance(product, LookupProduct)
    rows = Value(product.rows, pool.dtype)
    access = Access(dataclasses.replace(op, params=product.lookup, inputs=(pool, indices), outputs=(rows,)))
    name = lambda number: access.rows[number] if number < rows.ndim else ("other", number)
    contracted = [name(dim) for dim in range(rows.ndim) if dim not in product.result]
    free = math.prod(size for size, number in zip(other.shape, product.other) if number >= rows.ndim)
    return Rule(
        ([access.table, access.indices, list(map(name, product.other))], [list(map(name, product.result))]),
        summed=[*access.picked, *contracted],
        even=contracted,
        flops=access.flops + 2 * rows.size * free,
        scratch_bytes=_PASSES * rows.nbytes,
        touches=[1, 2, 3],
        run=lambda site, *shards: [_on_held_rows(product, access, site, *shards)],
    )


def _on_held_rows(
    product: LookupProduct, access: Access, site: Site, pool: Any, indices: Any, other: Any
) -> Any:
    """An *item* is one looked-up row. A device makes as many trips as its own items take."""
    local, is_mine, in_range = access.localize(site, indices)
    mode = "fill" if product.lookup["mode"] == lax.GatherScatterMode.FILL_OR_DROP else "clip"
    if mode == "fill":
        local = jnp.where(in_range[..., None], local, -1)
    listed, item = access.batch_dims, len(product.rows) + len(product.other)
    within = lambda names: [name for name in names if name not in listed]
    listed_first = lambda names: np.argsort([name not in listed for name in names], kind="stable").tolist()

    def flattened(x: Any, names: Sequence[int]) -> tuple[Any, Any]:
        """`x` with its listed dimensions merged into the first, and each item's position along that."""
        order, shared = listed_first(names), [name for name in names if name in listed]
        grids, position = jnp.indices(is_mine.shape, np.int32), jnp.zeros(is_mine.shape, np.int32)
        for name in shared:
            position = position * x.shape[names.index(name)] + grids[listed.index(name)]
        x = x.transpose(order)
        return x.reshape(-1, *x.shape[len(shared) :]), position.ravel()

    shape = site.local_shape(-1)
    other, read_at = flattened(other, product.other)
    zeros, added_at = flattened(jnp.zeros(shape, product.wide), product.result)
    batch = -(-is_mine.size // (_BATCHES * math.prod(site.parts(0, dim) for dim in access.picked)))
    (items,) = jnp.nonzero(is_mine.ravel(), size=is_mine.size + batch, fill_value=is_mine.size)
    row_names = [item, *within(range(len(product.rows)))]
    numbers = product.lookup["dimension_numbers"]._replace(offset_dims=tuple(range(1, len(row_names))))
    sizes = [pool.shape[dim] if dim in access.full else size for dim, size in enumerate(access.window)]

    def add_batch(trip: Any, total: Any) -> Any:
        chosen = lax.dynamic_slice_in_dim(items, trip * batch, batch)
        starts = local.reshape(is_mine.size, -1).at[chosen].get(mode="clip")
        rows = lax.gather(pool, starts, numbers, sizes, mode=mode, fill_value=product.lookup["fill_value"])
        met = other[read_at.at[chosen].get(mode="clip")]
        terms = product.einsum(
            rows, row_names, met, [item, *within(product.other)], [item, *within(product.result)]
        )
        return total.at[added_at.at[chosen].get(mode="fill", fill_value=len(total))].add(terms, mode="drop")

    total = lax.fori_loop(0, -(-is_mine.sum() // batch), add_batch, zeros)
    order = listed_first(product.result)
    return total.reshape([shape[dim] for dim in order]).transpose(np.argsort(order)).astype(product.dtype)
