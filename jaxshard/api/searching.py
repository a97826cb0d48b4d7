"""Searches for a task's plan: on one mesh, on the best shape of mesh, or again for less memory."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax

from jaxshard.api import meshes
from jaxshard.api.pausing import without_cycle_collection
from jaxshard.api.planned import Planned
from jaxshard.api.progress import Report, progress
from jaxshard.api.task import Task
from jaxshard.driver.pipeline import Compilation, compile_program
from jaxshard.ir.layout import Grid
from jaxshard.schedule.overlap import NoExchange
from jaxshard.schedule.steps import Step

# A mesh with more axes is tried if the plan so far takes this many times a perfect split's time.
_WORTH_ANOTHER_AXIS = 1.5


def on_mesh(task: Task, mesh: Any, arrivals: Sequence[Any], report: Report) -> Planned:
    arriving = task.arriving(mesh, arrivals)
    report_stage = lambda stage: report(f"{stage} on {dict(mesh.shape)}")
    compilation = compile_program(task.program, task.problem(mesh, arriving), report_stage)
    return Planned(task, mesh, compilation, frozenset(arriving))


def on_best_mesh(task: Task, arrivals: Sequence[Any], report: Report) -> Planned:
    """Adds one axis at a time, while that pays."""
    best = on_mesh(task, meshes.over_all_devices((jax.device_count(),)), arrivals, report)
    names_axes = task.inner_pins or task.options.has_links_by_axis
    while not names_axes and _leaves_room(best.compilation):
        coarser = best
        for shape in meshes.finer_shapes(tuple(coarser.mesh.shape.values())):
            with contextlib.suppress(NoExchange):  # `exchange_groups` rules this shape out
                candidate = on_mesh(task, meshes.over_all_devices(shape), arrivals, report)
                best = candidate if candidate.compilation.beats(best.compilation) else best
        if best is coarser:
            break
    return best


@without_cycle_collection()
def tightened(planned: Planned, limit: float, keeps_layouts: bool) -> Planned:
    """A plan for less memory, perhaps with the same layouts for arguments and results."""
    decisions, problem = planned.compilation.decisions, planned.compilation.problem
    tighter = dataclasses.replace(problem, memory_limit=limit)
    if keeps_layouts:
        inputs, outputs = dict(enumerate(decisions.inputs)), dict(enumerate(decisions.outputs))
        boundary = dataclasses.replace(problem.boundary, inputs=inputs, outputs=outputs)
        tighter = dataclasses.replace(tighter, boundary=boundary)
    with progress(planned.task.name) as report:
        compilation = compile_program(planned.task.program, tighter, report)
    compilation, former = dataclasses.replace(compilation, problem=problem), planned.former_inputs
    return dataclasses.replace(planned, compilation=compilation, former_inputs=former or decisions.inputs)


def _leaves_room(compilation: Compilation) -> bool:
    """Compares with the time if all work were split evenly and nothing were sent, or that of two launches."""
    machine = compilation.problem.machine
    steps = [(step, trips) for step, trips in compilation.schedule.walk() if step.site and not step.transfers]
    work = sum(step.seconds * trips * _sharers(step, machine.grid) for step, trips in steps)
    ideal = max(work / math.prod(machine.grid.sizes), 2 * max(machine.latencies, default=0))
    return compilation.schedule.seconds > _WORTH_ANOTHER_AXIS * ideal or bool(compilation.excess)


def _sharers(step: Step, grid: Grid) -> float:
    """How many devices share a step's work. One that works on padding does not."""
    buffers = [b for b in (*step.inputs, *step.outputs) if b.layout.split_axes and b.value.size]
    filled = [b.value.size / math.prod(b.shape) / grid.count(b.layout.split_axes) for b in buffers]
    return grid.count({axis for b in buffers for axis in b.layout.split_axes}) * min(filled, default=1)
