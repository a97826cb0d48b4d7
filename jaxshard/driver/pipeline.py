"""The compiler from end to end: simplify, search, schedule. `trace` comes before it and `emit` after."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from jaxshard.ir.layout import Layout
from jaxshard.ir.program import Program
from jaxshard.rewrites import ALTERNATIVES, IMPROVEMENTS, REWRITES
from jaxshard.rules.catalog import Catalog
from jaxshard.schedule import improve
from jaxshard.schedule.build import build
from jaxshard.schedule.donation import written_in_place
from jaxshard.schedule.memory import Usage, usage
from jaxshard.schedule.overlap import NoExchange
from jaxshard.schedule.steps import Schedule
from jaxshard.search import search
from jaxshard.search.problem import Decisions, Problem

_WORTHWHILE = 0.98  # an alternative must take at most this share of the time


@dataclass(eq=False)
class Compilation:
    program: Program
    rewrites: tuple[str, ...]  # the named rewrites that `program` has been through
    problem: Problem
    decisions: Decisions
    schedule: Schedule
    gap: float | None = None
    refusal: NoExchange | None = None  # why the schedule lacks the exchange groups that were asked for

    @functools.cached_property
    def usage(self) -> Usage:
        return usage(self.schedule, written_in_place(self.schedule, self.problem.boundary))

    @functools.cached_property
    def excess(self) -> float:
        """Bytes over the memory limit."""
        return 0 if self.problem.memory_limit is None else max(self.usage.peak - self.problem.memory_limit, 0)

    def beats(self, other: Compilation) -> bool:
        ours = bool(self.refusal), self.excess, self.schedule.seconds
        return ours < (bool(other.refusal), other.excess, _WORTHWHILE * other.schedule.seconds)


def compile_program(program: Program, problem: Problem, report: Callable[[str], None]) -> Compilation:
    """The best plan for a simplified program; the smallest, if none fits."""
    best = _best_alternative(program, problem, report)
    if best.refusal:
        best = _best_alternative(program, _with_stacks_split(program, problem), report)
    if best.refusal:
        raise best.refusal
    return best


def _with_stacks_split(program: Program, problem: Problem) -> Problem:
    """Where experts are cheap to replicate, a plan exchanges tokens only if the experts are held split."""
    grid, boundary = problem.machine.grid, problem.boundary
    by_rows = {
        i: Layout.whole(v.ndim).with_dim(0, grid.names) for i, v in enumerate(program.inputs) if v.ndim > 2
    }
    split = {i: layout for i, layout in by_rows.items() if layout.divides(program.inputs[i].shape, grid)}
    return replace(problem, boundary=replace(boundary, inputs={**split, **boundary.inputs}))


def _best_alternative(program: Program, problem: Problem, report: Callable[[str], None]) -> Compilation:
    catalog = Catalog(problem.machine)
    report("searching")
    taken: tuple[str, ...] = ()
    for name, improvement in IMPROVEMENTS.items():
        if (changed := improvement(program)) is not program:
            program, taken = changed, (*taken, name)
    best = _searched(program, taken, problem, catalog)
    for name, alternative in ALTERNATIVES.items():
        if problem.machine.grid.names and (changed := alternative(best.program)) is not best.program:
            report(f"trying {name}")
            candidate = _searched(changed, (*best.rewrites, name), problem, catalog)
            best = candidate if candidate.beats(best) else best
    return best


def with_rewrites(program: Program, names: Sequence[str]) -> Program:
    return functools.reduce(lambda so_far, name: REWRITES[name](so_far), names, program)


def scheduled(
    program: Program,
    rewrites: tuple[str, ...],
    problem: Problem,
    decisions: Decisions,
    catalog: Catalog,
    gap: float | None = None,
) -> Compilation:
    schedule = improve(build(program, decisions, catalog), problem.machine, problem.exchange_groups)
    return Compilation(program, rewrites, problem, decisions, schedule, gap)


def _searched(program: Program, rewrites: tuple[str, ...], problem: Problem, catalog: Catalog) -> Compilation:
    @functools.lru_cache(maxsize=2)
    def finish(decisions: Decisions) -> Compilation:
        try:
            return scheduled(program, rewrites, problem, decisions, catalog)
        except NoExchange as refusal:
            plain = scheduled(program, rewrites, replace(problem, exchange_groups=1), decisions, catalog)
            return replace(plain, refusal=refusal)

    decisions, gap = search(program, problem, catalog, lambda found: finish(found).usage.peak)
    compilation = finish(decisions)
    compilation.gap = gap
    return compilation
