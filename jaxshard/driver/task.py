"""A single-device program, and what the caller demands of its plan."""

import functools
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from jaxshard.backend import platform_of
from jaxshard.cost.hardware import Machine
from jaxshard.driver import pins
from jaxshard.driver.options import Options
from jaxshard.ir.layout import Grid, Layout
from jaxshard.ir.program import Program
from jaxshard.rewrites import RowUpdate
from jaxshard.rules.pins import given_shardings
from jaxshard.search.problem import Boundary, Problem


@dataclass(frozen=True, eq=False)
class Task:
    """Arguments and results are flat here, and go by their positions."""

    name: str
    options: Options
    program: Program  # simplified
    row_updates: Sequence[RowUpdate]
    paths: Sequence[str]
    result_paths: Sequence[str]
    in_pins: Sequence[Any]
    out_pins: Sequence[Any]
    donated: frozenset[int]
    successors: Mapping[int, int]  # result -> the argument that it replaces
    state: Set[int]

    @functools.cached_property
    def inner_pins(self) -> list[Any]:
        return [*given_shardings(op) for op in self.program.walk()]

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
        limit, groups = self.options.limit_for(mesh), self.options.exchange_groups
        return Problem(boundary, machine, limit, groups, platform_of(mesh))
