"""Maps ids to numbers, many at a time."""

import numpy as np

from jaxshard.errors import ShardingError

ABSENT = -1
_RECENT_SHARE = 8
_MOST_DIRECT_ROWS = 1 << 24


def check_range(ids: np.ndarray, rows: int, place: object) -> None:
    """Negative ids have had `rows` added."""
    if ids.size and not 0 <= ids.min() <= ids.max() < rows:
        wrong = int(ids.max()) if ids.max() >= rows else int(ids.min()) - rows
        raise ShardingError(
            f"{place}: the id {wrong} is out of range for a Table of {rows} rows. Give it more rows, or "
            "rows=None to take any id."
        )


def locate(keys: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each id belongs among sorted keys, and whether it is there."""
    at = np.searchsorted(keys, ids)
    return at, keys.take(at, mode="clip") == ids if len(keys) else np.zeros(len(ids), bool)


def spread(ids: np.ndarray, parts: int, salt: int = 0) -> np.ndarray:
    """The part that each id belongs to. Stores depend on it, so it must never change."""
    if parts == 1:
        return np.zeros(len(ids), np.int64)
    mixed = (ids.view(np.uint64) + np.uint64(salt)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
    return (mixed >> np.uint64(32)).astype(np.int64) % parts


def distinct(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `np.unique` with the inverse. Where an id and its position fit one word, a plain sort is faster."""
    bits = len(ids).bit_length()
    if not len(ids) or ids.min() < 0 or int(ids.max()).bit_length() + bits > 63:
        return np.unique(ids, return_inverse=True)
    words = np.sort(ids << bits | np.arange(len(ids)))
    ordered, inverse = words >> bits, np.empty(len(ids), np.int32)
    is_first = np.concatenate([[True], ordered[1:] != ordered[:-1]])
    inverse[words & ((1 << bits) - 1)] = np.cumsum(is_first, dtype=np.int32) - 1
    return ordered[is_first], inverse


def index_for(rows: int | None) -> DirectIndex | SortedIndex:
    return DirectIndex(rows) if rows is not None and rows <= _MOST_DIRECT_ROWS else SortedIndex()


class DirectIndex:
    """An entry for every id below `rows`."""

    def __init__(self, rows: int) -> None:
        self._numbers = np.full(rows, ABSENT, np.int32)

    def get(self, ids: np.ndarray) -> np.ndarray:
        return self._numbers.take(ids).astype(np.int64)

    def set(self, ids: np.ndarray, numbers: np.ndarray | int) -> None:
        self._numbers[ids] = numbers

    def ids(self) -> np.ndarray:
        return np.flatnonzero(self._numbers != ABSENT)


class SortedIndex:
    """Two sorted levels. New ids go into the short one, so that adding a few does not move them all."""

    def __init__(self) -> None:
        self._old = self._recent = (np.empty(0, np.int64), np.empty(0, np.int64))

    def get(self, ids: np.ndarray) -> np.ndarray:
        found = np.full(len(ids), ABSENT)
        for keys, values in (self._old, self._recent):
            at, is_there = locate(keys, ids)
            found[is_there] = values[at[is_there]]
        return found

    def set(self, ids: np.ndarray, numbers: np.ndarray | int) -> None:
        """The ids must be distinct. Setting `ABSENT` removes them."""
        order = np.argsort(ids)
        ids, numbers = ids[order], np.broadcast_to(numbers, ids.shape)[order]
        for keys, values in (self._old, self._recent):
            at, is_there = locate(keys, ids)
            values[at[is_there]] = numbers[is_there]
            ids, numbers = ids[~is_there], numbers[~is_there]
        if len(ids):
            self._recent = _merged(self._recent, (ids, numbers))
        if len(self._recent[0]) * _RECENT_SHARE > len(self._old[0]):
            keys, values = _merged(self._old, self._recent)
            self._old = keys[values != ABSENT], values[values != ABSENT]
            self._recent = np.empty(0, np.int64), np.empty(0, np.int64)

    def ids(self) -> np.ndarray:
        return np.concatenate([keys[values != ABSENT] for keys, values in (self._old, self._recent)])


def _merged(level: tuple[np.ndarray, ...], new: tuple[np.ndarray, ...]) -> tuple[np.ndarray, np.ndarray]:
    at = np.searchsorted(level[0], new[0])
    return np.insert(level[0], at, new[0]), np.insert(level[1], at, new[1])
