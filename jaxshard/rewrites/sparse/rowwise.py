"""The operations whose every row of results depends on that row of their operands alone."""

import copy
from collections.abc import Sequence

from jaxshard.ir.program import Op, Value
from jaxshard.ir.traits import Trait

_SHAPE_PARAMETERS = {"broadcast_in_dim": "shape", "reshape": "new_sizes"}


def is_rowwise(op: Op) -> bool:
    """An operand with no dimensions, or with a single row, counts as the same for all rows."""
    if len(op.outputs) != 1 or not op.outputs[0].ndim:
        return False
    match op.name:
        case "broadcast_in_dim":
            return 0 not in op.params["broadcast_dimensions"][1:]
        case "transpose":
            return op.params["permutation"][0] == 0
        case "reshape":
            return op.inputs[0].shape[:1] == op.outputs[0].shape[:1] and op.params["dimensions"] is None
        case "squeeze":
            return 0 not in op.params["dimensions"]
    return op.has(Trait.ELEMENTWISE) or (op.has(Trait.REDUCES) and 0 not in op.params["axes"])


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
    return copy.replace(op, inputs=tuple(operands), outputs=(result,), params=params)
