"""The price of resharding, for all pairs of layouts at once.

`collectives.routes` searches the cheapest route for one pair. Here every pair takes the route that is nearly
always the cheapest: slice, scatter the pending sums, take the other sums, exchange, reorder, and gather last.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxshard.cost.hardware import Machine
from jaxshard.cost.prices import Ring, hop_price
from jaxshard.ir.layout import PENDING, WHOLE


class Prices:
    def __init__(self, machine: Machine) -> None:
        self.machine, self._sizes = machine, np.array(machine.grid.sizes, float)
        self._known: dict[tuple[bytes, bytes], tuple[np.ndarray, ...]] = {}

    def resharding(
        self, sources: np.ndarray, targets: np.ndarray, nbytes: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The seconds, and the bytes of the new copy, by [source, target], for a value of `nbytes` in all."""
        key = sources.tobytes(), targets.tobytes()
        if key not in self._known:
            self._known[key] = self._rates(*np.broadcast_arrays(sources[:, None, :], targets[None, :, :]))
        latency, per_byte, copied = self._known[key]
        return latency + per_byte * nbytes, copied * nbytes

    def _rates(self, source: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, ...]:
        latency, per_byte = np.zeros((2, *source.shape[:2]))
        for kind, axes, before, after in self._hops(source, target):
            launch, moving = hop_price(kind, self._ring(axes), before, after, self.machine.memory_bandwidth)
            latency += launch
            per_byte += moving * axes.any(-1)
        return latency, per_byte, (source != target).any(-1) / self._count(target >= 0)

    def _hops(self, source: np.ndarray, target: np.ndarray) -> Iterator[tuple[Any, ...]]:
        """Each hop's kind, its axes as a mask, and the share of the array on a device before and after."""
        was_split, is_split, changes = source >= 0, target >= 0, source != target
        scattered = (source == PENDING) & is_split
        sliced = 1 / self._count(was_split | (source == WHOLE) & is_split)
        share, last = sliced / self._count(scattered), 1 / self._count(is_split)
        yield "slice", changes & ((source == WHOLE) | (target == PENDING)), last, last
        yield "psum_scatter", scattered, sliced, share
        yield "psum", (source == PENDING) & (target == WHOLE), share, share
        for axis in np.eye(len(self._sizes), dtype=bool):
            yield "all_to_all", was_split & is_split & changes & axis, share, share
        yield "ppermute", _reordering(source, target), share, share
        yield "all_gather", was_split & ~is_split, share, last

    def _count(self, axes: np.ndarray) -> np.ndarray:
        return np.where(axes, self._sizes, 1).prod(-1)

    def _ring(self, axes: np.ndarray) -> Ring:
        latency = np.where(axes, self.machine.latencies, 0).max(-1, initial=0)
        bandwidth = np.where(axes, self.machine.bandwidths, np.inf).min(-1, initial=np.inf)
        return Ring(self._count(axes), latency, bandwidth)


def _reordering(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The axes that leave or join a dimension ahead of one that stays there, which reorders the shards."""
    is_ahead = np.triu(np.ones((source.shape[-1],) * 2, bool), 1)  # [axis, other axis]
    changes, other_stays = (
        (source != target)[..., :, None],
        ((source >= 0) & (source == target))[..., None, :],
    )
    meets = _share_a_dimension(source) | _share_a_dimension(target)
    return (is_ahead & changes & other_stays & meets).any(-1)


def _share_a_dimension(states: np.ndarray) -> np.ndarray:
    return states[..., :, None] == states[..., None, :]
