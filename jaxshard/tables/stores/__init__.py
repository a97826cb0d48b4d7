"""Where the rows lie that are not on the devices."""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from jaxshard.errors import ShardingError

SCAN_IDS = 1 << 14
WAY_OUT = "Go back to a checkpoint with jaxshard.restore, or start afresh with table.clear()"


class DamageError(ShardingError):
    """The store can only be cleared."""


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
