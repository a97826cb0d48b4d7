"""The operations whose every row of results depends on that row of their operands alone."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxshard.ir.program import Op, Value

# What an operation makes of operands that each hold one number throughout.
_ON_SCALARS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "add_any": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "max": np.maximum,
    "min": np.minimum,
    "neg": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "square": np.square,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "cbrt": np.cbrt,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "atan": np.arctan,
    "asinh": np.arcsinh,
    "floor": np.floor,
    "ceil": np.ceil,
    "is_finite": np.isfinite,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "select_n": lambda which, *cases: cases[min(max(int(which), 0), len(cases) - 1)],
    "convert_element_type": lambda x: x,
}
_ELEMENTWISE = {*_ON_SCALARS, "integer_pow", "logistic", "erf", "exp2", "round", "rem", "reduce_precision"}
_REARRANGEMENTS = {"broadcast_in_dim", "reshape", "squeeze", "transpose"}
REDUCTIONS = {"reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or"}

_SHAPE_PARAMETERS = {"broadcast_in_dim": "shape", "reshape": "new_sizes"}
_FILL_DEPTH = 8  # operations between a constant and an array that it fills


def is_rowwise(op: Op) -> bool:
    """An operand with no dimensions, or with a single row, counts as the same for all rows."""
    if op.name in _ELEMENTWISE:
        return op.outputs[0].ndim > 0
    if op.name in REDUCTIONS:
        return op.outputs[0].ndim > 0 and 0 not in op.params["axes"]
    if op.name not in _REARRANGEMENTS or not op.outputs[0].ndim:
        return False
    operand, rows = op.inputs[0], op.outputs[0].shape[0]
    if op.name == "broadcast_in_dim":
        return 0 not in op.params["broadcast_dimensions"][1:]
    if op.name == "transpose":
        return op.params["permutation"][0] == 0
    if op.name == "reshape":
        return operand.shape[:1] == (rows,) and op.params["dimensions"] is None
    return 0 not in op.params["dimensions"]


def row_operands(op: Op) -> list[Value]:
    """The operands of a row-wise operation that differ from row to row."""
    if op.name == "broadcast_in_dim" and tuple(op.params["broadcast_dimensions"][:1]) != (0,):
        return []
    return [value for value in op.inputs if value.shape[:1] == op.outputs[0].shape[:1]]


def on_rows(op: Op, operands: Sequence[Value], count: int) -> Op:
    """The same row-wise operation, giving `count` rows."""
    result = Value((count, *op.outputs[0].shape[1:]), op.outputs[0].dtype)
    params = op.params
    if op.name in _SHAPE_PARAMETERS:
        params = {**params, _SHAPE_PARAMETERS[op.name]: result.shape}
    return dataclasses.replace(op, inputs=tuple(operands), outputs=(result,), params=params)


def result_fill(op: Op, fills: Sequence[np.ndarray]) -> np.ndarray | None:
    """The finite number in every element of the result, given that of each operand."""
    dtype = op.outputs[0].dtype
    with np.errstate(all="ignore"):
        if op.name in _REARRANGEMENTS or (op.name in REDUCTIONS and op.name != "reduce_sum"):
            result = fills[0]
        elif op.name == "reduce_sum":
            result = fills[0] * np.int64(op.inputs[0].size // op.outputs[0].size)
        elif op.name == "integer_pow" and op.params["y"] >= 0:
            result = fills[0] ** op.params["y"]
        elif op.name in _ON_SCALARS and not (op.name == "pow" and dtype.kind in "iu"):
            result = _ON_SCALARS[op.name](*fills)
        else:
            return None
        return np.asarray(result).astype(dtype) if np.isfinite(result) and np.isreal(result) else None


def fill_of(value: Value, producers: Mapping[Value, Op], depth: int = _FILL_DEPTH) -> np.ndarray | None:
    """The number in every element of `value`, if it is known before the program runs."""
    if value.constant is not None:
        first = value.constant.flat[0] if value.size else None
        return np.asarray(first) if first is not None and (value.constant == first).all() else None
    op = producers.get(value)
    if op is None or not depth or not (op.name in _ELEMENTWISE or op.name in _REARRANGEMENTS):
        return None
    fills = []
    for operand in op.inputs:
        fill = fill_of(operand, producers, depth - 1)
        if fill is None:
            return None
        fills.append(fill)
    return result_fill(op, fills) if isinstance(value.dtype, np.dtype) else None


def is_zero(fill: np.ndarray | None) -> bool:
    return fill is not None and bool(fill == 0)
