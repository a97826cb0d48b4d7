"""A worker's store, as its table sees it.

The store's header says what a record holds, and whether a writer is at work. Evicted rows are written later,
while the devices run, and until then a fetch finds them here.
"""

import warnings
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np

from jaxshard.errors import ShardingError
from jaxshard.tables import stores
from jaxshard.tables.index import locate
from jaxshard.tables.records import Field, FirstRows, complete, unpack, width
from jaxshard.tables.runtime import workers
from jaxshard.tables.stores import WAY_OUT

VERSION = 1


class Backing:
    def __init__(self, store: stores.Store, rows: int | None, first_rows: FirstRows) -> None:
        self.store, self.rows, self.first_rows = store, rows, first_rows
        self.fields = [first_rows.field]
        self.active = [0]  # the fields in use: all but the state of optimizers that were replaced
        self.steps = 0
        self.supposed_copy: str | None = None  # the path of an argument that passes for a copy of a field
        self.is_whole = False  # every row came from an array, so none depends on the initializer
        self.problem: str | None = None  # why the rows cannot be used
        self._marked: list[Field] | None = None  # the fields in the header, if that says dirty
        self._evicted: tuple[np.ndarray, Callable[[], np.ndarray]] | None = None
        self._expired = np.empty(0, np.int64)

    def description(self) -> dict[str, Any]:
        """What a store's header and a checkpoint both say."""
        return {
            "rows": self.rows,
            "fields": [field.to_json() for field in self.fields],
            "first_row": None if self.is_whole else self.first_rows.sample,
            "steps": self.steps,
        }

    def blank(self) -> dict[str, Any]:
        """The description of this table before any training."""
        return {"fields": [self.fields[0].to_json()], "steps": 0, "first_row": self.first_rows.sample}

    def check(self, description: dict[str, Any], place: str) -> None:
        row, own = Field.from_json(description["fields"][0]), self.fields[0]
        if (row, description["rows"]) != (own, self.rows):
            raise ShardingError(
                f"{place} holds a table of another shape: rows={description['rows']} of {row}, where this "
                f"one has rows={self.rows} of {own}. Give it that shape, or name another place."
            )
        if not self.first_rows.made(description["first_row"]):
            raise ShardingError(
                f"{place} holds a table with another seed or init, so rows not yet seen would change. "
                "Make the Table with the same ones."
            )

    def adopt(self, description: dict[str, Any]) -> None:
        self.fields = [Field.from_json(field) for field in description["fields"]]
        self.steps, self.is_whole = description["steps"], description["first_row"] is None
        self.active = description.get("active", list(range(len(self.fields))))

    def count_step(self, fields: Collection[int]) -> None:
        """New optimizer state replaces any that does not come with it, unless that is used again later."""
        kept = [0] if max(fields) > max(self.active) else self.active
        self.active, self.steps = sorted({*kept, *fields}), self.steps + 1

    def read_header(self, allow_dirty: bool) -> None:
        name = f"The store {self.store.name}"
        with workers.together():
            try:
                header, damage = self.store.header(), None
            except stores.DamageError as error:
                header, damage = None, str(error)
            if header is not None:
                if header["version"] > VERSION:
                    raise ShardingError(
                        f"{name} has format {header['version']}. Upgrade jaxshard to open it."
                    )
                self.check(header, name)
                self.adopt(header)
        header = header or {"state": "clean", "workers": jax.process_count()}
        state = header["state"]
        mine = [damage is not None, state == "dirty", state == "mismatched", header["workers"], self.steps]
        is_damaged, is_dirty, is_mismatched, counts, steps = np.stack(workers.gathered(np.array(mine))).T
        if is_damaged.any():
            self.problem = damage or f"{name} is damaged on worker {is_damaged.argmax()}. {WAY_OUT}."
        elif (counts != jax.process_count()).any():
            self.problem = f"{name} was not written by {jax.process_count()} workers. {WAY_OUT}."
        elif is_dirty.any() and not is_mismatched.any():
            if not allow_dirty:
                self.problem = (
                    f"{name} was left dirty by a writer that crashed, and holds rows from mixed steps. "
                    f"{WAY_OUT}, or take the rows as they are with Table(..., allow_dirty=True)."
                )
        elif is_mismatched.any() or (steps != self.steps).any():
            self.problem = (
                f"{name} has parts that do not belong together: one has older data or none, or the list of "
                f"servers changed. {WAY_OUT}."
            )
        if self.problem:
            warnings.warn(self.problem, stacklevel=4)

    def fetch(self, ids: np.ndarray, may_exist: np.ndarray | np.bool_) -> np.ndarray:
        """The whole records of distinct sorted ids, made anew where there are none."""
        records, lengths = self.store.get(ids, width(self.fields))
        if self._evicted is not None:
            evicted = self._evicted[1]()
            at, is_wanted = locate(ids, self._evicted[0])
            records[at[is_wanted], : evicted.shape[1]] = evicted[is_wanted]
            lengths[at[is_wanted]] = evicted.shape[1]
        complete(ids, records, lengths * may_exist, self.fields, self.first_rows)
        if self.supposed_copy and not all(np.isfinite(x).all() for x in unpack(records, self.fields)):
            raise ShardingError(
                f"{self.supposed_copy} was made from a Table outside a step, where a function sees only the "
                "cache. Other rows hold NaN or infinity, which it may have been meant to change. Pass the "
                "Table itself, and apply the function to the rows that the step looks up."
            )
        return records

    def put_later(self, ids: np.ndarray, records: Callable[[], np.ndarray]) -> None:
        """Defers a write, whose records may still be on their way from the devices."""
        assert self._evicted is None
        self._evicted = ids, records

    def expire(self, ids: np.ndarray) -> None:
        self._expired = np.union1d(self._expired, ids)

    def settle(self) -> None:
        if self._evicted is not None:
            self.store.put(self._evicted[0], self._evicted[1]())
            self._evicted = None
        if len(self._expired):
            self.store.delete(self._expired)
            self._expired = self._expired[:0]

    def mark_dirty(self) -> None:
        """Must come before any change, whether in the store or on the devices."""
        if self._marked != self.fields:
            self.store.commit(self._header("dirty"))
            self._marked = list(self.fields)

    def mark_clean(self) -> None:
        self._marked = []  # if this fails, the header may say either
        self.store.commit(self._header("clean"))
        self._marked = None

    @property
    def is_dirty(self) -> bool:
        return self._marked is not None

    def clear(self, description: dict[str, Any]) -> None:
        """Leaves the store empty and dirty, for a table like the one described."""
        self._evicted, self._expired, self._marked = None, self._expired[:0], None
        self.store.clear(self._header("dirty"))
        self.adopt(description)
        self.mark_dirty()

    def _header(self, state: str) -> dict[str, Any]:
        own = {"version": VERSION, "state": state, "workers": jax.process_count(), "active": self.active}
        return own | self.description()
