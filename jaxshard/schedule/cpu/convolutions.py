"""A kernel's gradient, as one matrix product for each of the kernel's positions.

It is a convolution with a very large window and a handful of results, which the library's routine, made
for small windows, ran up to three times slower.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshard.program import Op

_MOST_POSITIONS = 25  # each is compiled apart
_LEAST_CHANNELS = 8


def convolve(op: Op, x: Any, window: Any, **params: Any) -> Sequence[Any]:
    plain = lambda *operands: op.apply(*operands, **params)
    (result,) = jax.eval_shape(plain, x, window)
    x_dims, window_dims, result_dims = params["dimension_numbers"]
    taps, positions = [window.shape[d] for d in window_dims[2:]], [result.shape[d] for d in result_dims[2:]]
    if (
        not 0 < math.prod(positions) <= min(_MOST_POSITIONS, math.prod(taps) - 1)
        or min(result.shape[dim] for dim in result_dims[:2]) < _LEAST_CHANNELS
        or params["feature_group_count"] * params["batch_group_count"] > 1
        or not x.dtype == window.dtype == result.dtype == np.float32
    ):
        return plain(x, window)
    widths = [(*ends, gap - 1) for ends, gap in zip(params["padding"], params["lhs_dilation"])]
    x = lax.pad(x.transpose(*x_dims[1:], x_dims[0]), np.float32(0), [(0, 0, 0), *widths, (0, 0, 0)])
    window = lax.optimization_barrier(window).transpose(window_dims)
    window = lax.optimization_barrier(window.reshape(len(window), -1))

    def at(position: Sequence[int]) -> Any:
        steps = zip(position, params["window_strides"], taps, params["rhs_dilation"])
        rows = (slice(i * stride, i * stride + (count - 1) * gap + 1, gap) for i, stride, count, gap in steps)
        seen = x[:, *rows].reshape(-1, x.shape[-1])
        return lax.dot(window, seen, precision=params["precision"])

    products = jnp.stack(list(map(at, np.ndindex(*positions))), -1).reshape(len(window), -1, *positions)
    return [jnp.moveaxis(products, range(products.ndim), (result_dims[1], result_dims[0], *result_dims[2:]))]
