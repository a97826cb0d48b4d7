"""The price of one hop of a reshard. The search and the schedule both pay it.

It is plain arithmetic, so it takes numbers or NumPy arrays of them: the search prices all pairs of layouts at
once.
"""

from typing import Any, NamedTuple

from jaxshard.cost.traffic import RECEIVED

HOST_BANDWIDTH = 2.5e10  # bytes/s between a device and its host: an estimate, of PCIe 4 with 16 lanes
LOCAL_SHARE = 0.25  # of a copy's time, for a local step that XLA fuses into its neighbours
# Copies of the result: an exchange cuts its blocks out and joins them, and a gather writes all of them.
COPIES = {"all_to_all": 2, "ppermute": 2, "all_gather": 0.5, "slice": LOCAL_SHARE, "disperse": LOCAL_SHARE}


class Ring(NamedTuple):
    """The devices that take part in a collective, and their slowest link."""

    size: Any = 1
    latency: Any = 0.0
    bandwidth: Any = float("inf")


def hop_price(kind: str, ring: Ring, before: Any, after: Any, memory_bandwidth: float) -> tuple[Any, Any]:
    """The seconds of one launch, and of moving the bytes, where a shard of `before` bytes becomes `after`."""
    copying = COPIES.get(kind, 0) * after / memory_bandwidth
    if kind not in RECEIVED:
        return 0.0, copying
    received = after if kind == "ppermute" else before * RECEIVED[kind](ring.size)
    return ring.latency, received / ring.bandwidth + copying


def host_round_trip(nbytes: Any) -> Any:
    """A shard in the host's memory is resharded on its device, and then sent back."""
    return 2 * nbytes / HOST_BANDWIDTH
