"""Reductions across devices that change no bit: they go through integers.

On floats, `lax.pmax` drops NaN on CPU, and `lax.psum` loses the sign of zero, subnormals and NaNs' payloads.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshard.collectives.rounds import AxisName


def as_bits(total: Callable[[Any], jax.Array], x: Any) -> jax.Array:
    """`total`, a sum across devices, of an array in which only one device's bits of each element are set."""
    x = jnp.asarray(x)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        parts = as_bits(total, jnp.stack([x.real, x.imag], -1))
        return lax.complex(parts[..., 0], parts[..., 1])
    if not jnp.issubdtype(x.dtype, jnp.floating) or jnp.finfo(x.dtype).bits < 8:
        return total(x).astype(x.dtype)
    word = np.uint32 if x.dtype.itemsize >= 4 else np.uint8  # GPUs would send 16-bit integers as 32-bit ones
    summed = total(jnp.atleast_1d(x).view(word)).view(x.dtype)
    return summed if x.ndim else summed[0]


def exact_pmax(x: Any, axis_name: AxisName) -> jax.Array:
    if x.dtype.itemsize < 4:  # not every backend reduces narrow types
        wide = np.float32 if jnp.issubdtype(x.dtype, jnp.floating) else np.int32
        return exact_pmax(x.astype(wide), axis_name).astype(x.dtype)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return lax.pmax(x, axis_name)
    integer = jnp.iinfo(f"int{8 * x.dtype.itemsize}")
    # Flipping the other bits of negative floats orders them as integers; doing it again undoes it.
    flipped = lambda bits: jnp.where(bits < 0, bits ^ integer.max, bits)
    ranks = jnp.where(jnp.isnan(x), integer.max, flipped(lax.bitcast_convert_type(x, integer.dtype)))
    return lax.bitcast_convert_type(flipped(lax.pmax(ranks, axis_name)), x.dtype)


def exact_pmin(x: Any, axis_name: AxisName) -> jax.Array:
    reverse = jnp.negative if jnp.issubdtype(x.dtype, jnp.floating) else jnp.invert
    return reverse(exact_pmax(reverse(x), axis_name))
