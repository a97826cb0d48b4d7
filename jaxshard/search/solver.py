"""Labels the graph at least time plus a price on memory.

A node has about rank ** axes labels, and the work to choose among them grows with the cube of that. So all
mesh axes are searched at once only within a budget, which grows with the graph. Past it, they are searched
one at a time. The budget counts arithmetic and not seconds, so every process finds the same plan.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxshard.cost.prices import host_round_trip
from jaxshard.ir.layout import PENDING
from jaxshard.search.fold import repeated_classes
from jaxshard.search.graph import Graph
from jaxshard.search.labels import Link
from jaxshard.search.minimize import minimize
from jaxshard.search.prices import Prices

_MOST_AXES_AT_ONCE = 3  # tables grow about 22 times with each axis
_FOLD_ABOVE = (5000, 5000, 2500, 600)  # nodes, by number of axes
_POLISH_ABOVE = 0.005  # distance from the bound
_MOST_ROUNDS = 8  # in each, every axis is searched once
# Work is counted in the terms of min-plus products. Pricing a pair of layouts takes as long as many of those.
_BUDGET, _BUDGET_A_NODE, _WORK_A_PRICE = 4e9, 4e6, 1000


class Solution(NamedTuple):
    labels: np.ndarray
    energy: float
    bound: float


class Solver:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.sizes = graph, np.array(graph.grid.sizes, float)
        self.prices, self.links = Prices(graph.catalog.machine), graph.links
        self.edges = np.array(graph.edges, np.int64).reshape(-1, 3)
        self.classes = np.arange(len(graph.nodes))
        if len(graph.nodes) > _FOLD_ABOVE[min(len(self.sizes), _MOST_AXES_AT_ONCE)]:
            numbers = {kind: i for i, kind in enumerate(dict.fromkeys(graph.nodes))}
            self.classes = repeated_classes(np.array([numbers[kind] for kind in graph.nodes]), self.edges)
        _, first, self.members = np.unique(self.classes, return_index=True, return_counts=True)
        self.kinds = [graph.nodes[node] for node in first]
        shape = (max(len(first), 1),) * 2 + (max(len(self.links), 1),)  # as single numbers, edges sort faster
        folded = np.ravel_multi_index((*self.classes[self.edges[:, :2]].T, self.edges[:, 2]), shape)
        numbered, counts = np.unique(folded, return_counts=True)
        self.folded_edges = np.column_stack(np.unravel_index(numbered, shape)).tolist(), counts.tolist()
        budget = _BUDGET + _BUDGET_A_NODE * len(graph.nodes)
        self.is_joint = len(self.sizes) <= 1 or (
            len(self.sizes) <= _MOST_AXES_AT_ONCE
            and all(kind.is_complete for kind in self.kinds)
            and self._joint_work() <= budget
        )

    def solve(self, price: float) -> Solution:
        """`price` is in seconds for each byte held."""
        if self.is_joint:
            best = self._among([np.arange(len(kind.seconds)) for kind in self.kinds], price)
        else:
            best = Solution(np.zeros(len(self.kinds), int), np.inf, self._without_reshards(price))
        for _ in range(_MOST_ROUNDS if len(self.sizes) > 1 else 0):
            if best.energy <= best.bound * (1 + _POLISH_ABOVE):
                break
            before = best.energy
            for axis in np.argsort(-self.sizes, kind="stable").tolist():
                near = [kind.along(axis, label) for kind, label in zip(self.kinds, best.labels.tolist())]
                found = self._among(near, price)
                if found.energy < best.energy:
                    best = found._replace(bound=best.bound)
            if best.energy >= before * (1 - _POLISH_ABOVE):
                break
        return best._replace(labels=best.labels[self.classes])

    def costs(self, labels: np.ndarray) -> np.ndarray:
        """The seconds and the held bytes of each node, and then of each edge, of the unfolded graph."""
        width, (sources, targets, links) = int(labels.max(initial=0)) + 1, self.edges.T
        cases, of_node = np.unique(self.classes * width + labels, return_inverse=True)
        kinds = [(self.kinds[number], label) for number, label in zip(*np.divmod(cases, width))]
        nodes = np.array([(kind.seconds[label], kind.held[label]) for kind, label in kinds])
        cases, of_edge = np.unique(
            (links * width + labels[sources]) * width + labels[targets], return_inverse=True
        )
        edges = [self._tables(self.links[c // width**2], [c // width % width], [c % width]) for c in cases]
        return np.concatenate([nodes[of_node], np.reshape(edges, (-1, 2))[of_edge]]).T

    def totals(self, labels: np.ndarray) -> list[float]:
        return self.costs(labels).sum(1).tolist()

    def _joint_work(self) -> float:
        """For all labels at once: about one product for each edge, and the prices of distinct tables."""
        ends = [(len(self.kinds[a].seconds), len(self.kinds[b].seconds)) for a, b, _ in self.folded_edges[0]]
        tables = {
            (link.source.states[link.source_slot].tobytes(), link.target.states[link.target_slot].tobytes())
            for link in self.links
        }
        prices = sum(len(sources) * len(targets) for sources, targets in tables) / len(self.sizes) ** 2
        return sum(a * b * min(a, b) for a, b in ends) + _WORK_A_PRICE * prices

    def _without_reshards(self, price: float) -> float:
        """A bound that needs no search: every node has its best label, and no edge costs anything."""
        least = [
            (kind.seconds + price * kind.held).min()
            if kind.is_complete
            else kind.seconds[0] / self.sizes.prod()  # no split does better than share the work evenly
            for kind in self.kinds
        ]
        return float(self.members @ least)

    def _among(self, allowed: list[np.ndarray], price: float) -> Solution:
        unary = [
            n * (kind.seconds + price * kind.held)[some]
            for kind, n, some in zip(self.kinds, self.members, allowed)
        ]
        names, tables, pairs = [some.tobytes() for some in allowed], {}, []
        for (a, b, link), count in zip(*self.folded_edges):
            key = link, count, names[a], names[b]
            if key not in tables:
                seconds, held = self._tables(self.links[link], allowed[a], allowed[b])
                tables[key] = count * (seconds + price * held)
            pairs.append((a, b, tables[key]))
        picks, energy, bound = minimize(unary, pairs)
        return Solution(np.array([some[pick] for some, pick in zip(allowed, picks)], int), energy, bound)

    def _tables(self, link: Link, rows: Any, columns: Any) -> tuple[np.ndarray, np.ndarray]:
        """The seconds and the held bytes of a link, for these labels of its two ends."""
        sources, targets = (
            link.source.states[link.source_slot, rows],
            link.target.states[link.target_slot, columns],
        )
        seconds, copied = self.prices.resharding(sources, targets, link.nbytes)
        if link.on_host:
            seconds = seconds + host_round_trip(copied)
        held = link.weight * copied
        if link.sum_weight:
            shards = link.nbytes / np.where(targets >= 0, self.sizes, 1).prod(-1)
            held = held + link.sum_weight * np.outer((sources == PENDING).any(-1), shards)
        return link.trips * seconds, held
