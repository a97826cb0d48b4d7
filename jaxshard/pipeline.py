"""The compiler from end to end: simplify, search, schedule. `trace` comes before it and `emit` after."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from jaxshard.problem import Decisions, Problem
from jaxshard.program import Program
from jaxshard.rules.catalog import Catalog
from jaxshard.schedule import improve
from jaxshard.schedule.build import build
from jaxshard.schedule.donation import written_in_place
from jaxshard.schedule.memory import Usage, usage
from jaxshard.schedule.steps import Schedule
from jaxshard.search import search
from jaxshard.simplify import ALTERNATIVES

_WORTHWHILE = 0.98  # an alternative must take at most this share of the time


@dataclass(eq=False)
class Compilation:
    program: Program
    alternatives: tuple[str, ...]  # the optional rewrites that `program` has been through
    problem: Problem
    decisions: Decisions
    schedule: Schedule
    gap: float | None = None

    @functools.cached_property
    def usage(self) -> Usage:
        return usage(self.schedule, written_in_place(self.schedule, self.problem.boundary))

    @functools.cached_property
    def excess(self) -> float:
        """Bytes over the memory limit."""
        return 0 if self.problem.memory_limit is None else max(self.usage.peak - self.problem.memory_limit, 0)

    @property
    def ideal_seconds(self) -> float:
        """The time if all work were split evenly and nothing were sent, or at least that of a few launches."""
        machine = self.problem.machine
        shared = sum(
            step.seconds
            * trips
            * machine.grid.count({a for layout in step.site.layouts for a in layout.split_axes})
            for step, trips in self.schedule.walk()
            if step.site and not step.transfers
        )
        return max(shared / machine.grid.count(machine.grid.names), 2 * max(machine.latencies, default=0))

    def beats(self, other: Compilation) -> bool:
        return (self.excess, self.schedule.seconds) < (other.excess, _WORTHWHILE * other.schedule.seconds)


@contextlib.contextmanager
def _without_cycle_collection() -> Iterator[None]:
    """Planning makes millions of objects that form no cycles, and scanning them took a third of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_cycle_collection()
def compile_program(program: Program, problem: Problem, report: Callable[[str], None]) -> Compilation:
    """The best plan for a simplified program; the smallest, if none fits."""
    catalog = Catalog(problem.machine)
    report("searching")
    best = _searched(program, (), problem, catalog)
    for name, alternative in ALTERNATIVES.items():
        if problem.machine.grid.names and (changed := alternative(best.program)) is not best.program:
            report(f"trying {name}")
            candidate = _searched(changed, (*best.alternatives, name), problem, catalog)
            best = candidate if candidate.beats(best) else best
    return best


def with_alternatives(program: Program, names: Sequence[str]) -> Program:
    return functools.reduce(lambda so_far, name: ALTERNATIVES[name](so_far), names, program)


def scheduled(
    program: Program,
    alternatives: tuple[str, ...],
    problem: Problem,
    decisions: Decisions,
    catalog: Catalog,
    gap: float | None = None,
) -> Compilation:
    schedule = improve(build(program, decisions, catalog), problem.machine, problem.exchange_groups)
    return Compilation(program, alternatives, problem, decisions, schedule, gap)


def _searched(
    program: Program, alternatives: tuple[str, ...], problem: Problem, catalog: Catalog
) -> Compilation:
    finish = functools.lru_cache(maxsize=2)(
        lambda found: scheduled(program, alternatives, problem, found, catalog)
    )
    decisions, gap = search(program, problem, catalog, lambda found: finish(found).usage.peak)
    compilation = finish(decisions)
    compilation.gap = gap
    return compilation
