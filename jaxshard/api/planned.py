"""A task with its mesh and its compilation, and the `Plan` that shows them to the user."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jax.sharding import NamedSharding

from jaxshard.api.task import Task
from jaxshard.driver.pipeline import Compilation
from jaxshard.ir.layout import Layout
from jaxshard.plan import Plan, describe, recipe
from jaxshard.plan.places import portable
from jaxshard.plan.records import TableUpdate


@dataclass(frozen=True, eq=False)
class Planned:
    task: Task
    mesh: Any
    compilation: Compilation
    arrived: frozenset[int] = frozenset()  # the arguments that are taken as they arrive
    former_inputs: tuple[Layout, ...] = ()  # of the plan that this one replaced, by which users may place

    @functools.cached_property
    def in_shardings(self) -> list[NamedSharding]:
        return self._shardings(self.compilation.decisions.inputs)

    @functools.cached_property
    def out_shardings(self) -> list[NamedSharding]:
        return self._shardings(self.compilation.decisions.outputs)

    def suits(self, arrivals: Sequence[Any]) -> bool:
        """Whether this is the plan for arguments that arrive so, or the one that placed them so."""
        arriving, inputs = self.task.arriving(self.mesh, arrivals), self.compilation.decisions.inputs
        is_known = lambda i: arriving[i] in (inputs[i], *self.former_inputs[i : i + 1])
        return self.arrived <= arriving.keys() and all(map(is_known, arriving))

    def plan_for(self, arrivals: Sequence[Any]) -> Plan:
        """Marks the split arguments whose layout the plan cannot take, such as one of another mesh."""
        arriving, inputs = self.task.arriving(self.mesh, arrivals), self.compilation.decisions.inputs
        leaves = list(self._plan.arguments)
        for i, sharding in self.task.unmovable(arrivals).items():
            if not sharding.is_fully_replicated and arriving.get(i) != inputs[i]:
                leaves[i] = dataclasses.replace(leaves[i], note="moved before each call")
        is_same = tuple(leaves) == self._plan.arguments
        return self._plan if is_same else dataclasses.replace(self._plan, arguments=tuple(leaves))

    @functools.cached_property
    def _plan(self) -> Plan:
        task, paths = self.task, dict(zip(self.task.program.inputs, self.task.paths))
        notes = {i: "pinned" for i, pin in enumerate(task.in_pins) if pin is not None}
        notes |= dict.fromkeys(self.arrived, "as it arrived")
        return Plan(
            name=task.name,
            mesh=self.mesh,
            in_shardings=task.structure.tree.fill(self.in_shardings, keep_others=False),
            out_shardings=task.traced.results.fill(self.out_shardings, keep_others=False),
            hardware=task.options.hardware_for(self.mesh),
            memory_limit=task.options.limit_for(self.mesh),
            table_updates=tuple(
                TableUpdate(paths[update.table], update.by_rows, portable(update.obstacle))
                for update in task.row_updates
            ),
            recipe=recipe.record(self.compilation),
            **describe.describe(self.compilation, task.paths, task.result_paths, notes),
        )

    def _shardings(self, layouts: Sequence[Layout]) -> list[NamedSharding]:
        sharding = functools.cache(lambda layout: NamedSharding(self.mesh, layout.spec))
        return list(map(sharding, layouts))
