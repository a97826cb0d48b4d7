"""Finds the fastest labels that fit in memory, by putting a price on each byte held."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy  # its submodules load on first use

from jaxshard.search.solver import Solver

_RAISES = 7  # eightfold each
_BISECTIONS = 2
_MIXTURES = 3
# If the fastest plan uses over 75% of the limit, a smaller one is taken when it is at most 2% slower: above
# that share of a chip's memory, XLA's GPU compiler starts to compute values twice.
_CROWDED, _ROOM_IS_WORTH = 0.75, 0.02
_HOPELESS = 0.25  # labels that shed less than this share of the excess, by the search's count, are not walked


class Outcome(NamedTuple):
    labels: np.ndarray
    regathers: bool
    peak: float  # by a walk of the schedule
    seconds: float  # by the search's own prices
    held: float  # likewise


def fit(
    solver: Solver, limit: float | None, peak_of: Callable[[np.ndarray, bool], float]
) -> tuple[Outcome, float]:
    """The outcome (the smallest, if none fits), and a bound on the seconds of any that holds as little."""
    fastest = solver.solve(0.0)
    peak = 0.0 if limit is None else peak_of(fastest.labels, False)
    if limit is not None and _CROWDED * limit < peak <= limit:
        labels = solver.solve(_ROOM_IS_WORTH * fastest.energy / peak).labels
        if (labels != fastest.labels).any() and (less := peak_of(labels, False)) < peak:
            return Outcome(labels, False, less, *solver.totals(labels)), fastest.bound
    if limit is None or peak <= limit:
        return Outcome(fastest.labels, False, peak, fastest.energy, 0.0), fastest.bound
    bounds = {0.0: fastest.bound}
    over = Outcome(fastest.labels, True, peak_of(fastest.labels, True), *solver.totals(fastest.labels))
    if over.peak <= limit:
        return over, fastest.bound
    tried = [over._replace(regathers=False, peak=peak), over]

    def judged(labels: np.ndarray, may_skip: bool = True) -> Outcome:
        seconds, held = solver.totals(labels)
        if may_skip and over.held - held < _HOPELESS * (over.peak - limit):
            return Outcome(labels, True, over.peak - over.held + held, seconds, held)
        tried.append(Outcome(labels, True, peak_of(labels, True), seconds, held))
        return tried[-1]

    def at(price: float, may_skip: bool = True) -> Outcome:
        labels, _, bounds[price] = solver.solve(price)
        return judged(labels, may_skip)

    high = max(fastest.energy, 1e-12) / peak / 64
    for raises in range(1, _RAISES + 1):
        high *= 8
        if (fitting := at(high, may_skip=raises < _RAISES)).peak <= limit:
            break
        over = fitting
    else:
        return min(tried, key=lambda outcome: outcome.peak), fastest.bound
    low = high / 8
    for _ in range(_BISECTIONS):
        price = math.sqrt(low * high)
        if (middle := at(price)).peak <= limit:
            fitting, high = middle, price
        else:
            over, low = middle, price
    # A price moves all layers at once, though some of them can usually afford the faster labels.
    mixture, share = (
        _mixer(solver, fitting.labels, over.labels),
        (limit - fitting.peak) / (over.peak - fitting.peak),
    )
    for _ in range(_MIXTURES):
        labels = mixture(share)
        if (labels == fitting.labels).all() or (mixed := judged(labels, may_skip=False)).peak <= limit:
            break
        share *= 0.9 * (limit - fitting.peak) / (mixed.peak - fitting.peak)
    best = min((outcome for outcome in tried if outcome.peak <= limit), key=lambda outcome: outcome.seconds)
    return best, max(bound - price * best.held for price, bound in bounds.items())


def _mixer(solver: Solver, fitting: np.ndarray, faster: np.ndarray) -> Callable[[float], np.ndarray]:
    """Adopts connected pieces of `faster`, the most time for a byte first, up to a share of all its bytes."""
    differs, (sources, targets, _) = fitting != faster, solver.edges.T
    joined = differs[sources] & differs[targets]
    ends = sources[joined], targets[joined]
    adjacency = scipy.sparse.coo_array((np.ones(joined.sum()), ends), shape=(len(fitting),) * 2)
    count, pieces = scipy.sparse.csgraph.connected_components(adjacency, directed=False)
    owners = np.concatenate([pieces, pieces[np.where(differs[sources], sources, targets)]])
    seconds, held = (np.bincount(owners, row, count) for row in solver.costs(faster) - solver.costs(fitting))
    useful = np.flatnonzero(seconds < 0)
    order = useful[np.argsort(held[useful] / -seconds[useful], kind="stable")]
    growth = np.maximum(held[order], 0).cumsum()
    return lambda share: np.where(np.isin(pieces, order[growth <= share * held.sum()]), faster, fitting)
