"""The leaves of a checkpoint that are not tables. Each comes back exactly, or `save` refuses it."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxshard.api import placing
from jaxshard.errors import ShardingError


def check_array(array: Any, path: str) -> None:
    if isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer):
        if array.is_deleted():
            raise ShardingError(f"{path} was donated to a step. Save the state that the step returned.")
    elif (
        isinstance(array, jax.core.Tracer | np.ma.MaskedArray)
        or not _is_numeric(np.asarray(array).dtype)
        or (isinstance(array, int) and not -(2**63) <= array < 2**63)
    ):
        raise _refusal(array, path)


def describe_other(leaf: Any, path: str) -> dict[str, str]:
    """A string is saved. A function, such as an Equinox module's, is code, so only its name is."""
    if type(leaf) is str:
        return {"text": leaf}
    if callable(leaf):
        return {"function": getattr(leaf, "__name__", type(leaf).__name__)}
    raise _refusal(leaf, path)


def restored_other(saved: Mapping[str, str] | None, like: Any, path: str) -> Any:
    if saved is not None and "text" in saved:
        return saved["text"]
    if saved is not None and not (callable(like) and describe_other(like, path) == saved):
        raise ShardingError(f"{path} was the function {saved['function']} when saved. Put that in `like`.")
    return like


def form_of(array: Any) -> dict[str, Any]:
    """As JAX sees it, so that a Python number matches the array that a step makes of it."""
    dtype = array.dtype if hasattr(array, "dtype") else np.asarray(array).dtype
    return {"shape": list(np.shape(array)), "dtype": str(jax.dtypes.canonicalize_dtype(dtype, True))}


def restored_array(raw: np.ndarray, saved: Mapping[str, Any], like: Any) -> Any:
    shape, dtype = saved["stored"]
    is_big_endian = saved["dtype"].startswith(">")
    array = raw.view(jnp.dtype(saved["dtype"] if is_big_endian else dtype)).reshape(shape)
    if not isinstance(like, jax.Array | jax.ShapeDtypeStruct):
        return (
            array if isinstance(like, np.ndarray) else array[()] if hasattr(like, "dtype") else array.item()
        )
    is_key = jnp.issubdtype(like.dtype, jax.dtypes.prng_key)
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    if narrow != array.dtype and not np.array_equal(array.astype(narrow), array, equal_nan=True):
        return array  # the devices would cut it to 32 bits
    value = jnp.array(array.item()) if not is_key and like.weak_type and not shape else array
    # An array that was never placed must stay free to join others on any devices.
    is_placed = like.sharding is not None and getattr(like, "committed", True)
    placed = placing.copied(value, like.sharding) if is_placed else jnp.array(value)  # type: ignore[arg-type]
    return jax.random.wrap_key_data(placed, dtype=like.dtype) if is_key else placed  # type: ignore[arg-type]


def _is_numeric(dtype: np.dtype) -> bool:
    return dtype.kind in "bmM" or jnp.issubdtype(dtype, jnp.number)


def _refusal(leaf: Any, path: str) -> ShardingError:
    return ShardingError(
        f"{path} is a {type(leaf).__name__} that would not come back exactly. A checkpoint holds Tables, "
        "strings, numbers of up to 64 bits and arrays of them. Convert this leaf, or leave it out."
    )
