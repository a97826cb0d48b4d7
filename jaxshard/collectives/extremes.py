"""Maxima and minima across devices that keep NaN, which `lax.pmax` and `lax.pmin` drop on CPU."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshard.collectives.rounds import AxisName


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
