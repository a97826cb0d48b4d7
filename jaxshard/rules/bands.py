"""Known indices that stay near a line, as those of a sliding window or of a mesh's edges do.

A device that holds a block of such indices needs only a window of the table: its own rows and a halo. A
window may run past the table's end and on from its start, so that periodic indices have small ones too.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxshard.collectives.halo import Piece, fetch_rows
from jaxshard.ir.layout import Axes

_MOST_SHARDS = 3  # in one window
_ALIGNED_GROWTH = 1.25  # windows may be this much longer if they then line up with the shards


class Windows(NamedTuple):
    """For each device, where its window starts and which rows of it are read."""

    starts: np.ndarray
    length: int
    needed: np.ndarray  # [device, (first, end)]


class Band:
    """The rows of the table's dimension `dim` that each position of the indices' dimension `along` reads."""

    def __init__(self, dim: int, along: int, indices: np.ndarray, span: int, size: int) -> None:
        """Each index is in range, and reads `span` of the table's `size` rows."""
        self.dim, self.along, self.size = dim, along, size
        rows = np.moveaxis(indices, along, 0).reshape(indices.shape[along], -1)
        rows = rows - self._turns(rows - rows[:, :1])
        self._reach = np.stack([rows.min(1), rows.max(1) + span], -1)
        self.windows: Callable[[int], Windows] = functools.cache(self._windows)

    def fits(self, parts: int) -> bool:
        length = self.windows(parts).length
        return length < self.size and length <= _MOST_SHARDS * -(-self.size // parts)

    def fetch(self, shard: Any, axes: Axes, parts: int) -> Any:
        """This device's window. The rows that it does not read hold anything."""
        starts, length, needed = self.windows(parts)
        laps = [Piece(0, 0, self.size)] * 4  # windows are counted from the second
        return fetch_rows(
            [shard], laps, (starts + self.size).tolist(), length, self.dim, axes, needed=needed + self.size
        )

    def _windows(self, parts: int) -> Windows:
        count = -(-len(self._reach) // parts)
        reach = np.pad(self._reach, [(0, count * parts - len(self._reach)), (0, 0)], "edge")
        reach = reach.reshape(parts, count, 2)
        reach = reach - self._turns(reach[..., :1] - reach[:, count // 2, None, :1])
        needed = np.stack([reach[..., 0].min(1), reach[..., 1].max(1)], -1)
        own = np.arange(parts) * -(-self.size // parts)
        needed = needed - self._turns(needed[:, 0] - np.minimum(own, self.size))[:, None]
        used = -(-len(self._reach) // count)  # later devices hold only padding
        needed[used:] = 0
        tight, relative = int(np.diff(needed).max()), (needed - own[:, None])[:used]
        if (aligned := int(np.ptp(relative))) <= min(_ALIGNED_GROWTH * tight, self.size - 1):
            return Windows(own + relative.min(), aligned, needed)
        return Windows(needed[:, 0], tight, needed)

    def _turns(self, distances: np.ndarray) -> np.ndarray:
        """The nearest multiples of the table's size."""
        return (distances + self.size // 2) // self.size * self.size
