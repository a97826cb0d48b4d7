"""Where the rows lie that are not on the devices."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from jaxshard.errors import ShardingError

Location = str | os.PathLike[str] | Sequence[str] | None
SCAN_IDS = 1 << 14


class Store(Protocol):
    """One worker's records by id. Ids in a call are distinct. A call that fails may be made again."""

    name: str

    def get(self, ids: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
        """The records, padded to `width` bytes, and their lengths: 0 for an id that has none."""

    def put(self, ids: np.ndarray, records: np.ndarray) -> None: ...

    def delete(self, ids: np.ndarray) -> None: ...

    def scan(self) -> Iterator[np.ndarray]:
        """All ids, a few at a time."""

    def header(self) -> dict[str, Any] | None:
        """What `commit` last wrote."""

    def commit(self, header: dict[str, Any]) -> None:
        """Writes the header, after all that was put before it."""

    def clear(self, header: dict[str, Any]) -> None:
        """Writes the header, then deletes the records."""

    def close(self) -> None: ...


def parse(location: Location) -> str | list[str] | None:
    """A folder's real path, the servers' URLs, or None for host memory."""
    is_url = lambda text: isinstance(text, str) and "://" in text
    if location is None:
        return None
    if isinstance(location, str | os.PathLike) and os.fspath(location):
        return [str(location)] if is_url(location) else os.path.realpath(location)
    if isinstance(location, list | tuple) and location and all(map(is_url, location)):
        return list(location)
    raise ShardingError(
        f"store is a {type(location).__name__} that names no store. Give None, a path, a URL such as "
        '"valkey://127.0.0.1:6379", or a list of such URLs.'
    )


def backend(library: str) -> Any:
    """The module of the store that is built on `library`, which is also the name of its extra."""
    try:
        importlib.import_module(library)
    except ImportError as error:
        raise ShardingError(
            f"This store needs {library}, which is an extra. Run: pip install {library}"
        ) from error
    return importlib.import_module(f"{__name__}.{library}_store")


def keys_of(ids: np.ndarray) -> list[bytes]:
    return ids.astype(">i8").view("V8").tolist()


def ids_of(keys: Sequence[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(keys), ">i8").astype(np.int64)


def values_of(records: np.ndarray) -> list[bytes]:
    return np.ascontiguousarray(records).view(f"V{records.shape[1]}")[:, 0].tolist()


def records_of(values: Sequence[bytes | None], width: int) -> tuple[np.ndarray, np.ndarray]:
    found = [value or b"" for value in values]
    joined = bytearray().join([value.ljust(width, b"\0") for value in found])
    return np.frombuffer(joined, np.uint8).reshape(len(found), width), np.fromiter(map(len, found), np.int64)
