"""Takes an array apart at run-time offsets, so that XLA compiles one loop for all equal pieces.

It compiles each distinct fused loop apart, and with constant offsets every piece's loop would be distinct.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

_LEAST_PIECES = 4


def split(x: Any, sizes: Sequence[int], axis: int) -> Sequence[Any]:
    if len(sizes) < _LEAST_PIECES:
        return lax.split(x, sizes, axis)
    starts = lax.optimization_barrier(list(np.cumsum([0, *sizes[:-1]], dtype=np.uint32)))
    return [lax.dynamic_slice_in_dim(x, start, size, axis) for start, size in zip(starts, sizes)]


def unstack(x: Any, *, axis: int) -> Sequence[Any]:
    return [lax.squeeze(piece, [axis]) for piece in split(x, [1] * x.shape[axis], axis)]
