"""Matrix products, plain and ragged."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxshard.ir.program import Op
from jaxshard.ir.traits import Trait
from jaxshard.rules.rule import Rule, builtin, dims
from jaxshard.rules.site import Site

Names = list[Hashable]


def _product_factors(op: Op, numbers: Any, skipped: Sequence[int] = ()) -> tuple[Names, Names, Names]:
    """Left dimensions are named by number. Right ones take their partner's name, or a new one."""
    (left_summed, right_summed), (left_batch, right_batch) = numbers
    partner = dict(zip((*right_summed, *right_batch), (*left_summed, *left_batch)))
    left = dims(op.inputs[0])
    right = [partner.get(dim, ("right", dim)) for dim in range(op.inputs[1].ndim)]
    free = [name for name in left if name not in partner.values()]
    free += [name for dim, name in enumerate(right) if dim not in partner and dim not in skipped]
    return left, right, [*left_batch, *free]


@builtin("dot_general", traits=Trait.PLAIN | Trait.MULTIPLIES | Trait.ODD)
def _dot(op: Op, *, dimension_numbers: Any, **_: Any) -> Rule:
    left, right, result = _product_factors(op, dimension_numbers)
    summed = dimension_numbers[0][0]
    depth = math.prod(op.inputs[0].shape[dim] for dim in summed)
    return Rule(([left, right], [result]), summed=summed, flops=2 * depth * op.outputs[0].size)


@builtin("scaled_dot", traits=Trait.PURE | Trait.TOTAL)
def _scaled_dot(op: Op, *, dimension_numbers: Any, **_: Any) -> Rule:
    """Each operand comes with a scale for every block of its contracted dimensions, which stay whole."""
    left, right, result = _product_factors(op, dimension_numbers)
    depth = math.prod(op.inputs[0].shape[dim] for dim in dimension_numbers[0][0])
    return Rule(([left, right] * 2, [result]), flops=2 * depth * op.outputs[0].size)


@builtin("ragged_dot_general", traits=Trait.PURE | Trait.TOTAL)
def _ragged_dot(op: Op, *, ragged_dot_dimension_numbers: Any, **_: Any) -> Rule:
    """Splits like a plain product, by rows with the group sizes clipped, or by groups."""
    numbers, x, sizes = ragged_dot_dimension_numbers, op.inputs[0], op.inputs[2]
    contracted, batch = (left_dims for left_dims, _ in numbers.dot_dimension_numbers)
    (rows,), group_dims = numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions
    left, right, result = _product_factors(op, numbers.dot_dimension_numbers, group_dims)
    if sizes.ndim > 1:
        # The leading dimensions of the sizes follow those of the left operand that come before the rows.
        order = [
            *batch,
            *(contracted if rows in contracted else [d for d in left if d not in (*batch, *contracted)]),
        ]
        size_names: Names = [*order[: sizes.ndim - 1], None]
    else:
        size_names = [None]
    group = None if sizes.ndim > 1 or rows in batch else "group"
    right = [group if dim in group_dims else name for dim, name in enumerate(right)]
    if rows in contracted:
        result = [group, *result]

    def run(site: Site, *shards: Any) -> Sequence[Any]:
        a, b, counts = site.without_summed_padding(shards)
        ends = jnp.minimum(jnp.cumsum(counts, -1), x.shape[rows]) - site.offset(0, rows).astype(counts.dtype)
        local = jnp.diff(jnp.clip(ends, 0, a.shape[rows]), prepend=0).astype(counts.dtype)
        grouped = (-1, 0) if rows in contracted else (1, group_dims[0]) if group_dims else None
        if grouped is None or not site.axes(*grouped):
            return site.bind(a, b, local if site.axes(0, rows) else counts)
        first, groups = site.offset(*grouped), site.local_shape(grouped[0])[grouped[1]]
        skipped = jnp.sum(jnp.where(jnp.arange(len(local)) < first, local, 0))
        local = lax.dynamic_slice_in_dim(local, first, groups)
        a = jnp.roll(a, -skipped, rows)
        if rows in contracted:
            return site.bind(a, jnp.roll(b, -skipped, right.index(rows)), local)
        (product,), along = site.bind(a, b, local), result.index(rows)
        is_mine = lax.broadcasted_iota(local.dtype, product.shape, along) < local.sum()
        return [jnp.roll(jnp.where(is_mine, product, 0), skipped, along)]

    depth = math.prod(x.shape[dim] for dim in contracted)
    return Rule(
        ([left, right, size_names], [result]),
        summed=[*contracted, *([] if rows in contracted else ["group"])],
        even=["group"],
        flops=2 * depth * op.outputs[0].size / (sizes.shape[-1] if rows in contracted else 1),
        run=run,
    )
