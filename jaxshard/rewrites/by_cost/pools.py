"""Joins a lookup with the product that reads its rows, so that the work can go to the rows."""

import math
from collections.abc import Sequence

import jax.numpy as jnp

from jaxshard.ir.builder import Builder
from jaxshard.ir.program import Op, Shape, Value
from jaxshard.ir.tracing import inline
from jaxshard.ir.traits import Trait
from jaxshard.rules.indexing import Access
from jaxshard.rules.pools import LookupProduct


def product_at_the_rows(builder: Builder, op: Op) -> Sequence[Value] | None:
    is_plain = op.params["precision"] is None or isinstance(op.params["precision"], tuple)
    dtype = op.inputs[0].dtype
    if not (is_plain and dtype == op.inputs[1].dtype and jnp.issubdtype(dtype, jnp.floating)):
        return None
    return _joined(builder, op, 0) or _joined(builder, op, 1)


def _joined(builder: Builder, op: Op, side: int) -> Sequence[Value] | None:
    """Operand `side` of the product holds the rows."""
    other, (result,) = op.inputs[1 - side], op.outputs
    if (lookup := _lookup_behind(builder, op.inputs[side])) is None or not other.size:
        return None
    (rows,), access = lookup.outputs, Access(lookup)
    if not access.picked or (ours := _merged_dims(rows.shape, op.inputs[side].shape)) is None:
        return None
    # Each dimension of the product's operands and result, as the names that are merged into it.
    summed, batch = op.params["dimension_numbers"]
    partner = dict(zip((*summed[1 - side], *batch[1 - side]), (*summed[side], *batch[side])))
    theirs = [ours[partner[dim]] if dim in partner else [rows.ndim + dim] for dim in range(other.ndim)]
    operands = (theirs, ours) if side else (ours, theirs)
    kept = [*operands[0][dim] for dim in batch[0]]
    for i, groups in enumerate(operands):
        kept += [*group for dim, group in enumerate(groups) if dim not in (*summed[i], *batch[i])]
    names = [*group for group in theirs]
    shape = lambda names: tuple((rows.shape + other.shape)[name] for name in names)
    for_one_row = lambda names: math.prod(shape(name for name in names if name not in access.batch_dims))
    if 2 * max(for_one_row(names), for_one_row(kept)) > for_one_row(range(rows.ndim)):
        return None  # the row is no larger than what would go to it, or come back
    apply = LookupProduct(
        frozendict(lookup.params), rows.shape, tuple(names), tuple(kept), result.dtype, op.params["precision"]
    )
    inputs = *lookup.inputs, *inline(builder, op.source, lambda x: x.reshape(shape(names)), other)
    product = Op("lookup_product", {}, inputs, (Value(shape(kept), result.dtype),), apply, op.source)
    return inline(builder, op.source, lambda x: x.reshape(result.shape), *builder.add(product))


def _lookup_behind(builder: Builder, value: Value) -> Op | None:
    """The gather whose rows `value` holds, perhaps reshaped or widened, unless halos bring them."""
    while op := builder.made_by(value, "reshape", "convert_element_type"):
        if not op.has(Trait.COPIES) or op.params.get("dimensions"):
            return None
        (value,) = op.inputs
    if (op := builder.made_by(value, "gather")) is None or "bands" in op.params or not value.size:
        return None
    return None if op.params["dimension_numbers"].operand_batching_dims else op


def _merged_dims(before: Shape, after: Shape) -> list[list[int]] | None:
    """The dimensions that a reshape merges into each of its result's. None if it divides one."""
    groups, end = [], 0
    for size in after:
        first = end
        while math.prod(before[first:end]) < size:
            end += 1
        if math.prod(before[first:end]) != size:
            return None
        groups.append(list(range(first, end)))
    return groups
