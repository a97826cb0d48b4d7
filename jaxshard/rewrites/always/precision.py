"""Takes float16 sums in float32: one device's part could overflow where the whole sum does not."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxshard.ir.builder import Builder
from jaxshard.ir.program import Op, Value
from jaxshard.ir.tracing import inline


def widen_half_sums(builder: Builder, op: Op) -> Sequence[Value] | None:
    if (
        op.name not in ("dot_general", "conv_general_dilated", "reduce_sum")
        or op.outputs[0].dtype != np.float16
    ):
        return None
    cast = lambda value, dtype: inline(builder, op.source, lambda x: x.astype(dtype), value)
    wide = dataclasses.replace(op, outputs=(Value(op.outputs[0].shape, np.dtype(np.float32)),))
    if op.name == "reduce_sum":
        wide.inputs = tuple(cast(op.inputs[0], np.float32))
    else:
        wide.params = {**op.params, "preferred_element_type": np.dtype(np.float32)}
    return cast(builder.add(wide)[0], np.float16)
