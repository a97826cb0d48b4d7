"""Tells which field of a table an array stands for.

A table and its optimizer state share one handle, since `jax.tree.map` must find them alike. So the arrays
that a step gave out are known by identity, and any others by what they hold.
"""

import functools
import weakref
from collections import Counter
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxshard.errors import ShardingError
from jaxshard.tables.records import COPY, Field
from jaxshard.tables.runtime.cache import Cache


class Issued:
    """The arrays in the user's hands. Each stands for its field until a step updates that field."""

    def __init__(self) -> None:
        self._arrays: dict[int, tuple[weakref.ref[jax.Array], int, int]] = {}  # by the array's id
        self.updates: Counter[int] = Counter()  # of each field

    def add(self, array: jax.Array, field: int) -> None:
        # Not a Python function: that would run wherever the array dies, and swallow a Ctrl-C there.
        forget = functools.partial(self._arrays.pop, id(array))
        self._arrays[id(array)] = weakref.ref(array, forget), field, self.updates[field]

    def field_of(self, array: Any, even_if_donated: bool) -> int | None:
        if id(array) not in self._arrays:
            return None
        _, field, updates = self._arrays[id(array)]
        return field if updates == self.updates[field] or (even_if_donated and array.is_deleted()) else None


def check_shape(array: Any, height: int, path: str) -> None:
    if np.shape(array)[:1] != (height,):
        raise ShardingError(
            f"{path} belongs to a Table, but has shape {np.shape(array)} and so no entry for each row. State "
            "that spans rows, such as Adafactor's, cannot move with them. Use SGD or Adagrad for the table."
        )


def recognize(array: jax.Array, cache: Cache, taken: Collection[object], path: str) -> int | Field:
    """The field, outside `taken`, of which `array` is a copy; or else the new field that it starts."""
    check_shape(array, cache.height, path)
    if isinstance(array, jax.Array) and array.is_deleted():
        raise ShardingError(f"{path} was donated to an earlier step. Use the state that the step returned.")
    with jax.set_mesh(None):
        array = cache.placed(array)
        low, high = _range(array)
        if low == high:
            if 0 not in taken and array.shape == cache.arrays[0].shape and _equal(array, cache.arrays[0]):
                raise ShardingError(
                    f"{path} could be a copy of the Table or a new constant, as all cached rows are {low}. "
                    "Use the Table itself."
                )
            return Field(array.shape[1:], array.dtype, low.item())
        for i, own in enumerate(cache.arrays):
            if i not in taken and (own.shape, own.dtype) == (array.shape, array.dtype) and _equal(array, own):
                return i
        if array.shape == cache.arrays[0].shape and _equal(array, cache.arrays[0]):
            return Field(array.shape[1:], array.dtype, COPY)
    raise ShardingError(
        f"{path} is not the Table's current state, a copy of it, or a constant. It is from before an update "
        "or a restore, or was computed from the cache, which holds only some rows. Use the latest state, "
        "change tables only inside parallelize, and keep old versions with jaxshard.save."
    )


@jax.jit
def _range(array: jax.Array) -> tuple[jax.Array, jax.Array]:
    return array.min(), array.max()


@jax.jit
def _equal(array: jax.Array, own: jax.Array) -> jax.Array:
    return jnp.array_equal(array, own.astype(array.dtype), equal_nan=True)
