"""Plans one function at one set of shapes: sets the problem, runs the pipeline, and refuses what fails."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from jaxshard.api import meshes, pins, state
from jaxshard.api.arguments import Structure
from jaxshard.api.options import Options
from jaxshard.api.progress import progress
from jaxshard.api.tracing import Traced
from jaxshard.errors import ShardingError
from jaxshard.hardware import Hardware, Machine
from jaxshard.layout import Grid, Layout
from jaxshard.pipeline import Compilation, compile_program
from jaxshard.plan import Plan, describe, recipe
from jaxshard.plan.records import TableUpdate
from jaxshard.problem import Boundary, Problem
from jaxshard.simplify import simplify
from jaxshard.trace import to_program
from jaxshard.units import format_bytes

# A mesh with more axes is tried if the plan so far takes this many times a perfect split's time.
_WORTH_ANOTHER_AXIS = 1.5


@dataclass(frozen=True, eq=False)
class Planned:
    planner: Planner
    mesh: Any
    hardware: Hardware
    compilation: Compilation
    arrived: frozenset[int]  # the arguments that are taken as they arrive

    @functools.cached_property
    def in_shardings(self) -> list[NamedSharding]:
        return self._shardings(self.compilation.decisions.inputs)

    @functools.cached_property
    def out_shardings(self) -> list[NamedSharding]:
        return self._shardings(self.compilation.decisions.outputs)

    @functools.cached_property
    def plan(self) -> Plan:
        planner, inputs = self.planner, self.compilation.program.inputs
        notes = {i: "pinned" for i, pin in enumerate(planner.in_pins) if pin is not None}
        notes |= dict.fromkeys(self.arrived, "as it arrived")
        return Plan(
            name=planner.name,
            mesh=self.mesh,
            in_shardings=planner.structure.tree.fill(self.in_shardings, keep_others=False),
            out_shardings=planner.traced.results.fill(self.out_shardings, keep_others=False),
            hardware=self.hardware,
            memory_limit=planner.options.memory_limit or self.hardware.memory,
            table_updates=tuple(
                TableUpdate(planner.paths[inputs.index(update.table)], update.by_rows, update.obstacle)
                for update in planner.row_updates
            ),
            recipe=recipe.record(self.compilation),
            **describe.describe(self.compilation, planner.paths, planner.result_paths, notes),
        )

    def _shardings(self, layouts: Sequence[Layout]) -> list[NamedSharding]:
        sharding = functools.cache(lambda layout: NamedSharding(self.mesh, layout.spec))
        return list(map(sharding, layouts))


class Planner:
    def __init__(self, name: str, options: Options, structure: Structure, traced: Traced) -> None:
        self.name, self.options, self.structure, self.traced = name, options, structure, traced
        self.paths, self.result_paths = structure.paths(), traced.result_paths()
        in_pins = options.in_shardings
        if structure.has_keywords and type(in_pins) is tuple and len(in_pins) == len(structure.names):
            in_pins = (*in_pins, None)
        self.in_pins = pins.spread("in_shardings", in_pins, structure.tree)
        self.out_pins = pins.spread("out_shardings", options.out_shardings, traced.results)
        self.program, self.row_updates = simplify(to_program(traced.closed))
        self.donated = structure.donated_arrays()
        self.successors = state.successors(self.program, structure.tree, traced.results, self.donated)
        self.plans: list[Planned] = []

    def planned(self, mesh: Any, arrivals: Sequence[Any]) -> Planned:
        """The plan on `mesh`, or on the best one, for arguments that arrive with these shardings."""
        if mesh is None and self.traced.axis is not None:
            mesh = meshes.over_all_devices((jax.device_count(),), [self.traced.axis])
        for planned in self.plans:
            if mesh in (None, planned.mesh):
                arriving, inputs = (
                    self._arriving(planned.mesh, arrivals),
                    planned.compilation.decisions.inputs,
                )
                if planned.arrived <= arriving.keys() and all(inputs[i] == a for i, a in arriving.items()):
                    return planned
        with progress(self.name) as report:
            if self.options.plan is not None:
                planned = self._replayed(self.options.plan, mesh)
            else:
                planned = (
                    self._on_best_mesh(arrivals, report) if mesh is None else self._on(mesh, arrivals, report)
                )
        self._refuse_if_unfit(planned.compilation)
        self.plans.append(planned)
        return planned

    def tightened(self, planned: Planned, limit: float) -> Planned:
        """A plan for less memory, with the same layouts for arguments and results, in place of `planned`."""
        decisions, problem = planned.compilation.decisions, planned.compilation.problem
        fixed = {side: dict(enumerate(getattr(decisions, side))) for side in ("inputs", "outputs")}
        problem = dataclasses.replace(
            problem, boundary=dataclasses.replace(problem.boundary, **fixed), memory_limit=limit
        )
        with progress(self.name) as report:
            compilation = compile_program(self.program, problem, report)
        tighter = dataclasses.replace(planned, compilation=compilation)
        self.plans[self.plans.index(planned)] = tighter
        return tighter

    def over_the_limit(self, compilation: Compilation, least: float, limit: float) -> ShardingError:
        largest = describe.held_at_peak(compilation, self.paths)[:5]
        subject = "The given plan needs" if self.options.plan else "No plan fits: the smallest found needs"
        return ShardingError(
            f"{subject} {format_bytes(least)} ({least:.0f} bytes) on a device, over the memory limit of "
            f"{format_bytes(limit)}. The largest values at its peak are:\n"
            + "".join(f"  {format_bytes(held.bytes):>10}  {held.layout}  {held.source}\n" for held in largest)
            + "Raise memory_limit, use more devices, donate the state, or recompute with jax.checkpoint."
        )

    @functools.cached_property
    def _moved_once(self) -> set[int]:
        """Training state: its next value comes back in the plan's layout, so its first does not matter."""
        return state.updated_arguments(self.program, self.successors) | (
            self.donated & set(self.successors.values())
        )

    def _arriving(self, mesh: Any, arrivals: Sequence[Any]) -> dict[int, Layout]:
        if self.options.plan is not None:
            return {}
        cases = enumerate(zip(arrivals, self.program.inputs, self.in_pins))
        found = {
            i: pins.arrival_layout(sharding, v.ndim, mesh) for i, (sharding, v, pin) in cases if pin is None
        }
        return {i: layout for i, layout in found.items() if layout is not None and i not in self._moved_once}

    def _problem(self, mesh: Any, arriving: Mapping[int, Layout]) -> tuple[Hardware, Problem]:
        inputs = pins.pinned_layouts(self.in_pins, self.program.inputs, self.paths, mesh)
        outputs = pins.pinned_layouts(self.out_pins, self.program.outputs, self.result_paths, mesh)
        inherited = {old: outputs[new] for new, old in self.successors.items() if new in outputs}
        boundary = Boundary({**inherited, **arriving, **inputs}, outputs, self.successors, self.donated)
        hardware = self.options.hardware_for(mesh)
        limit = self.options.memory_limit or hardware.memory
        return hardware, Problem(
            boundary, Machine.of(hardware, Grid.of(mesh)), limit, self.options.exchange_groups
        )

    def _on(self, mesh: Any, arrivals: Sequence[Any], report: Any) -> Planned:
        arriving = self._arriving(mesh, arrivals)
        hardware, problem = self._problem(mesh, arriving)
        compilation = compile_program(
            self.program, problem, lambda stage: report(f"{stage} on {dict(mesh.shape)}")
        )
        return Planned(self, mesh, hardware, compilation, frozenset(arriving))

    def _on_best_mesh(self, arrivals: Sequence[Any], report: Any) -> Planned:
        best = self._on(meshes.over_all_devices((jax.device_count(),)), arrivals, report)
        by_axis = any(
            isinstance(getattr(self.options.hardware, f"link_{f}", 0), Mapping)
            for f in ("bandwidth", "latency")
        )
        if by_axis or any(op.name == "sharding_constraint" for op in self.program.walk()):
            return best
        while (
            best.compilation.excess
            or best.compilation.schedule.seconds > _WORTH_ANOTHER_AXIS * best.compilation.ideal_seconds
        ):
            coarser = best
            for shape in meshes.finer_shapes(tuple(best.mesh.shape.values())):
                candidate = self._on(meshes.over_all_devices(shape), arrivals, report)
                best = candidate if candidate.compilation.beats(best.compilation) else best
            if best is coarser:
                break
        return best

    def _replayed(self, plan: Plan, mesh: Any) -> Planned:
        if mesh is None:
            mesh = plan.mesh
            if not isinstance(mesh, Mesh) and mesh.size == jax.device_count():
                mesh = meshes.over_all_devices(tuple(mesh.shape.values()), mesh.axis_names)
        if list(mesh.shape.items()) != list(plan.mesh.shape.items()):
            raise ShardingError(
                f"The plan is for the mesh {dict(plan.mesh.shape)}, but this call's is {dict(mesh.shape)}. "
                "Use that mesh, or drop `plan=` to search again."
            )
        given = [(path, value.shape) for path, value in zip(self.paths, self.program.inputs)]
        if len(given) != len(plan.arguments):
            raise ShardingError(
                f"The plan takes {len(plan.arguments)} arrays, but this call has {len(given)}."
            )
        for (path, shape), leaf in zip(given, plan.arguments):
            if shape != leaf.shape:
                raise ShardingError(
                    f"The plan is for {leaf.path} of shape {leaf.shape}, but {path} has shape {shape}."
                )
        hardware, problem = self._problem(mesh, {})
        problem = dataclasses.replace(problem, exchange_groups=plan.recipe.get("exchange_groups"))
        compilation = recipe.replay(plan.recipe, self.program, problem, plan.gap)
        for side, paths in (("inputs", self.paths), ("outputs", self.result_paths)):
            for i, layout in getattr(problem.boundary, side).items():
                if (buffer := getattr(compilation.schedule, side)[i]).layout != layout:
                    raise ShardingError(
                        f"{paths[i]} is pinned to {layout.spec}, but the plan has {buffer}. Drop one."
                    )
        return Planned(self, mesh, hardware, compilation, frozenset())

    def _refuse_if_unfit(self, compilation: Compilation) -> None:
        if compilation.excess:
            raise self.over_the_limit(
                compilation, compilation.usage.peak, compilation.problem.memory_limit or 0
            )
        if self.options.strict and (found := describe.fallbacks(compilation)):
            raise ShardingError(
                f"{found[0].source}: {found[0].name} has no rule, so each device would run it on whole operands "
                f"({format_bytes(found[0].bytes)}). Register one with jaxshard.rule, or drop strict=True."
            )
