"""What a row-wise operation gives in the rows that were not looked up, given what its operands hold there.

A zero there is *structural*: it stands for a row that has no gradient. Its product with an unknown factor
counts as zero, although an infinite factor would make it NaN. Such a fill is marked `or_nan`. The NaN need
not spread, but nothing that could tell the two apart, such as `isnan`, may be decided from the fill.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxshard.ir.constants import fill_of, is_zero, result_fill
from jaxshard.ir.program import Op, Value
from jaxshard.ir.traits import Trait
from jaxshard.rewrites.sparse.rowwise import is_rowwise

_GUARD_DEPTH = 6  # operations between a guard and the division


class Fill(NamedTuple):
    number: np.ndarray | None = None  # None if it is not known
    or_nan: bool = False


def fill_given(op: Op, fills: Sequence[Fill], may_divide: bool) -> Fill:
    """`may_divide` says whether a zero over an unknown divisor counts as zero too."""
    numbers, doubtful = [fill.number for fill in fills], [i for i, fill in enumerate(fills) if fill.or_nan]
    known, dtype = [number for number in numbers if number is not None], op.outputs[0].dtype
    if op.has(Trait.REDUCES):
        stays = op.has(Trait.IDEMPOTENT) or is_zero(numbers[0])
        return fills[0] if stays else Fill()
    if len(known) == len(fills):
        return Fill(result_fill(op, known, doubtful), bool(doubtful))
    if op.name == "select_n":
        which, first, *others = numbers
        if which is not None:
            return fills[1 + _chosen(op, which)]
        return (
            Fill(first, bool(doubtful)) if first is not None and all(x == first for x in others) else Fill()
        )
    is_float = jnp.issubdtype(dtype, jnp.inexact)
    is_quotient = op.name == "div" and is_float and may_divide
    absorbing = numbers[:1] if is_quotient else numbers if op.has(Trait.KEEPS_ZEROS) else []
    return Fill(np.zeros((), dtype), is_float) if any(map(is_zero, absorbing)) else Fill()


def is_safe_divisor(value: Value, producers: Mapping[Value, Op], depth: int = _GUARD_DEPTH) -> bool:
    """Whether it is one scale for all rows, or is kept from zero by a constant, as in `sqrt(x + epsilon)`.

    The counts of a mean over segments are neither: there 0 / 0 is what marks an empty segment.
    """
    op = producers.get(value)
    if value.shape[:1] in ((), (1,)):
        return True
    if op is None or not depth:
        return False
    if op.name == "broadcast_in_dim" and 0 not in op.params["broadcast_dimensions"]:
        return True
    if op.name in ("add", "max"):
        fills = [fill_of(operand, producers) for operand in op.inputs]
        return any(fill is not None and fill.real > 0 for fill in fills)
    return op.has(Trait.KEEPS_ZEROS) and all(is_safe_divisor(x, producers, depth - 1) for x in op.inputs)


def is_safe_factor(value: Value, producers: Mapping[Value, Op], depth: int = _GUARD_DEPTH) -> bool:
    """Whether it is no reciprocal of an unsafe divisor, by which a product would be a division."""
    op = producers.get(value)
    if op is None or not depth or op.name == "select_n" or not is_rowwise(op):
        return True
    if op.name == "div" or (op.name == "integer_pow" and op.params["y"] < 0):
        return is_safe_divisor(op.inputs[op.name == "div"], producers)
    return all(is_safe_factor(operand, producers, depth - 1) for operand in op.inputs)


def operand_given_back(op: Op, fills: Sequence[Fill]) -> Value | None:
    """The operand that the result equals, because the others are neutral or choose it."""
    result, numbers = op.outputs[0], [fill.number for fill in fills]
    neutral = 0 if op.has(Trait.ACCUMULATES) else 1 if op.name in ("mul", "div") else None
    if op.name == "select_n" and numbers[0] is not None:
        operand = op.inputs[1 + _chosen(op, numbers[0])]
    elif neutral is not None and numbers[1] == neutral:
        operand = op.inputs[0]
    elif neutral is not None and numbers[0] == neutral and op.has(Trait.COMMUTES):
        operand = op.inputs[1]
    else:
        return None
    return operand if (operand.shape, operand.dtype) == (result.shape, result.dtype) else None


def _chosen(select: Op, which: np.ndarray) -> int:
    return min(max(int(which), 0), len(select.inputs) - 2)
