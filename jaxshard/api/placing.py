"""Moves arrays onto the devices, and off them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding

from jaxshard.api import meshes


def is_in_place(array: Any, sharding: NamedSharding) -> bool:
    held: Any = getattr(array, "sharding", None)
    return getattr(held, "mesh", None) == sharding.mesh and sharding.is_equivalent_to(held, array.ndim)


def moved(arrays: Sequence[Any], shardings: Sequence[NamedSharding]) -> list[jax.Array]:
    """The results may share buffers with `arrays`."""
    if shardings[0].is_fully_addressable:
        return jax.device_put(list(arrays), list(shardings))
    # Across processes, `device_put` would send a local array everywhere just to compare it.
    return [_by_shards(x, s) if _is_local(x) else jax.device_put(x, s) for x, s in zip(arrays, shardings)]


def copied(array: Any, sharding: NamedSharding) -> jax.Array:
    """Shares no buffer with `array`."""
    if isinstance(array, np.ndarray):
        return _by_shards(array, sharding)
    (placed,) = moved([array], [sharding])
    with meshes.outside_other_meshes(sharding.mesh):
        return jnp.copy(placed)


def _is_local(array: Any) -> bool:
    return isinstance(array, np.ndarray) or (
        isinstance(array, jax.Array) and array.is_fully_addressable and not jax.typeof(array).weak_type
    )


def _by_shards(array: Any, sharding: NamedSharding) -> jax.Array:
    """Reads only this process's shards of what may be a memory map."""
    if isinstance(array, np.ndarray):
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        return jax.make_array_from_callback(array.shape, sharding, lambda at: np.array(array[at], dtype))
    with jax.set_mesh(None):
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def to_host(array: Any) -> Any:
    """A NumPy copy; of typed keys, their bits."""
    if isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        array = multihost_utils.process_allgather(array, tiled=True)
    return np.array(array)


def off_mesh(array: Any) -> Any:
    """A device array's values, tied to no device. Typed keys stay keys."""
    if not isinstance(array, jax.Array):
        return array
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(to_host(array), impl=jax.random.key_impl(array))
    return to_host(array)
