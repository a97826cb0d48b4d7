"""A sum of scaled gradients can be added id by id, with no need to merge duplicates first."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from jaxshard.ir.program import Op, Value
from jaxshard.rewrites.sparse.lookups import Lookup
from jaxshard.rewrites.sparse.untouched import Analysis

Terms = dict[Lookup, Value]  # what each lookup adds at its own indices


def linear_terms(wanted: Value, analysis: Analysis, call: Callable[..., Value]) -> Terms | None:
    """The terms of a sparse value, or None if it is not linear. `call(source, fn, *values)` emits `fn`."""
    terms: dict[Value, Terms] = {}
    pending = [wanted]
    while pending:
        value = pending[-1]
        op = analysis.producers[value]
        operands = _linear_operands(op, analysis)
        if operands is None:
            return None
        missing = [operand for operand in operands if operand not in terms]
        pending += missing
        if not missing and pending.pop() not in terms:
            terms[value] = _combine(op, terms, analysis, call)
    return terms[wanted]


def _linear_operands(op: Op, analysis: Analysis) -> list[Value] | None:
    """The sparse operands, if `op` is linear in them."""
    result = op.outputs[0]
    sparse = [value for value in op.inputs if analysis.is_sparse(value)]
    if result in analysis.lookups:
        return [value for value in sparse if value is op.inputs[0]]
    if any((value.shape, value.dtype) != (result.shape, result.dtype) for value in sparse):
        return None
    if op.name in ("add", "add_any", "sub", "neg"):
        return sparse if len(sparse) == len(op.inputs) else None
    scales = op.name == "mul" or (op.name == "div" and sparse == [op.inputs[0]])
    if scales and len(sparse) == 1 and jnp.issubdtype(result.dtype, jnp.inexact):
        factor = _scalar(op.inputs[op.inputs[0] is sparse[0]], analysis)
        return sparse if factor.size == 1 else None
    return None


def _scalar(value: Value, analysis: Analysis) -> Value:
    while (op := analysis.producers.get(value)) and op.name == "broadcast_in_dim":
        value = op.inputs[0]
    return value


def _combine(op: Op, terms: dict[Value, Terms], analysis: Analysis, call: Callable[..., Value]) -> Terms:
    first, last = op.inputs[0], op.inputs[-1]
    if (own := analysis.lookups.get(op.outputs[0])) is not None:
        return {**terms.get(first, {}), own: own.updates}
    if op.name in ("mul", "div"):
        sparse, factor = (first, last) if first in terms else (last, first)
        operation = lax.mul if op.name == "mul" else lax.div
        scale = lambda updates, by: operation(updates, by.reshape(()))
        factor = _scalar(factor, analysis)
        return {lookup: call(op.source, scale, updates, factor) for lookup, updates in terms[sparse].items()}
    combined = {} if op.name == "neg" else dict(terms[first])
    for lookup, updates in terms[last].items():
        if op.name in ("neg", "sub"):
            updates = call(op.source, lax.neg, updates)
        if lookup in combined:
            updates = call(op.source, lax.add, combined[lookup], updates)
        combined[lookup] = updates
    return combined
