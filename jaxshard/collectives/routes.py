"""Finds the cheapest sequence of collectives from one layout to another."""

import functools
import heapq
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxshard.cost.hardware import Machine
from jaxshard.cost.prices import Ring, hop_price
from jaxshard.ir.layout import Axes, Grid, Layout
from jaxshard.ir.program import Shape

_MOST_LAYOUTS = 1024  # only meshes of many axes have more; the best route found by then is taken


class Hop(NamedTuple):
    """One collective, or one of two local steps: `slice`, and `disperse`, from whole to pending."""

    kind: str
    axes: Axes
    before: Layout
    after: Layout
    is_exact: bool = False  # a sum of which one device holds each element, so that its bits can be kept

    @property
    def is_local(self) -> bool:
        return self.kind in ("slice", "disperse")

    @property
    def joined_dim(self) -> int:
        return next(d for d, (a, b) in enumerate(zip(self.before.dims, self.after.dims)) if len(a) > len(b))

    @property
    def split_dim(self) -> int:
        return next(d for d, (a, b) in enumerate(zip(self.before.dims, self.after.dims)) if len(a) < len(b))


class Route(NamedTuple):
    hops: tuple[Hop, ...]
    seconds: float


@functools.lru_cache(maxsize=1 << 14)
def route(shape: Shape, itemsize: int, source: Layout, target: Layout, machine: Machine) -> Route:
    """Dijkstra's search over layouts. Where sizes divide, no hop holds more than the larger end."""
    grid = machine.grid
    held = lambda layout: math.prod(layout.local_shape(shape, grid))
    limit, order = max(held(source), held(target)), itertools.count()
    frontier: list[tuple[int, float, int, Layout, tuple[Hop, ...]]] = [(0, 0.0, next(order), source, ())]
    reached: set[Layout] = set()
    arrivals: list[Any] = []
    while True:
        excess, seconds, _, layout, hops = heapq.heappop(frontier)
        if len(reached) > _MOST_LAYOUTS and arrivals:
            _, seconds, _, layout, hops = min(arrivals)
        if layout == target:
            return Route(hops, seconds)
        if layout in reached:
            continue
        reached.add(layout)
        for hop in _hops(layout, target, grid):
            if hop.after not in reached and _is_aligned(hop, shape, grid):
                over = max(excess, held(hop.after) - limit)
                cost = seconds + hop_seconds(hop, shape, itemsize, machine)
                heapq.heappush(frontier, entry := (over, cost, next(order), hop.after, (*hops, hop)))
                if hop.after == target:
                    arrivals.append(entry)


def hop_seconds(hop: Hop, shape: Shape, itemsize: int, machine: Machine) -> float:
    before, after = (layout.local_shape(shape, machine.grid) for layout in (hop.before, hop.after))
    ring = Ring(machine.grid.count(hop.axes), machine.latency(hop.axes), machine.bandwidth(hop.axes))
    sizes = math.prod(before) * itemsize, math.prod(after) * itemsize
    launch, moving = hop_price(hop.kind, ring, *sizes, machine.memory_bandwidth)
    tiles = math.prod(b // max(math.gcd(a, b), 1) for a, b in zip(before, after))
    return launch * (tiles if hop.kind == "ppermute" else 1) + moving


def _hops(layout: Layout, target: Layout, grid: Grid) -> Iterator[Hop]:
    summed = tuple(axis for axis in layout.pending if axis not in target.pending)
    unused = tuple(axis for axis in grid.names if axis not in layout.split_axes + layout.pending)
    without = lambda axes: tuple(axis for axis in layout.pending if axis not in axes)
    for dim, wanted in enumerate(target.dims):
        for kind, offered in (("slice", unused), ("psum_scatter", summed)):
            usable = tuple(axis for axis in wanted if axis in offered)
            for axes in (usable[:count] for count in range(len(usable), 0, -1)):
                yield Hop(
                    kind,
                    axes,
                    layout,
                    Layout(layout.with_dim(dim, layout.dims[dim] + axes).dims, without(axes)),
                )
    if summed:
        yield Hop("psum", summed, layout, Layout(layout.dims, without(summed)))
    if dispersed := tuple(axis for axis in target.pending if axis in unused):
        yield Hop(
            "disperse", dispersed, layout, Layout(layout.dims, grid.in_order(layout.pending + dispersed))
        )
    for dim, present in enumerate(layout.dims):
        for kept in range(len(present)):
            axes, joined = present[kept:], layout.with_dim(dim, present[:kept])
            yield Hop("all_gather", axes, layout, joined)
            for other, wanted in enumerate(target.dims):
                if other != dim and set(axes) & set(wanted):
                    yield Hop("all_to_all", axes, layout, joined.with_dim(other, layout.dims[other] + axes))
    # Point-to-point moves: the target's axes to the front of each dimension, or straight to the target.
    rank = lambda wanted: lambda axis: wanted.index(axis) if axis in wanted else len(wanted)
    reordered = tuple(
        tuple(sorted(present, key=rank(wanted))) for present, wanted in zip(layout.dims, target.dims)
    )
    for after in (Layout(reordered, layout.pending), Layout(target.dims, layout.pending)):
        if layout.split_axes and after != layout and not set(after.split_axes) & set(layout.pending):
            yield Hop("ppermute", grid.in_order({*layout.split_axes, *after.split_axes}), layout, after)


def _is_aligned(hop: Hop, shape: Shape, grid: Grid) -> bool:
    """Whether the padded shards before and after nest, so that rows keep their global positions."""
    for size, before, after in zip(shape, hop.before.dims, hop.after.dims):
        if before != after and (hop.kind == "ppermute" or (before and after)):
            padded = [-(-size // grid.count(axes)) * grid.count(axes) for axes in (before, after)]
            if padded[0] != padded[1]:
                return False
    return True
