"""Finds a task's plan: the one that the caller gave, or the best on a mesh, or the best on any mesh."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import jax

from jaxshard.driver import describe, fitting, meshes
from jaxshard.driver.pipeline import Compilation, compile_program
from jaxshard.driver.progress import Report
from jaxshard.driver.replay import replayed
from jaxshard.driver.task import Task
from jaxshard.errors import ShardingError
from jaxshard.ir.layout import Grid
from jaxshard.schedule.overlap import NoExchange
from jaxshard.schedule.steps import Step
from jaxshard.units import format_bytes

# A mesh with more axes is tried if the plan so far takes this many times a perfect split's time.
_WORTH_ANOTHER_AXIS = 1.5


def compile_task(task: Task, mesh: Any, arrivals: Sequence[Any], report: Report) -> Compilation:
    """`arrivals` holds the sharding of each argument that has one. Without `mesh`, its shape is searched."""
    if task.options.plan is not None:
        found = replayed(task, task.options.plan, mesh)
    else:
        found = _on_best_mesh(task, arrivals, report) if mesh is None else _on(mesh, task, arrivals, report)
    if found.excess:
        raise fitting.over_the_limit(task, found, found.usage.peak)
    if task.options.strict and (unsplit := describe.fallbacks(found, unknown_only=True)):
        raise ShardingError(
            f"{unsplit[0].source}: {unsplit[0].name} has no rule, so each device would run it on whole "
            f"operands ({format_bytes(unsplit[0].bytes)}). Give it one, as the manual's Rules and Kernels "
            "say, or drop strict=True."
        )
    return found


def _on(mesh: Any, task: Task, arrivals: Sequence[Any], report: Report) -> Compilation:
    problem = task.problem(mesh, task.arriving(mesh, arrivals))
    fitting.refuse_if_arguments_are_too_large(task, problem)
    found = compile_program(task.program, problem, lambda stage: report(f"{stage} on {dict(mesh.shape)}"))
    found.mesh = mesh
    return found


def _on_best_mesh(task: Task, arrivals: Sequence[Any], report: Report) -> Compilation:
    """Adds one axis at a time, while that pays."""
    best = _on(meshes.over_all_devices((jax.device_count(),)), task, arrivals, report)
    names_axes = task.inner_pins or task.options.has_links_by_axis
    while not names_axes and _leaves_room(best):
        coarser = best
        for shape in meshes.finer_shapes(tuple(coarser.mesh.shape.values())):
            with contextlib.suppress(NoExchange):  # `exchange_groups` rules this shape out
                candidate = _on(meshes.over_all_devices(shape), task, arrivals, report)
                best = candidate if candidate.beats(best) else best
        if best is coarser:
            break
    return best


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
