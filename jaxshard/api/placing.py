"""Moves arguments onto the devices."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding


def is_in_place(array: Any, sharding: NamedSharding) -> bool:
    held = getattr(array, "sharding", None)
    return getattr(held, "mesh", None) == sharding.mesh and sharding.is_equivalent_to(held, array.ndim)  # type: ignore[arg-type]


def moved(array: Any, sharding: NamedSharding) -> jax.Array:
    """May share a buffer with `array`."""
    if isinstance(array, np.ndarray) and not sharding.is_fully_addressable:
        return copied(array, sharding)  # `device_put` would first compare all processes' arrays
    return jax.device_put(array, sharding)


def copied(array: Any, sharding: NamedSharding) -> jax.Array:
    """Shares no buffer with `array`. A host array, which may be a memory map, is read shard by shard."""
    if isinstance(array, np.ndarray):
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        return jax.make_array_from_callback(
            array.shape, sharding, lambda index: np.array(array[index], dtype)
        )
    with jax.set_mesh(sharding.mesh):
        return jnp.copy(jax.device_put(array, sharding))
