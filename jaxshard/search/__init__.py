"""One way to split each operation, at least cost under the memory limit."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from jaxshard.ir.program import Program
from jaxshard.rules.catalog import Catalog
from jaxshard.search.graph import Graph
from jaxshard.search.memory import fit
from jaxshard.search.problem import Decisions, Problem
from jaxshard.search.solver import Solver


class Found(NamedTuple):
    decisions: Decisions
    gap: float | None  # how far the search's own cost is above its lower bound, as a share of the bound


def search(
    program: Program, problem: Problem, catalog: Catalog, peak_of: Callable[[Decisions], float]
) -> Found:
    graph = Graph(program, problem.boundary, catalog)
    remembered = functools.lru_cache(maxsize=2)(graph.decisions)
    decide = lambda labels, regathers: remembered(tuple(labels.tolist()), regathers)
    outcome, bound = fit(Solver(graph), problem.memory_limit, lambda *case: peak_of(decide(*case)))
    gap = max(float(outcome.seconds / bound) - 1, 0.0) if bound > 0 else None
    return Found(decide(outcome.labels, outcome.regathers), gap)
