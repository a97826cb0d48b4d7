"""How a row is stored and moved: as one *record* of bytes, with its optimizer state after it.

Each array that has a share in the record is a *field*. A row that was never stored is made from its id.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

INIT, COPY = "init", "copy"
_ROWS_A_DRAW = 512
_ROUNDING_SHARE = 1e-3


@dataclass(frozen=True)
class Field:
    """One array's share of a record. It starts from the initializer, as a copy of the row, or as a number."""

    shape: tuple[int, ...]
    dtype: np.dtype
    start: str | float

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def to_json(self) -> dict[str, Any]:
        return {"shape": list(self.shape), "dtype": self.dtype.name, "start": self.start}

    @staticmethod
    def from_json(data: dict[str, Any]) -> Field:
        return Field(tuple(data["shape"]), jnp.dtype(data["dtype"]), data["start"])

    def __str__(self) -> str:
        start = {INIT: "", COPY: " from a copy of the row"}.get(str(self.start), f" from {self.start}")
        return f"{self.dtype.name}{list(self.shape)}{start}"


def width(fields: Sequence[Field]) -> int:
    return sum(field.nbytes for field in fields)


def unpack(records: np.ndarray, fields: Sequence[Field]) -> list[np.ndarray]:
    """A view of each field."""
    ends = np.cumsum([field.nbytes for field in fields])
    return [
        records[:, end - field.nbytes : end].view(field.dtype).reshape(len(records), *field.shape)
        for field, end in zip(fields, ends)
    ]


def pack(arrays: Sequence[np.ndarray]) -> np.ndarray:
    flat = [np.ascontiguousarray(x).reshape(len(x), math.prod(x.shape[1:])) for x in arrays]
    return np.concatenate([x.view(np.uint8) for x in flat], axis=1)


def contents_of(field: int | Field, arrays: Sequence[np.ndarray]) -> np.ndarray:
    """One of a record's unpacked arrays, by its number; or what a field that it lacks starts from."""
    if not isinstance(field, Field):
        return arrays[field]
    if field.start == COPY:
        return arrays[0].astype(field.dtype)
    return np.full((len(arrays[0]), *field.shape), field.start, field.dtype)


def complete(
    ids: np.ndarray, records: np.ndarray, lengths: np.ndarray, fields: Sequence[Field], first_rows: FirstRows
) -> None:
    """Fills in the fields past each record's length: all, for a new row; the state, for a new optimizer."""
    views, end = unpack(records, fields), 0
    for field, view in zip(fields, views):
        end += field.nbytes
        if (lacks := lengths < end).any():
            is_row = field.start == INIT
            view[lacks] = first_rows(ids[lacks]) if is_row else contents_of(field, [views[0][lacks]])


@dataclass(frozen=True)
class FirstRows:
    """Makes each row from the seed and its id alone."""

    init: Callable[..., Any]
    seed: int
    field: Field

    def __call__(self, ids: np.ndarray) -> np.ndarray:
        padded = np.zeros(len(ids) + -len(ids) % _ROWS_A_DRAW, "<i8")
        padded[: len(ids)] = ids
        seed = np.array([self.seed], "<i8").view("<u4")
        with jax.set_mesh(None), jax.threefry_partitionable(True):
            draws = [
                _draw(self.init, self.field, seed, halves)
                for halves in padded.view("<u4").reshape(-1, _ROWS_A_DRAW, 2)
            ]
        return np.concatenate(draws)[: len(ids)]

    @functools.cached_property
    def sample(self) -> list[float]:
        """Tells one seed and initializer from another."""
        return self(np.zeros(1, np.int64))[0, :8].astype(float).tolist()

    def made(self, sample: Sequence[float] | None) -> bool:
        """Whether a sample is this one's, as another version of JAX or another back end may round it."""
        if sample is None:
            return True
        # Another seed moves an entry by about the spread of all entries, and rounding by a small part of it.
        spread = self(np.arange(_ROWS_A_DRAW)).astype(float).std()
        rounding = 16 * float(jnp.finfo(self.field.dtype).eps)
        return np.allclose(sample, self.sample, rtol=rounding, atol=_ROUNDING_SHARE * spread)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _draw(init: Callable[..., Any], field: Field, seed: jax.Array, halves: jax.Array) -> jax.Array:
    def row(half: jax.Array) -> jax.Array:
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        key = jax.random.fold_in(jax.random.fold_in(key, half[0]), half[1])
        return init(key, (1, *field.shape), field.dtype).reshape(field.shape).astype(field.dtype)

    return jax.vmap(row)(halves)
