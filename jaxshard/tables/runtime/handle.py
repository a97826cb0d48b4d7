"""The host's side of a table: moves rows between the cache on the devices and the store.

Every worker keeps the whole directory and makes the same decisions, but moves only the rows that it owns.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxshard.api import placing
from jaxshard.errors import ShardingError
from jaxshard.tables.directory import Directory
from jaxshard.tables.index import ABSENT, spread
from jaxshard.tables.records import Field, unpack, width
from jaxshard.tables.runtime import siblings, workers
from jaxshard.tables.runtime.backing import Backing
from jaxshard.tables.runtime.cache import Cache, default_mesh
from jaxshard.tables.runtime.sightings import ENTRY, Sightings
from jaxshard.tables.runtime.statistics import Statistics
from jaxshard.tables.stores import SCAN_IDS

HASH_HEIGHT = 2**31 - 19  # the rows that a hash table appears to have inside a step
_INTERRUPTED = "A change to this Table was interrupted. Go back to a checkpoint with jaxshard.restore."


class Handle:
    def __init__(self, backing: Backing, cache_rows: int, lazy: bool, sightings: Sightings | None) -> None:
        self.backing, self.lazy, self.sightings = backing, lazy, sightings
        self.rows, self.height = backing.rows, backing.rows or HASH_HEIGHT
        self.capacity = min(-(-cache_rows // jax.process_count()), self.height)  # on each worker
        devices = jax.device_count()
        self.cache_height = -(-self.capacity * jax.process_count() // devices) * devices
        # Its height is how a lookup tells the table from the cache.
        self.cache_height += devices * (self.cache_height == self.height)
        self.statistics, self.is_closed = Statistics(), False
        self._staged: tuple[np.ndarray, np.ndarray] | None = None
        self._empty_cache(default_mesh())
        self._unclaimed = list(range(1, len(backing.fields)))  # optimizer state found in the store
        self._admit_stored_rows()

    def __repr__(self) -> str:
        return f"rows={self.rows}, {self.backing.fields[0]}, in {self.backing.store.name}"

    def check_usable(self) -> None:
        if self.backing.problem:
            raise ShardingError(self.backing.problem)

    def issue(self, field: int) -> jax.Array:
        self.issued.add(self.cache.arrays[field], field)
        return self.cache.arrays[field]

    def fields_of(self, arrays: Mapping[str, Any]) -> list[int]:
        """The field of each array, by its path. New optimizer state joins the record."""
        self.check_usable()
        found: dict[str, Any] = {path: self.issued.field_of(array) for path, array in arrays.items()}
        for path in [path for path, field in found.items() if field is None]:
            found[path] = siblings.recognize(arrays[path], self.cache, list(found.values()), path)
        if new := [path for path, field in found.items() if isinstance(field, Field)]:
            found.update(zip(new, self._join([found[path] for path in new], [arrays[path] for path in new])))
            for path in new:
                if isinstance(arrays[path], jax.Array):
                    self.issued.add(arrays[path], found[path])
        return list(found.values())

    def _join(self, fields: list[Field], arrays: list[Any]) -> list[int]:
        if self._unclaimed:
            stored = [self.backing.fields[i] for i in self._unclaimed]
            if stored != fields:
                raise ShardingError(
                    f"The store {self.backing.store.name} holds optimizer state of another shape: "
                    f"{', '.join(map(str, stored))}, where this one is {', '.join(map(str, fields))}. "
                    "Use the same optimizer, or save the parameters alone and restore them."
                )
            return self._unclaimed
        self.cache.arrays += [placing.copied(array, self.cache.sharding) for array in arrays]
        self.backing.fields = [*self.backing.fields, *fields]
        self._staged = None
        return list(range(len(self.backing.fields)))[-len(fields) :]

    def read(self, ids: np.ndarray) -> list[np.ndarray]:
        """Every field of these distinct sorted ids, from whichever tier has them. Nothing changes."""
        slots = self.directory.find(ids)
        is_cached = slots != ABSENT
        records = np.empty((len(ids), width(self.backing.fields)), np.uint8)
        mine = self.cache.take(slots[is_cached], workers.is_mine(ids[is_cached]))()
        records[is_cached], records[~is_cached] = (
            _shared(ids[is_cached], mine),
            self.read_store(ids[~is_cached]),
        )
        return unpack(records, self.backing.fields)

    def read_store(self, ids: np.ndarray) -> np.ndarray:
        with workers.together(ids):
            mine = self.fetch(ids)
        return _shared(ids, mine)

    def fetch(self, ids: np.ndarray) -> np.ndarray:
        """The records of this worker's share of some ids that are not cached."""
        if self._staged is not None and np.array_equal(self._staged[0], ids):
            return self._staged[1]
        mine = ids[workers.is_mine(ids)]
        return self.backing.fetch(mine, np.True_ if self.sightings is None else self.sightings.has_row(mine))

    def stage(self, ids: np.ndarray) -> None:
        """Reads ahead the rows that the next step will lack. They hold until the cache next changes."""
        missing = ids[self.directory.find(ids) == ABSENT]
        self._staged = missing, self.fetch(missing)

    def check_room(self, ids: np.ndarray, path: str) -> None:
        count = jax.process_count()
        if (most := np.bincount(spread(ids, count), minlength=1).max()) > self.capacity:
            raise ShardingError(
                f"This batch looks up {len(ids)} distinct ids in {path}, whose cache has "
                f"{self.capacity * count} rows. It needs cache_rows={most * count} or more, or fewer ids."
            )

    def load(self, ids: np.ndarray) -> np.ndarray:
        """Brings the rows of distinct sorted ids onto the devices, to be updated, and gives their slots."""
        directory, slots = self.directory, self.directory.find(ids)
        is_missing = slots == ABSENT
        missing = ids[is_missing]
        with workers.together(ids):
            self.backing.settle()
            self.backing.mark_dirty()
            records = self.fetch(missing)
        was_staged = self._staged is not None and records is self._staged[1]
        if not (is_mine := workers.is_mine(missing)).all():
            records, mine = np.zeros((len(missing), records.shape[1]), np.uint8), records
            records[is_mine] = mine
        slots[is_missing] = room = directory.room_for(missing, slots[~is_missing])
        if not self.statistics.steps:
            self.cache.take(room[:1], is_mine[:1])  # compiled now, rather than at the first eviction
        with self._changing():
            self._write_back(room[directory.is_dirty[room]])
            directory.release(room)
        self.cache.put(room, unpack(records, self.backing.fields))
        with self._changing():
            directory.assign(missing, room)
        self.statistics.hits += len(ids) - len(missing)
        self.statistics.rows_loaded += len(missing)
        self.statistics.rows_prefetched += len(missing) * was_staged
        return slots

    def updated(self, ids: np.ndarray, slots: np.ndarray, arrays: Mapping[int, jax.Array]) -> None:
        """Takes the arrays that a step gave for some fields."""
        with self._changing():
            for field, array in arrays.items():
                self.cache.arrays[field] = array
                self.issued.revoke(field)
            self.directory.mark_written(slots)
            self.backing.steps, self._unclaimed = self.backing.steps + 1, []
            self.statistics.steps += 1
            if self.sightings is not None:
                waiting, expired = self.sightings.record(ids, self.backing.steps)
                self.directory.forget(np.concatenate([waiting, expired]))
                self.backing.expire(expired[workers.is_mine(expired)])
                self.statistics.rows_expired += len(expired)

    def flush(self) -> None:
        """Leaves the store with every row as of the last step. It involves no other worker."""
        self.check_usable()
        if self.backing.is_dirty:
            self.backing.settle()
            dirty = np.flatnonzero(self.directory.is_dirty)
            for first in range(0, len(dirty), SCAN_IDS):
                self._write_back(dirty[first : first + SCAN_IDS])
                self.backing.settle()
            self.backing.mark_clean()

    def flush_together(self) -> None:
        with workers.together():
            self.flush()
        self.directory.is_dirty[:] = False

    def refill(
        self, description: dict[str, Any], chunks: Iterable[tuple[np.ndarray, np.ndarray]], seen: Any = None
    ) -> None:
        """Replaces all rows by these ids and records. The arrays given out so far no longer count."""
        if self.is_closed:
            self.check_usable()
        with self._changing():
            with workers.together():
                self.backing.clear(description)
                for ids, records in chunks:
                    if (is_mine := workers.is_mine(ids)).any():
                        self.backing.store.put(ids[is_mine], records[is_mine])
                self.backing.mark_clean()
            self._empty_cache(self.cache.sharding.mesh)
            self._unclaimed = []
            self._admit_stored_rows(seen)

    def close(self, reason: str) -> None:
        self.backing.problem, self.is_closed, self.cache.arrays = reason, True, []
        self.backing.store.close()

    def _write_back(self, slots: np.ndarray) -> None:
        if len(slots):
            slots = slots[np.argsort(self.directory.ids[slots])]  # stores find sorted ids faster
            ids = self.directory.ids[slots]
            is_mine = workers.is_mine(ids)
            self.backing.owe(ids[is_mine], self.cache.take(slots, is_mine))
            self.statistics.rows_written += len(slots)

    def _empty_cache(self, mesh: Any) -> None:
        count = jax.process_count()
        self.cache, self.issued = Cache(self.cache_height, self.backing.fields, mesh), siblings.Issued()
        self.directory = Directory(self.capacity, count, self.cache_height // count, self.rows)
        self._staged = None

    def _admit_stored_rows(self, seen: np.ndarray | None = None) -> None:
        if self.sightings is not None:
            self.sightings.load(np.empty(0, ENTRY) if seen is None else seen)
            mine = np.concatenate([np.empty(0, np.int64), *self.backing.store.scan()])
            self.sightings.admit(np.unique(np.concatenate(workers.gathered(mine))), self.backing.steps)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        self.backing.problem, self._staged = _INTERRUPTED, None
        yield
        self.backing.problem = None


def _shared(ids: np.ndarray, mine: np.ndarray) -> np.ndarray:
    """The records of all these ids, from each owner's."""
    if jax.process_count() == 1:
        return mine
    records, owners = np.empty((len(ids), mine.shape[1]), np.uint8), spread(ids, jax.process_count())
    for owner, part in enumerate(workers.gathered(mine)):
        records[owners == owner] = part
    return records
