"""Counts how often each id is looked up, to keep rare ids out of a table and to drop idle rows."""

import numpy as np

from jaxshard.tables.index import locate

ENTRY = np.dtype([("id", "<i8"), ("count", "<i8"), ("step", "<i8")])


class Sightings:
    """For each id, how many training steps have looked it up, and which did last."""

    def __init__(self, admit_after: int, expire_after: int | None) -> None:
        self.admit_after, self.expire_after = admit_after, expire_after
        self.load(np.empty(0, ENTRY))

    def load(self, entries: np.ndarray) -> None:
        self._ids, self._counts, self._steps = (np.array(entries[name]) for name in ("id", "count", "step"))

    def entries(self) -> np.ndarray:
        entries = np.empty(len(self._ids), ENTRY)
        entries["id"], entries["count"], entries["step"] = self._ids, self._counts, self._steps
        return entries

    def admit(self, ids: np.ndarray, step: int) -> None:
        """Takes in the distinct sorted ids of rows that exist already."""
        at = self._places(ids, step)
        self._counts[at] = np.maximum(self._counts[at], self.admit_after)

    def has_row(self, ids: np.ndarray) -> np.ndarray:
        at, is_known = locate(self._ids, ids)
        is_known[is_known] = self._counts[at[is_known]] >= self.admit_after
        return is_known

    def record(self, ids: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray]:
        """Counts a step's distinct sorted ids. Gives those not yet admitted, and the rows that now expire."""
        at = self._places(ids, step)
        self._counts[at] += 1
        self._steps[at] = step
        waiting, expired = ids[self._counts[at] < self.admit_after], ids[:0]
        if self.expire_after is not None and (is_idle := self._steps <= step - self.expire_after).any():
            expired = self._ids[is_idle & (self._counts >= self.admit_after)]
            self._ids, self._counts, self._steps = (
                x[~is_idle] for x in (self._ids, self._counts, self._steps)
            )
        return waiting, expired

    def _places(self, ids: np.ndarray, step: int) -> np.ndarray:
        at, is_known = locate(self._ids, ids)
        if is_known.all():
            return at
        new = at[~is_known]
        self._ids = np.insert(self._ids, new, ids[~is_known])
        self._counts, self._steps = np.insert(self._counts, new, 0), np.insert(self._steps, new, step)
        return np.searchsorted(self._ids, ids)
