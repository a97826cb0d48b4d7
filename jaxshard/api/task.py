"""One function at one set of shapes: its program, and what the caller demands of its plan."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from jaxshard.api import pins, state
from jaxshard.api.arguments import Structure
from jaxshard.api.options import Options
from jaxshard.api.tracing import Traced
from jaxshard.cost.hardware import Machine
from jaxshard.driver.pipeline import Compilation
from jaxshard.errors import ShardingError
from jaxshard.ir.layout import Grid, Layout
from jaxshard.ir.tracing import to_program
from jaxshard.plan import describe
from jaxshard.rewrites import simplify
from jaxshard.search.problem import Boundary, Problem
from jaxshard.units import format_bytes

_VALUES_IN_AN_ERROR = 5


class Task:
    def __init__(self, name: str, options: Options, structure: Structure, traced: Traced) -> None:
        self.name, self.options, self.structure, self.traced = name, options, structure, traced
        self.paths, self.result_paths = structure.paths(), traced.result_paths()
        self.in_pins, self.out_pins = pins.of_call(options, structure, traced.results)
        self.program, self.row_updates = simplify(to_program(traced.closed))
        self.donated = structure.donated_arrays()
        self.successors, self.state = state.pair(self.program, structure.tree, traced.results, self.donated)

    @functools.cached_property
    def inner_pins(self) -> list[Any]:
        return [op.params["sharding"] for op in self.program.walk() if op.name == "sharding_constraint"]

    def unmovable(self, arrivals: Sequence[Any]) -> dict[int, Any]:
        """The shardings of the arguments that should be taken as they arrive.

        State is not among them: its next value comes back in the plan's layout, so it is moved only once.
        """
        return {
            i: sharding
            for i, sharding in enumerate(arrivals)
            if sharding is not None and self.in_pins[i] is None and i not in self.state
        }

    def arriving(self, mesh: Any, arrivals: Sequence[Any]) -> dict[int, Layout]:
        found = {
            i: pins.arrival_layout(sharding, self.program.inputs[i].ndim, mesh)
            for i, sharding in self.unmovable(arrivals).items()
        }
        return {i: layout for i, layout in found.items() if layout is not None}

    def problem(self, mesh: Any, arriving: Mapping[int, Layout]) -> Problem:
        inputs = pins.pinned_layouts(self.in_pins, self.program.inputs, self.paths, mesh)
        outputs = pins.pinned_layouts(self.out_pins, self.program.outputs, self.result_paths, mesh)
        inherited = {old: outputs[new] for new, old in self.successors.items() if new in outputs}
        boundary = Boundary({**inherited, **arriving, **inputs}, outputs, self.successors, self.donated)
        machine = Machine.of(self.options.hardware_for(mesh), Grid.of(mesh))
        return Problem(boundary, machine, self.options.limit_for(mesh), self.options.exchange_groups)

    def refuse_if_unfit(self, compilation: Compilation) -> None:
        if compilation.excess:
            limit = compilation.problem.memory_limit or 0
            raise self.over_the_limit(compilation, compilation.usage.peak, limit)
        if self.options.strict and (found := describe.fallbacks(compilation)):
            raise ShardingError(
                f"{found[0].source}: {found[0].name} has no rule, so each device would run it on whole "
                f"operands ({format_bytes(found[0].bytes)}). Register one with jaxshard.rule, or drop "
                "strict=True."
            )

    def over_the_limit(self, compilation: Compilation, least: float, limit: float) -> ShardingError:
        largest = describe.held_at_peak(compilation, self.paths)[:_VALUES_IN_AN_ERROR]
        subject = (
            "The given plan" if self.options.plan else f"No plan for {self.name} fits: the smallest found"
        )
        return ShardingError(
            f"{subject} needs {format_bytes(least)} ({least:.0f} bytes) on a device, over the memory limit "
            f"of {format_bytes(limit)}. The largest values at its peak are:\n"
            + "".join(f"  {format_bytes(held.bytes):>10}  {held.layout}  {held.source}\n" for held in largest)
            + "Raise memory_limit, use more devices, donate the state, or recompute with jax.checkpoint."
        )
