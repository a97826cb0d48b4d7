"""Minimizes E(x) = Σ_i unary[i][x_i] + Σ_ij tables[i][j][x_i, x_j] over one label x_i for each node.

`_eliminate` removes nodes with at most two neighbours, exactly, by min-plus products. `_Messages`
solves the rest by sequential tree-reweighted message passing (Kolmogorov, 2006), whose backward pass
gives a lower bound on E. `_improve` then makes single-node moves, and `_improve_in_blocks` frees
a whole forest of nodes at a time.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

Tables = dict[int, dict[int, np.ndarray]]  # both directions of each edge; rows are the first node's labels

_GAP = 1e-3
_RISE_A_NODE = 1e-6  # passes cost more on a larger graph, and must raise the bound by more to go on
_MOST_PASSES = 60
_PASSES_A_DECODING = 3
_BLOCK_FAILURES = 4


def minimize(
    unary: Sequence[np.ndarray], pairs: Iterable[tuple[int, int, np.ndarray]]
) -> tuple[list[int], float, float]:
    """The labels, their energy, and a lower bound on any labels' energy."""
    costs = [cost.copy() for cost in unary]
    tables: Tables = {node: {} for node in range(len(costs))}
    for a, b, table in pairs:
        _connect(costs, tables, a, b, table)
    removed, constant = _eliminate(costs, tables)
    labels, energy, bound = _solve_core(costs, tables)
    for node, neighbours in reversed(removed):
        labels[node] = int(_given(costs[node], neighbours, labels).argmin())
    return [labels[node] for node in range(len(costs))], energy + constant, bound + constant


def _connect(costs: list[np.ndarray], tables: Tables, a: int, b: int, table: np.ndarray) -> None:
    if a == b:
        costs[a] += table.diagonal()
    elif table.shape[0] == 1:
        costs[b] += table[0]
    elif table.shape[1] == 1:
        costs[a] += table[:, 0]
    else:
        tables[a][b] = table + tables[a][b] if b in tables[a] else table
        tables[b][a] = tables[a][b].T


def _given(cost: np.ndarray, neighbours: dict[int, np.ndarray], labels: dict[int, int]) -> np.ndarray:
    for other, table in neighbours.items():
        cost = cost + table[:, labels[other]]
    return cost


def _eliminate(
    costs: list[np.ndarray], tables: Tables
) -> tuple[list[tuple[int, dict[int, np.ndarray]]], float]:
    removed, constant, waiting = [], 0.0, list(reversed(tables))
    while waiting:
        node = waiting.pop()
        if node not in tables or len(tables[node]) > 2:
            continue
        neighbours = tables.pop(node)
        removed.append((node, neighbours))
        for other in neighbours:
            del tables[other][node]
        match list(neighbours.items()):
            case []:
                constant += costs[node].min()
            case [(a, table)]:
                costs[a] += (table + costs[node][:, None]).min(0)
            case [(a, first), (b, second)]:
                _connect(costs, tables, a, b, _min_plus(first + costs[node][:, None], second))
        waiting += neighbours
    return removed, constant


