"""Adds a few elements straight into their destination, with no array of zeros between."""

import dataclasses
import math
from collections.abc import Sequence

import jax
from jax import lax

from jaxshard.ir.builder import Builder
from jaxshard.ir.constants import is_integral
from jaxshard.ir.program import Op, Value
from jaxshard.ir.tracing import inline
from jaxshard.ir.traits import Trait

# XLA fuses a large slice update into the sum, in one pass; in place it would take two over the slice.
_ELEMENTS_PER_UPDATED = 4


def accumulate_in_place(builder: Builder, op: Op) -> Sequence[Value] | None:
    """`x + scatter_add(zeros, i, v)` is `scatter_add(x, i, v)`, and likewise for a slice update."""
    if not op.has(Trait.ACCUMULATES) or not op.has(Trait.ELEMENTWISE):
        return None
    left, right = op.inputs
    if left is right or not left.shape == right.shape == op.outputs[0].shape:
        return None
    for destination, added in [(op.inputs[i], op.inputs[1 - i]) for i in op.accumulators]:
        into_zeros = builder.made_by(added, "scatter-add", "dynamic_update_slice")
        if into_zeros is None or builder.fill_of(into_zeros.inputs[0]) != 0:
            continue
        accumulate = _scatter_into if into_zeros.name == "scatter-add" else _update_slice_of
        if (results := accumulate(builder, op, destination, into_zeros)) is not None:
            return results
    return None


def _scatter_into(builder: Builder, op: Op, destination: Value, scatter: Op) -> Sequence[Value] | None:
    _, indices, updates = scatter.inputs
    # A destination of floats would round away, one by one, the small duplicates whose sum it can hold.
    is_rounded = not is_integral(destination) and not _is_sum_of_terms(builder, destination)
    if is_rounded and _may_repeat(scatter):
        return None
    if op.name == "sub":
        (updates,) = inline(builder, op.source, lax.neg, updates)
    result = Value(destination.shape, destination.dtype)
    inputs = (destination, indices, updates)
    return builder.add(dataclasses.replace(scatter, inputs=inputs, outputs=(result,)))


def _is_sum_of_terms(builder: Builder, value: Value) -> bool:
    """Whether it is itself added up one term at a time, from zero, and in float32 or wider."""
    if builder.made_by(value, "scatter-add") is None or value.dtype.itemsize < 4:
        return False
    while scatter := builder.made_by(value, "scatter-add"):
        value = scatter.inputs[0]
    return builder.fill_of(value) == 0


def _may_repeat(scatter: Op) -> bool:
    batch = scatter.params["dimension_numbers"].scatter_indices_batching_dims
    listed = [size for dim, size in enumerate(scatter.inputs[1].shape[:-1]) if dim not in batch]
    return not scatter.params["unique_indices"] and math.prod(listed) > 1


def _update_slice_of(builder: Builder, op: Op, destination: Value, update: Op) -> Sequence[Value] | None:
    _, part, *starts = update.inputs
    if part.size * _ELEMENTS_PER_UPDATED > destination.size:
        return None

    def accumulate(whole: jax.Array, part: jax.Array, *starts: jax.Array) -> jax.Array:
        old = lax.dynamic_slice(whole, starts, part.shape, allow_negative_indices=False)
        new = old - part if op.name == "sub" else old + part
        return lax.dynamic_update_slice(whole, new, starts, allow_negative_indices=False)

    return inline(builder, op.source, accumulate, destination, part, *starts)
