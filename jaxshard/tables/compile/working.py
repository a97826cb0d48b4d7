"""The size of a table's working set, and the place of each looked-up row in it.

A working set has a *group* of rows for each shard of the cache, which holds the rows that lie in that shard.
So reading it and writing it back send nothing between devices.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxshard.tables.index import ABSENT
from jaxshard.tables.runtime.cache import row_sharding
from jaxshard.tables.runtime.handle import Handle

_ALWAYS_ROOM = 2048  # ids: for no more than these, a working set has room for every one to be distinct
_DEVIATIONS = 8  # of room above a group's expected count


class Arrangement(NamedTuple):
    rows: np.ndarray  # [group, place] or, with one group, [place]: the row within the group's shard
    places: np.ndarray  # of each id, counted over all groups


class WorkingSet:
    """`count` is the number of ids in a batch, with repeats. A saved plan has the `largest` size."""

    def __init__(self, handle: Handle, count: int, is_trained: bool, mesh: Any, is_planned: bool) -> None:
        self._devices, self._height = mesh.size, handle.cache_height
        most = min(count, self._height) if is_trained else count
        (block,) = row_sharding(mesh, self._height).shard_shape((self._height,))
        self.groups = self._height // block
        share = most / self.groups
        fullest = min(int(share + _DEVIATIONS * (math.sqrt(share) + 1)), block if is_trained else most, most)
        # Unless it holds the whole table, a working set has a spare row that stands for all the others.
        self.largest = self._rounded(self.groups * (fullest + 1))
        if self.largest >= handle.height:
            self.groups, self.largest = 1, min(self._rounded(most + 1), handle.height)
        self.size = self.largest if is_planned else 0

    def shape(self, size: int) -> tuple[int, ...]:
        return (size,) if self.groups == 1 else (self.groups, size // self.groups)

    def arrange(self, rows: np.ndarray) -> Arrangement:
        """For these rows of the cache. `ABSENT` ones, which come from the host, go anywhere."""
        block, numbers = self._height // self.groups, np.arange(len(rows))
        # NumPy's stable sort of 16-bit keys is a radix sort.
        homes = np.where(rows == ABSENT, numbers % self.groups, rows // block).astype(np.uint16)
        counts = np.bincount(homes, minlength=self.groups)
        self._make_room(self.groups * int(counts.max()))
        room, places = self.size // self.groups, np.empty(len(rows), np.int32)
        gaps = room * np.arange(self.groups) - counts.cumsum() + counts
        places[np.argsort(homes, kind="stable")] = numbers + gaps.repeat(counts)
        # Spare places get rows past the shard's end, distinct like the others.
        within = np.tile(np.arange(block, block + room, dtype=np.int32), self.groups)
        within[places] = np.where(rows == ABSENT, ABSENT, rows % block)
        return Arrangement(within.reshape(self.shape(self.size)), places)

    def _make_room(self, needed: int) -> None:
        """Each size is compiled anew, so it only grows, and then by more than it must."""
        if needed >= self.size:
            spare = 0.1 * needed + _DEVIATIONS * math.sqrt(needed)
            roomy = self._rounded(max(int(needed + spare), 3 * self.size // 2, _ALWAYS_ROOM))
            is_lopsided = self.groups > 1 and needed >= self.largest
            self.size = roomy if is_lopsided else min(roomy, self.largest)

    def _rounded(self, size: int) -> int:
        return size + -size % self._devices
