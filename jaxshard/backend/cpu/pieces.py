"""Takes an array apart at offsets that the compiler cannot see.

It compiles each distinct fused loop apart. Loops that read equal pieces at constant offsets would all be
distinct, which doubled the time to compile a training step.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxshard.ir.program import Op

_LEAST_PIECES = 4


def split(x: Any, sizes: Sequence[int], axis: int) -> Sequence[Any]:
    if len(sizes) < _LEAST_PIECES:
        return lax.split(x, sizes, axis)
    starts = lax.optimization_barrier(list(np.cumsum([0, *sizes[:-1]], dtype=np.uint32)))
    return [lax.dynamic_slice_in_dim(x, start, size, axis) for start, size in zip(starts, sizes)]


def unstack(op: Op, x: Any, *, axis: int) -> Sequence[Any]:
    return [lax.squeeze(piece, [axis]) for piece in split(x, [1] * x.shape[axis], axis)]
