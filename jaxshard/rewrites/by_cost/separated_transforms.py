"""Does an FFT in two stages, so that each can be split along the dimensions that it does not transform."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshard.ir.builder import Builder
from jaxshard.ir.program import Op, Value
from jaxshard.ir.tracing import inline

_Kind = lax.FftType
_LONG = 1 << 12  # a shorter 1-D transform is not worth its exchanges


def separate_transform(builder: Builder, op: Op) -> Sequence[Value] | None:
    kind, lengths = op.params["fft_type"], tuple(op.params["fft_lengths"])
    if len(lengths) > 1:
        return inline(builder, op.source, lambda x: _by_dimension(x, kind, lengths), *op.inputs)
    (length,) = lengths
    if not is_one_long_signal(op):
        return None
    divisors = [d for d in range(2, math.isqrt(length) + 1) if length % d == 0]
    if not divisors:
        return None
    rows = max(divisors, key=lambda d: (math.gcd(d, length // d), d))
    return inline(builder, op.source, lambda x: _as_matrix(x, kind, rows, length), *op.inputs)


def is_one_long_signal(op: Op) -> bool:
    """Or so few of them that splitting the signals would leave devices idle."""
    (length, *others), (signal,) = op.params["fft_lengths"], op.inputs
    return not others and length >= _LONG and signal.size < math.isqrt(length) * signal.shape[-1] // 8


def _along(x: Any, kind: Any, axis: int) -> Any:
    return jnp.moveaxis(lax.fft(jnp.moveaxis(x, axis, -1), kind, (x.shape[axis],)), -1, axis)


def _by_dimension(x: Any, kind: Any, lengths: tuple[int, ...]) -> Any:
    """An inverse undoes the steps in reverse, so that a round trip changes layout only twice."""
    if kind in (_Kind.FFT, _Kind.RFFT):
        return _along(lax.fft(x, kind, lengths[1:]), _Kind.FFT, -len(lengths))
    return lax.fft(_along(x, _Kind.IFFT, -len(lengths)), kind, lengths[1:])


def _as_matrix(x: Any, kind: Any, rows: int, length: int) -> Any:
    """Cooley and Tukey's step: transform the columns, turn each entry, and transform the rows."""
    if kind == _Kind.RFFT:
        return _as_matrix(lax.complex(x, jnp.zeros_like(x)), _Kind.FFT, rows, length)[..., : length // 2 + 1]
    if kind == _Kind.IRFFT:
        mirrored = jnp.flip(x[..., 1 : (length + 1) // 2], -1).conj()
        return _as_matrix(jnp.concatenate([x, mirrored], -1), _Kind.IFFT, rows, length).real
    matrix = _along(x.reshape(*x.shape[:-1], rows, -1), kind, -2)
    row, column = (lax.broadcasted_iota(x.real.dtype, matrix.shape, matrix.ndim - d) for d in (2, 1))
    angle = row * column * ((-2 if kind == _Kind.FFT else 2) * np.pi / length)
    turned = matrix * lax.complex(jnp.cos(angle), jnp.sin(angle))
    return _along(turned, kind, -1).mT.reshape(x.shape)
