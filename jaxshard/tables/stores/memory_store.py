"""Records in host memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxshard.tables.index import ABSENT, DirectIndex, SortedIndex, index_for
from jaxshard.tables.stores import SCAN_IDS
from jaxshard.tables.stores.codec import as_items


class MemoryStore:
    name = "host memory"
    _index: DirectIndex | SortedIndex
    _free: np.ndarray  # the places of deleted records
    _used: int

    def __init__(self, rows: int | None) -> None:
        self._rows = rows
        self._empty()

    def get(self, ids: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
        self._reserve(self._used, width)
        places = np.maximum(self._index.get(ids), 0)
        return self._records.take(places, axis=0), self._lengths[places]

    def put(self, ids: np.ndarray, records: np.ndarray) -> None:
        places = self._index.get(ids)
        if count := int(np.count_nonzero(is_new := places == ABSENT)):
            fresh = max(count - len(self._free), 0)
            self._reserve(self._used + fresh, records.shape[1])
            free = np.concatenate([self._free, self._used + np.arange(fresh)])
            places[is_new], self._free, self._used = free[:count], free[count:], self._used + fresh
            self._index.set(ids[is_new], places[is_new])
        self._reserve(self._used, records.shape[1])
        as_items(self._records[:, : records.shape[1]])[places] = as_items(records)
        self._lengths[places] = records.shape[1]

    def delete(self, ids: np.ndarray) -> None:
        places = self._index.get(ids)
        self._index.set(ids[places != ABSENT], ABSENT)
        self._free = np.concatenate([self._free, places[places != ABSENT]])

    def scan(self) -> Iterator[np.ndarray]:
        ids = self._index.ids()
        return (ids[first : first + SCAN_IDS] for first in range(0, len(ids), SCAN_IDS))

    def header(self) -> dict[str, Any] | None:
        return None

    def commit(self, header: dict[str, Any]) -> None:
        """Nothing here outlives the process."""

    def clear(self, header: dict[str, Any]) -> None:
        self._empty()

    def close(self) -> None:
        self._empty()

    def _empty(self) -> None:
        # Place 0 stays empty, and stands for every id that has no record.
        self._records, self._lengths, self._used = np.zeros((1, 0), np.uint8), np.zeros(1, np.int32), 1
        self._index, self._free = index_for(self._rows), np.empty(0, np.int64)

    def _reserve(self, count: int, width: int) -> None:
        height, old_width = self._records.shape
        if count > height or width > old_width:
            # Spare rows cost no memory until they are written.
            records = np.zeros((height if count <= height else 2 * count, max(width, old_width)), np.uint8)
            records[: self._used, :old_width] = self._records[: self._used]
            self._records, self._lengths = records, np.pad(self._lengths, (0, len(records) - height))