def _min_plus(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """result[a, b] = min over n of first[n, a] + second[n, b]."""
    if first.size * second.shape[1] < 1 << 15:
        return (first[:, :, None] + second[:, None, :]).min(0)
    second = np.ascontiguousarray(second)
    best = first[0, :, None] + second[0]
    for left, right in zip(first[1:], second[1:]):  # row by row, the sums stay in the cache
        np.minimum(best, left[:, None] + right, out=best)
    return best


def _solve_core(costs: list[np.ndarray], tables: Tables) -> tuple[dict[int, int], float, float]:
    messages = _Messages(costs, tables)
    best: dict[int, int] = {}
    least, bound, worthwhile = math.inf, -math.inf, max(0.1 * _GAP, _RISE_A_NODE * len(tables))
    for _ in range(_MOST_PASSES // _PASSES_A_DECODING):
        previous = bound
        for _ in range(_PASSES_A_DECODING):
            messages.sweep(forward=True)
            bound = messages.sweep(forward=False)
        labels = _improve(costs, tables, messages.decode())
        energy = sum(
            costs[a][x] + sum(table[x, labels[b]] for b, table in tables[a].items() if b < a)
            for a, x in labels.items()
        )
        has_stalled = energy >= least and bound - previous <= worthwhile * least
        if energy < least:
            best, least = labels, float(energy)
        if least - bound <= _GAP * least or has_stalled:
            break
    random = np.random.default_rng(0)
    failures = 0
    while failures < _BLOCK_FAILURES and least - bound > _GAP * least:
        best, energy = _improve_in_blocks(costs, tables, best, random.permutation(list(tables)).tolist())
        failures, least = 0 if energy < least * (1 - 0.1 * _GAP) else failures + 1, energy
    return best, least, min(bound, least)


def _improve_in_blocks(
    costs: list[np.ndarray], tables: Tables, labels: dict[int, int], order: list[int]
) -> tuple[dict[int, int], float]:
    """Frees each node, in `order`, that closes no cycle of free nodes, and gives those their best labels."""
    trees: dict[int, int] = {}

    def root(node: int) -> int:
        while trees[node] != node:
            trees[node] = node = trees[trees[node]]
        return node

    for node in order:
        roots = [root(other) for other in tables[node] if other in trees]
        if len(set(roots)) == len(roots):
            trees.update(dict.fromkeys([node, *roots], node))
    allowed = {a: slice(None) if a in trees else slice(x, x + 1) for a, x in labels.items()}
    number = {a: i for i, a in enumerate(tables)}
    pairs = [
        (number[a], number[b], t[allowed[a], allowed[b]])
        for a in tables
        for b, t in tables[a].items()
        if a < b
    ]
    picks, energy, _ = minimize([costs[a][allowed[a]] for a in tables], pairs)
    return {a: pick if a in trees else labels[a] for a, pick in zip(tables, picks)}, energy


class _Messages:
    def __init__(self, costs: list[np.ndarray], tables: Tables) -> None:
        self.costs, self.tables = costs, tables
        self.incoming = {a: {b: np.zeros(len(costs[a])) for b in tables[a]} for a in tables}
        self.beliefs = {a: costs[a].copy() for a in tables}
        self.earlier = {a: [b for b in tables[a] if b < a] for a in tables}
        self.later = {a: [b for b in tables[a] if b > a] for a in tables}

    def sweep(self, forward: bool) -> float:
        bound, beliefs, incoming = 0.0, self.beliefs, self.incoming
        for a in self.tables if forward else reversed(self.tables):
            lowest = beliefs[a][beliefs[a].argmin()]  # on short arrays, several times faster than `min`
            bound += lowest
            share = (beliefs[a] - lowest) / max(len(self.earlier[a]), len(self.later[a]))
            for b in (self.later if forward else self.earlier)[a]:
                message = np.minimum.reduce(self.tables[a][b] + (share - incoming[a][b])[:, None])
                beliefs[b] += message - incoming[b][a]
                incoming[b][a] = message
        return float(bound)

    def decode(self) -> dict[int, int]:
        labels: dict[int, int] = {}
        for a, neighbours in self.tables.items():
            cost = self.costs[a]
            for b, table in neighbours.items():
                cost = cost + (table[:, labels[b]] if b < a else self.incoming[a][b])
            labels[a] = int(cost.argmin())
        return labels


def _improve(costs: list[np.ndarray], tables: Tables, labels: dict[int, int]) -> dict[int, int]:
    waiting = dict.fromkeys(tables)
    while waiting:
        node, _ = waiting.popitem()
        cost = _given(costs[node], tables[node], labels)
        if cost.min() < cost[labels[node]] * (1 - 1e-9):
            labels[node] = int(cost.argmin())
            waiting.update(dict.fromkeys(tables[node]))
    return labels
