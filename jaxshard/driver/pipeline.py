"""Takes a simplified program to a schedule, on one mesh.

The search chooses a layout for every operation, and the schedule follows from those. Then each alternative
form of the program is searched too, and kept if its schedule is faster.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jax.sharding import NamedSharding

from jaxshard.backend import tuned_for_xla
from jaxshard.driver.progress import without_cycle_collection
from jaxshard.ir.layout import Layout
from jaxshard.ir.program import Program, Value
from jaxshard.rewrites import ALTERNATIVES
from jaxshard.rules.catalog import Catalog
from jaxshard.schedule import make_schedule
from jaxshard.schedule.donation import written_in_place
from jaxshard.schedule.memory import Usage, usage
from jaxshard.schedule.overlap import NoExchange
from jaxshard.schedule.steps import Buffer, Schedule
from jaxshard.search import search
from jaxshard.search.problem import Decisions, Problem

_WORTHWHILE = 0.98  # an alternative must take at most this share of the time


@dataclass(eq=False)
class Compilation:
    """A solved `Problem`."""

    program: Program
    rewrites: tuple[str, ...]  # the named rewrites that `program` has been through
    problem: Problem
    decisions: Decisions
    schedule: Schedule
    gap: float | None = None
    refusal: NoExchange | None = None  # why the schedule lacks the exchange groups that were asked for
    mesh: Any = None  # the stages see only its grid, so the loop around them fills this in

    @functools.cached_property
    def in_shardings(self) -> list[NamedSharding]:
        return self._shardings(self.schedule.inputs)

    @functools.cached_property
    def out_shardings(self) -> list[NamedSharding]:
        return self._shardings(self.schedule.outputs)

    @functools.cached_property
    def in_place(self) -> dict[int, int]:
        """Result -> the donated argument whose buffer it takes."""
        return written_in_place(self.schedule, self.problem.boundary)

    @functools.cached_property
    def usage(self) -> Usage:
        return usage(self.schedule, self.in_place)

    @functools.cached_property
    def excess(self) -> float:
        """Bytes over the memory limit."""
        return 0 if self.problem.memory_limit is None else max(self.usage.peak - self.problem.memory_limit, 0)

    def beats(self, other: Compilation) -> bool:
        ours = bool(self.refusal), self.excess, self.schedule.seconds
        return ours < (bool(other.refusal), other.excess, _WORTHWHILE * other.schedule.seconds)

    def _shardings(self, buffers: Sequence[Buffer]) -> list[NamedSharding]:
        @functools.cache
        def sharding(layout: Layout, on_host: bool) -> NamedSharding:
            return NamedSharding(self.mesh, layout.spec, memory_kind="pinned_host" if on_host else None)

        return [sharding(buffer.layout, buffer.value.on_host) for buffer in buffers]


@without_cycle_collection()
def compile_program(program: Program, problem: Problem, report: Callable[[str], None]) -> Compilation:
    """The best plan for a simplified program; the smallest, if none fits."""
    best = _best_alternative(program, problem, report)
    if best.refusal:
        best = _best_alternative(program, _with_stacks_split(program, problem), report)
    if best.refusal:
        raise best.refusal
    return best


def _with_stacks_split(program: Program, problem: Problem) -> Problem:
    """Where experts are cheap to replicate, tokens are exchanged only if they and the experts are split."""
    grid, boundary = problem.machine.grid, problem.boundary
    dims, split = dict(_in_batched_products(program, {value: value for value in program.inputs})), {}
    for i, value in enumerate(program.inputs):
        if value in dims and value.shape[dims[value]] % grid.count(grid.names) == 0:
            split[i] = Layout.whole(value.ndim).with_dim(dims[value], grid.names)
    return replace(problem, boundary=replace(boundary, inputs={**split, **boundary.inputs}))


def _in_batched_products(program: Program, origins: dict[Value, Value]) -> Iterator[tuple[Value, int]]:
    """The arguments that reach a batched product through no other product, each with a dimension to split.

    Stacked weights keep their shape on the way, and give the batch dimension. Tokens give their first.
    """
    for op in program.ops:
        for region in op.regions:
            entering = zip(op.control.entering(op.inputs), region.inputs)
            inside = {new: origins[old] for old, new in entering if old in origins}
            yield from _in_batched_products(region, inside)
        if op.name == "dot_general":
            for value, batch in zip(op.inputs, op.params["dimension_numbers"][1]):
                if batch and (argument := origins.get(value)) and argument.ndim:
                    keeps_shape = argument.shape[-value.ndim :] == value.shape
                    yield argument, batch[0] + argument.ndim - value.ndim if keeps_shape else 0
        elif sources := [origins[value] for value in op.inputs if value in origins]:
            origins |= dict.fromkeys(op.outputs, max(sources, key=lambda argument: argument.size))


def _best_alternative(program: Program, problem: Problem, report: Callable[[str], None]) -> Compilation:
    catalog = Catalog(problem.machine)
    report("searching")
    best = _searched(program, (), problem, catalog)
    for name, alternative in ALTERNATIVES.items():
        while problem.machine.grid.names and (changed := alternative(best.program)) is not best.program:
            report(f"trying {name}")
            if not (candidate := _searched(changed, (*best.rewrites, name), problem, catalog)).beats(best):
                break
            best = candidate
    return best


def with_rewrites(program: Program, names: Sequence[str]) -> Program:
    return functools.reduce(lambda so_far, name: ALTERNATIVES[name](so_far), names, program)


def scheduled(
    program: Program,
    rewrites: tuple[str, ...],
    problem: Problem,
    decisions: Decisions,
    catalog: Catalog,
    gap: float | None = None,
) -> Compilation:
    schedule = tuned_for_xla(make_schedule(program, decisions, catalog, problem.exchange_groups), problem)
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
