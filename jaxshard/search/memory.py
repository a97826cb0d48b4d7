"""Finds the fastest labels that fit in memory, by putting a price on each byte held."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxshard.search.solver import Solver

_RAISES = 7  # eightfold each
_BISECTIONS = 2


class Outcome(NamedTuple):
    labels: np.ndarray
    is_frugal: bool
    peak: float
    seconds: float  # by the search's own prices
    bound: float  # no labels that hold as little take less


def fit(solver: Solver, limit: float | None, peak_of: Callable[[np.ndarray, bool], float]) -> Outcome:
    """Gives the smallest outcome if none fits. `peak_of(labels, is_frugal)` walks the real schedule."""
    fastest = solver.solve(0.0)
    peak = peak_of(fastest.labels, False) if limit is not None else 0.0
    over = smallest = Outcome(fastest.labels, False, peak, fastest.energy, fastest.bound)
    if limit is None or peak <= limit:
        return over

    def judged(labels: np.ndarray, price: float, bound: float) -> Outcome:
        seconds, energy = (sum(part.sum() for part in solver.costs(labels, p)) for p in (0.0, price))
        return Outcome(
            labels, True, peak_of(labels, True), seconds, max(bound - energy + seconds, fastest.bound)
        )

    def at(price: float) -> Outcome:
        solution = solver.solve(price)
        return judged(solution.labels, price, solution.bound)

    high = max(fastest.energy, 1e-12) / peak / 64
    for _ in range(_RAISES):
        high *= 8
        if (found := at(high)).peak <= limit:
            break
        over, smallest = found, min(smallest, found, key=lambda outcome: outcome.peak)
    else:
        return smallest
    low = high / 8
    for _ in range(_BISECTIONS):
        price = math.sqrt(low * high)
        if (middle := at(price)).peak <= limit:
            found, high = min(found, middle, key=lambda outcome: outcome.seconds), price
        else:
            over, low = middle, price
    # Folding gave all layers one label. Some of them can usually afford the faster one.
    mixtures = _Mixtures(solver, found.labels, over.labels)
    count = bisect.bisect(range(len(mixtures)), False, key=lambda i: peak_of(mixtures(i), True) > limit)
    mixed = judged(mixtures(count - 1), 0.0, 0.0) if count else found
    return mixed if mixed.peak <= limit and mixed.seconds < found.seconds else found


class _Mixtures:
    """Labels that adopt more and more connected pieces of `faster`, the most time for a byte first."""

    def __init__(self, solver: Solver, fitting: np.ndarray, faster: np.ndarray) -> None:
        self.fitting, self.faster = fitting, faster
        differs, (sources, targets, _) = fitting != faster, solver.edges.T
        joined = differs[sources] & differs[targets]
        ends = sources[joined], targets[joined]
        adjacency = sparse.coo_array((np.ones(joined.sum()), ends), shape=(len(fitting),) * 2)
        count, self.pieces = sparse.csgraph.connected_components(adjacency, directed=False)
        edge_pieces = self.pieces[np.where(differs[sources], sources, targets)]

        def growth(price: float) -> np.ndarray:
            (nodes, edges), (old_nodes, old_edges) = solver.costs(faster, price), solver.costs(fitting, price)
            return np.bincount(self.pieces, nodes - old_nodes, count) + np.bincount(
                edge_pieces, edges - old_edges, count
            )

        seconds = growth(0.0)
        useful = np.flatnonzero(seconds < 0)
        self.order = useful[np.argsort((growth(1.0) - seconds)[useful] / -seconds[useful], kind="stable")]

    def __len__(self) -> int:
        return len(self.order)

    def __call__(self, last: int) -> np.ndarray:
        return np.where(np.isin(self.pieces, self.order[: last + 1]), self.faster, self.fitting)
