"""A write-back cache in host memory, of bounded size, before a slower store."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxshard.tables.directory import BOOKKEEPING_BYTES, Directory
from jaxshard.tables.index import ABSENT
from jaxshard.tables.stores import SCAN_IDS, Store


class CachedStore:
    """Rows enter when they are put. One that is got is on its way to the devices, and will come back."""

    def __init__(self, slow: Store, limit: int) -> None:
        self.name, self._slow, self._limit = slow.name, slow, limit
        self._empty(0)

    def get(self, ids: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
        slots, held = self._directory.find(ids), self._records.shape[1]
        is_here = slots != ABSENT
        records, lengths = np.zeros((len(ids), width), np.uint8), np.full(len(ids), held)
        records[is_here, :held] = self._records[slots[is_here]]
        records[~is_here], lengths[~is_here] = self._slow.get(ids[~is_here], width)
        return records, lengths

    def put(self, ids: np.ndarray, records: np.ndarray) -> None:
        if records.shape[1] != self._records.shape[1]:
            self._write_all()
            self._empty(records.shape[1])
        directory = self._directory
        if len(ids) > directory.capacity:
            self._slow.put(ids, records)
            directory.forget(ids)
            return
        slots = directory.find(ids)
        is_new = slots == ABSENT
        slots[is_new] = directory.room_for(ids[is_new], slots[~is_new])
        self._write(slots[is_new])
        directory.assign(ids[is_new], slots[is_new])
        self._records[slots] = records
        directory.mark_written(slots)

    def delete(self, ids: np.ndarray) -> None:
        self._slow.delete(ids)
        self._directory.forget(ids)

    def scan(self) -> Iterator[np.ndarray]:
        self._write_all()
        return self._slow.scan()

    def header(self) -> dict[str, Any] | None:
        return self._slow.header()

    def commit(self, header: dict[str, Any]) -> None:
        self._write_all()
        self._slow.commit(header)

    def clear(self, header: dict[str, Any]) -> None:
        self._empty(0)
        self._slow.clear(header)

    def close(self) -> None:
        self._empty(0)
        self._slow.close()

    def _empty(self, width: int) -> None:
        capacity = self._limit // (width + BOOKKEEPING_BYTES) if width else 0
        self._directory, self._records = Directory(capacity), np.zeros((capacity, width), np.uint8)

    def _write(self, slots: np.ndarray) -> None:
        if len(slots := slots[self._directory.is_dirty[slots]]):
            self._slow.put(self._directory.ids[slots], self._records[slots])
            self._directory.is_dirty[slots] = False

    def _write_all(self) -> None:
        slots = np.flatnonzero(self._directory.is_dirty)
        slots = slots[np.argsort(self._directory.ids[slots])]
        for first in range(0, len(slots), SCAN_IDS):
            self._write(slots[first : first + SCAN_IDS])
