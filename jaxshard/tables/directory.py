"""Which row lies in which slot of a cache, and which rows leave first."""

import numpy as np

from jaxshard.tables.index import ABSENT, index_for, spread

BOOKKEEPING_BYTES = 64  # for each slot: the directory, and its index while that is rebuilt
_EMPTY = -1.0
_TURNOVERS_TO_HALVE = 8  # counts fade, so that rows that were once popular do leave


class Directory:
    """Evicts the least frequently used. Owner `o` has the `capacity` slots from `o * stride` on."""

    def __init__(
        self, capacity: int, owners: int = 1, stride: int | None = None, rows: int | None = None
    ) -> None:
        self.capacity, self.owners, self.stride = capacity, owners, stride or capacity
        self.ids = np.zeros(owners * self.stride, np.int64)
        self.is_dirty = np.zeros(len(self.ids), bool)
        self._uses = np.full(len(self.ids), _EMPTY, np.float32)
        self._index, self._arrivals = index_for(rows), 0

    def find(self, ids: np.ndarray) -> np.ndarray:
        return self._index.get(ids)

    def room_for(self, ids: np.ndarray, pinned: np.ndarray) -> np.ndarray:
        """A slot for each of these new ids, outside the pinned slots. Nothing changes until `assign`."""
        uses, slots, owners = self._uses.copy(), np.empty(len(ids), np.int64), spread(ids, self.owners)
        uses[pinned] = np.inf
        for owner in range(self.owners):
            first, is_owned = owner * self.stride, owners == owner
            if count := int(np.count_nonzero(is_owned)):
                slots[is_owned] = first + _smallest(uses[first : first + self.capacity], count)
        return slots

    def assign(self, ids: np.ndarray, slots: np.ndarray) -> None:
        self.release(slots)
        self._index.set(ids, slots)
        self.ids[slots], self._uses[slots] = ids, 0
        self._arrivals += len(ids)
        if self._arrivals > _TURNOVERS_TO_HALVE * self.capacity * self.owners:
            self._uses[self._uses > 0] /= 2
            self._arrivals = 0

    def release(self, slots: np.ndarray) -> None:
        self._index.set(self.ids[slots[self._uses[slots] != _EMPTY]], ABSENT)
        self._uses[slots], self.is_dirty[slots] = _EMPTY, False

    def forget(self, ids: np.ndarray) -> None:
        slots = self.find(ids)
        self.release(slots[slots != ABSENT])

    def mark_written(self, slots: np.ndarray) -> None:
        self._uses[slots] += 1
        self.is_dirty[slots] = True


def _smallest(values: np.ndarray, count: int) -> np.ndarray:
    """As `argpartition`, which is slow among many ties, and breaks them differently on different CPUs."""
    limit = values.min()
    if np.count_nonzero(values == limit) < count:
        limit = np.partition(values, count - 1)[count - 1]
    below = np.flatnonzero(values < limit)
    return np.concatenate([below, np.flatnonzero(values == limit)[: count - len(below)]])
