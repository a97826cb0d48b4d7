"""The host's side of a table, which moves rows between the cache on the devices and the store.

Every worker keeps the whole directory and makes the same decisions, but moves only the rows that it owns.
Whoever calls a handle holds its `lock`, through `exclusive`.
"""

import contextlib
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxshard.api import placing
from jaxshard.errors import ShardingError
from jaxshard.tables.directory import Directory
from jaxshard.tables.index import ABSENT, spread
from jaxshard.tables.records import COPY, Field, unpack, width
from jaxshard.tables.runtime import siblings, workers
from jaxshard.tables.runtime.backing import Backing
from jaxshard.tables.runtime.cache import Cache, default_mesh
from jaxshard.tables.runtime.sightings import ENTRY, Sightings
from jaxshard.tables.stores import SCAN_IDS
from jaxshard.units import format_seconds

HASH_HEIGHT = 2**31 - 19  # the rows that a hash table appears to have inside a step
_INTERRUPTED = "A change to this Table was interrupted. Go back to a checkpoint with jaxshard.restore."


@dataclass
class Statistics:
    """Counts are of the whole table, and take an id once for each training step that looks it up."""

    steps: int = 0
    hits: int = 0
    rows_loaded: int = 0
    rows_prefetched: int = 0  # of those loaded
    rows_written: int = 0
    rows_expired: int = 0
    seconds_waited: float = 0.0  # on this worker, between a step's call and its launch

    @property
    def hit_rate(self) -> float:
        return self.hits / max(self.hits + self.rows_loaded, 1)

    def __str__(self) -> str:
        return (
            f"{self.steps:,} steps, hit rate {self.hit_rate:.1%}, {self.rows_loaded:,} rows loaded "
            f"({self.rows_prefetched:,} prefetched), {self.rows_written:,} written back, "
            f"{self.rows_expired:,} expired, waited {format_seconds(self.seconds_waited)}"
        )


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
        self.lock = threading.RLock()
        self.is_interrupted = False  # by a Ctrl-C that the next step must raise
        self._trainer: threading.Thread | None = None
        self._staged: tuple[np.ndarray, np.ndarray] | None = None
        self._empty_cache(default_mesh())
        self._unclaimed = backing.active[1:]  # optimizer state found in the store
        if not backing.problem:
            self._admit_stored_rows()

    def __repr__(self) -> str:
        return f"rows={self.rows}, {self.backing.fields[0]}, in {self.backing.store.name}"

    def check_usable(self) -> None:
        if self.backing.problem:
            raise ShardingError(self.backing.problem)
        trainer = self._trainer or threading.current_thread()
        if jax.process_count() > 1 and trainer is not threading.current_thread() and trainer.is_alive():
            raise ShardingError(
                f"The thread {trainer.name} trains this Table, and all workers must make their calls in one "
                "order. With several workers, use the Table from that thread alone."
            )

    def issue(self, field: int) -> jax.Array:
        self.issued.add(self.cache.arrays[field], field)
        return self.cache.arrays[field]

    def fields_of(self, arrays: Mapping[str, Any], even_if_donated: bool = False) -> list[int | Field]:
        """For each array, by its path, the number of its field, or else the field that it would start."""
        self.check_usable()
        found: dict[str, Any] = {path: self.issued.field_of(x, even_if_donated) for path, x in arrays.items()}
        unknown = [path for path, field in found.items() if field is None]
        for path in unknown:
            found[path] = siblings.recognize(arrays[path], self.cache, list(found.values()), path)
        new = {path: field for path, field in found.items() if isinstance(field, Field)}
        copies = [path for path in unknown if path not in new or new[path].start == COPY]
        is_cast = bool(copies) and 0 not in found.values()
        if not is_cast and list(new.values()) == [self.backing.fields[i] for i in self._unclaimed]:
            found.update(zip(new, self._unclaimed))
            copies = [path for path in copies if path not in new]
        self.backing.supposed_copy = copies[0] if copies else None
        if copies:
            self._staged = None
        return list(found.values())

    def join(self, arrays: Mapping[str, Any], found: list[int | Field]) -> list[int]:
        """Makes what `fields_of` found part of the records, for a step that trains the table."""
        new = [field for field in found if isinstance(field, Field)]
        if 0 not in found and any(field.start == COPY for field in new):
            raise ShardingError(
                f"{self.backing.supposed_copy} is a cast of a Table, so training it would leave the Table's "
                "own rows behind. Cast the rows inside the step, or make the Table with that dtype."
            )
        if new and self._unclaimed:
            stored = ", ".join(str(self.backing.fields[i]) for i in self._unclaimed)
            raise ShardingError(
                f"The store {self.backing.store.name} holds optimizer state of another shape: {stored}, "
                f"where this one is {', '.join(map(str, new))}. Use the same optimizer, or save the "
                "parameters alone and restore them."
            )
        if self.backing.supposed_copy:
            with workers.together():  # it is about to stand for every row
                for ids in self.backing.store.scan():
                    self.backing.fetch(np.unique(ids), np.True_)
        numbers = []
        for array, field in zip(arrays.values(), found):
            if isinstance(field, Field):
                self.cache.arrays.append(placing.copied(array, self.cache.sharding))
                self.backing.fields, self._staged = [*self.backing.fields, field], None
                field = len(self.backing.fields) - 1
            if isinstance(array, jax.Array):
                self.issued.add(array, field)
            numbers.append(field)
        return numbers

    def read(self, ids: np.ndarray) -> list[np.ndarray]:
        """Every field of these distinct sorted ids, from whichever tier has them. Nothing changes."""
        slots = self.directory.find(ids)
        is_cached = slots != ABSENT
        records = np.empty((len(ids), width(self.backing.fields)), np.uint8)
        mine = self.cache.take(slots[is_cached], workers.is_mine(ids[is_cached]))()
        records[is_cached] = _shared(ids[is_cached], mine)
        records[~is_cached] = self.read_store(ids[~is_cached])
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

    def updated(
        self, ids: np.ndarray, slots: np.ndarray, given: Collection[int], arrays: Mapping[int, jax.Array]
    ) -> None:
        """Takes the arrays that a step returned for some of the fields that it was given."""
        with self._changing():
            for field, array in arrays.items():
                self.cache.arrays[field] = array
                self.issued.updates[field] += 1
            self.directory.mark_written(slots)
            self.backing.count_step(given)
            self._unclaimed, self._trainer = [], threading.current_thread()
            self.statistics.steps += 1
            if self.sightings is not None:
                waiting, expired = self.sightings.record(ids, self.backing.steps)
                self.directory.forget(np.concatenate([waiting, expired]))
                self.backing.expire(expired[workers.is_mine(expired)])
                self.statistics.rows_expired += len(expired)

    def flush(self) -> None:
        """Leaves the store with every row as of the last step. It involves no other worker."""
        if self.backing.is_dirty:
            self.backing.settle()
            dirty = np.flatnonzero(self.directory.is_dirty)
            for first in range(0, len(dirty), SCAN_IDS):
                self._write_back(dirty[first : first + SCAN_IDS])
                self.backing.settle()
            self.backing.mark_clean()

    def flush_together(self) -> None:
        self.check_usable()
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
        self.directory, self.sightings, self._staged = Directory(0), None, None  # the handle may live on
        self.backing.store.close()

    def _write_back(self, slots: np.ndarray) -> None:
        if len(slots):
            slots = slots[np.argsort(self.directory.ids[slots])]  # stores find sorted ids faster
            ids = self.directory.ids[slots]
            is_mine = workers.is_mine(ids)
            self.backing.put_later(ids[is_mine], self.cache.take(slots, is_mine))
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
