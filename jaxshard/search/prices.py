"""The price of resharding, for all pairs of layouts at once.

This is a closed form of what `collectives.routes` finds for one pair: slice, scatter the pending sums,
take the other sums, exchange, and gather last.
"""

import numpy as np

from jaxshard.collectives.routes import COPIES, LOCAL_SHARE
from jaxshard.cost.hardware import Machine
from jaxshard.cost.traffic import RECEIVED
from jaxshard.ir.layout import PENDING, WHOLE


class Prices:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._known: dict[tuple[bytes, bytes], tuple[np.ndarray, ...]] = {}

    def resharding(
        self, sources: np.ndarray, targets: np.ndarray, nbytes: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The seconds, and the bytes of the new copy, by [source, target], for a value of `nbytes` in all."""
        key = sources.tobytes(), targets.tobytes()
        if key not in self._known:
            self._known[key] = self._rates(sources[:, None, :], targets[None, :, :])
        latency, per_byte, copied = self._known[key]
        return latency + per_byte * nbytes, copied * nbytes

    def _rates(self, source: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, ...]:
        machine, sizes = self.machine, np.array(self.machine.grid.sizes, float)
        source, target = np.broadcast_arrays(source, target)
        count = lambda axes: np.where(axes, sizes, 1).prod(-1)
        slowest = lambda axes, figures: np.where(axes, figures, 0).max(-1, initial=0)
        latency, per_byte = np.zeros((2, *source.shape[:2]))

        def charge(kind: str, axes: np.ndarray, share: np.ndarray) -> None:
            latency[:] += slowest(axes, machine.latencies)
            per_byte[:] += (
                share * RECEIVED[kind](count(axes)) * slowest(axes, 1 / np.array(machine.bandwidths))
            )

        was_split, is_split = source >= 0, target >= 0
        scattered = (source == PENDING) & is_split
        share = 1 / count(was_split | (source == WHOLE) & is_split)
        charge("psum_scatter", scattered, share)
        share = share / count(scattered)
        charge("psum", (source == PENDING) & (target == WHOLE), share)
        moved = was_split & is_split & (source != target)
        for axis in range(len(sizes)):
            charge("all_to_all", moved & (np.arange(len(sizes)) == axis), share)
        # An axis that leaves or joins a dimension ahead of one that stays there reorders the shards.
        same = lambda states: states[..., :, None] == states[..., None, :]
        ahead = np.triu(np.ones((len(sizes),) * 2, bool), 1)
        stays, changes = was_split & (source == target), source != target
        reorders = (ahead & changes[..., :, None] & stays[..., None, :] & (same(source) | same(target))).any(
            -1
        )
        charge("ppermute", reorders, share)
        charge("all_gather", was_split & ~is_split, share)
        is_local = changes & (source == WHOLE) | (target == PENDING) & changes
        copies = COPIES["all_to_all"] * moved.sum(-1) * share + LOCAL_SHARE * is_local.any(-1) / count(
            is_split
        )
        copies += COPIES.get("all_gather", 0) * (was_split & ~is_split).any(-1) / count(is_split)
        return latency, per_byte + copies / machine.memory_bandwidth, changes.any(-1) / count(is_split)
