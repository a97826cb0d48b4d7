"""What the devices can do, and what work costs on them."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from jaxshard.cost import measuring
from jaxshard.errors import ShardingError
from jaxshard.ir.layout import Axes, Grid
from jaxshard.units import parse_bytes


@dataclass(frozen=True)
class Hardware:
    """One device, in FLOP/s, bytes/s, bytes/s, seconds and bytes.

    The two link figures may be dicts by mesh axis. `memory=None` sets no limit. `overlaps` says whether
    a device can compute while it sends.
    """

    flops: float
    memory_bandwidth: float
    link_bandwidth: float | Mapping[str, float]
    link_latency: float | Mapping[str, float]
    memory: int | None = None
    overlaps: bool = True

    def __post_init__(self) -> None:
        for name in ("flops", "memory_bandwidth", "link_bandwidth", "link_latency"):
            given = getattr(self, name)
            for figure in given.values() if isinstance(given, Mapping) and "link" in name else [given]:
                least = "zero or more" if name == "link_latency" else "above zero"
                is_number = isinstance(figure, Real) and math.isfinite(figure)
                if not is_number or figure < 0 or (figure == 0 and name != "link_latency"):
                    raise ShardingError(f"Hardware's {name} is {given!r}. Give a finite number, {least}.")
        if self.memory is not None:
            object.__setattr__(self, "memory", parse_bytes(self.memory, "Hardware's memory"))

    @staticmethod
    def measure(mesh: Any = None) -> Hardware:
        """Times a few seconds of work on the devices of `mesh` (default: all). All processes must call it."""
        mesh = measuring.mesh_to_measure(mesh)
        known = of_device(mesh.local_devices[0], Grid.of(mesh))
        return dataclasses.replace(known, **measuring.measure_figures(mesh, known.memory))


# Chip figures are those of "How to Scale Your Model" (jax-ml/scaling-book), for bfloat16. A TPU ring
# runs both ways round, so its bandwidth is two links'. Latencies are estimates.
PROFILES = {
    "tpu-v4": Hardware(2.75e14, 1.2e12, 9e10, 4e-6, 32 * 10**9),
    "tpu-v5e": Hardware(1.97e14, 8.1e11, 9e10, 4e-6, 16 * 10**9),
    "tpu-v5p": Hardware(4.59e14, 2.8e12, 1.8e11, 4e-6, 96 * 10**9),
    "tpu-v6e": Hardware(9.2e14, 1.6e12, 1.8e11, 4e-6, 32 * 10**9),
    "a100": Hardware(3.12e14, 2.0e12, 2.4e11, 1e-5, 80 * 10**9),
    "h100": Hardware(9.9e14, 3.35e12, 3.7e11, 1e-5, 80 * 10**9),
    "h200": Hardware(9.9e14, 4.8e12, 3.7e11, 1e-5, 141 * 10**9),
    "b200": Hardware(2.25e15, 8e12, 7.4e11, 1e-5, 192 * 10**9),
    # One of eight host devices that share two cores.
    "cpu": Hardware(1.5e10, 4e9, 1e9, 2e-4, overlaps=False),
}
_GPUS_IN_NODE = 8
_BETWEEN_NODES = {"a100": 2.5e10, "h100": 5e10, "h200": 5e10, "b200": 5e10}  # bytes/s for each GPU
_DEVICE_KINDS = {
    "v5 lite": "tpu-v5e",
    "v5e": "tpu-v5e",
    "v5": "tpu-v5p",
    "v6": "tpu-v6e",
    "v4": "tpu-v4",
    **{name: name for name in _BETWEEN_NODES},
}


def profile(name: str, grid: Grid) -> Hardware:
    """A named chip. GPU mesh axes that reach past one node, counting from the last, get the slower link."""
    if name.lower() not in PROFILES:
        raise ShardingError(
            f"hardware={name!r} is not known. Use one of {', '.join(PROFILES)}, or a Hardware."
        )
    chip, slow = PROFILES[name.lower()], _BETWEEN_NODES.get(name.lower())
    if slow is None or grid.count(grid.names) <= _GPUS_IN_NODE:
        return chip
    links: dict[str, Any] = {
        axis: chip.link_bandwidth if grid.count(grid.names[i:]) <= _GPUS_IN_NODE else slow
        for i, axis in enumerate(grid.names)
    }
    return dataclasses.replace(chip, link_bandwidth=links)


def of_device(device: Any, grid: Grid) -> Hardware:
    """The profile nearest to `device`, with the memory that it really has."""
    if device.platform == "cpu":
        return PROFILES["cpu"]
    nearest = "tpu-v5e" if device.platform == "tpu" else "a100"
    name = next((name for kind, name in _DEVICE_KINDS.items() if kind in device.device_kind.lower()), nearest)
    chip = profile(name, grid)
    try:
        return dataclasses.replace(chip, memory=device.memory_stats()["bytes_limit"])
    except RuntimeError, TypeError, KeyError:  # a compile-only device has no allocator
        return chip


@dataclass(frozen=True)
class Machine:
    """Hardware laid out on a grid: the prices that the search and the schedule share."""

    grid: Grid
    flops: float
    memory_bandwidth: float
    bandwidths: tuple[float, ...]
    latencies: tuple[float, ...]
    overlaps: bool = True

    @staticmethod
    def of(hardware: Hardware, grid: Grid) -> Machine:
        bandwidths, latencies = (
            _by_axis(hardware, n, grid.names) for n in ("link_bandwidth", "link_latency")
        )
        return Machine(
            grid, hardware.flops, hardware.memory_bandwidth, bandwidths, latencies, hardware.overlaps
        )

    def bandwidth(self, axes: Axes) -> float:
        return min(self.bandwidths[self.grid.names.index(axis)] for axis in axes)

    def latency(self, axes: Axes) -> float:
        return max(self.latencies[self.grid.names.index(axis)] for axis in axes)

    def transfer_seconds(self, axes: Axes, received: float, launches: int = 1) -> float:
        return launches * self.latency(axes) + received / self.bandwidth(axes)


def _by_axis(hardware: Hardware, name: str, axes: Sequence[str]) -> tuple[float, ...]:
    figure = getattr(hardware, name)
    if not isinstance(figure, Mapping):
        return (figure,) * len(axes)
    if missing := [axis for axis in axes if axis not in figure]:
        raise ShardingError(
            f"Hardware's {name} names the axes {list(figure)}, but the mesh also has {missing}. "
            "Give a figure for each axis of the mesh, or one number for all."
        )
    return tuple(figure[axis] for axis in axes)
