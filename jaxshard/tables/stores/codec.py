"""Ids and records as the bytes that a store holds."""

from collections.abc import Sequence

import numpy as np


def as_items(records: np.ndarray) -> np.ndarray:
    """A view with one long item for each record, which NumPy moves faster than a row of bytes."""
    return records.view(f"V{records.shape[1]}")[:, 0]


def keys_of(ids: np.ndarray) -> list[bytes]:
    return ids.astype(">i8").view("V8").tolist()


def ids_of(keys: Sequence[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(keys), ">i8").astype(np.int64)


def values_of(records: np.ndarray) -> list[bytes]:
    return as_items(np.ascontiguousarray(records)).tolist()


def records_of(values: Sequence[bytes | None], width: int) -> tuple[np.ndarray, np.ndarray]:
    found = [value or b"" for value in values]
    joined = bytearray().join([value.ljust(width, b"\0") for value in found])
    return np.frombuffer(joined, np.uint8).reshape(len(found), width), np.fromiter(map(len, found), np.int64)
