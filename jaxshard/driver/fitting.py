"""Holds a plan to the memory limit, and says why where that cannot be done.

The search goes by a prediction, and XLA may need more. Then the search runs again with a lower target.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jaxshard.driver.describe import held_at_peak
from jaxshard.driver.pipeline import Compilation, compile_program
from jaxshard.driver.progress import progress
from jaxshard.driver.task import Task
from jaxshard.errors import ShardingError
from jaxshard.plan.comparison import compiled_peak
from jaxshard.search.problem import Problem
from jaxshard.units import format_bytes

_REPLANS = 3  # with the layouts of arguments and results kept, and then as many without
_VALUES_IN_AN_ERROR = 5


def refuse_if_arguments_are_too_large(task: Task, problem: Problem) -> None:
    """No search can split an argument further than over all devices, or than its fixed layout."""
    grid, fixed, limit = problem.machine.grid, problem.boundary.inputs, problem.memory_limit
    parts = lambda i: grid.count(fixed[i].split_axes if i in fixed else grid.names)
    sizes = [
        math.ceil(value.nbytes / parts(i)) * (not value.on_host)
        for i, value in enumerate(task.program.inputs)
    ]
    if limit is not None and sum(sizes) > limit:
        size, path = max(zip(sizes, task.paths))
        raise ShardingError(
            f"The arguments of {task.name} alone need {format_bytes(sum(sizes))} on a device, over the "
            f"memory limit of {format_bytes(limit)}. The largest is {path}, with {format_bytes(size)}. "
            "Raise memory_limit, use more devices, or split the arguments that are pinned or placed whole."
        )


def fitted(task: Task, first: Compilation, compiled: Callable[[Compilation], Any]) -> Compilation:
    """`first`, or a tighter plan. State may already lie in its layouts, so those change only if they must."""
    limit, peak_of = first.problem.memory_limit, lambda candidate: compiled_peak(compiled(candidate))
    if limit is None or (needed := peak_of(first)) <= limit:
        return first
    if task.options.plan is not None:
        raise over_the_limit(task, first, needed)
    for keeps_layouts in (True, False):
        candidate, actual = first, needed
        for attempt in range(1, _REPLANS + 1):
            aim = candidate.usage.peak * min(limit / actual, 0.95**attempt)
            candidate = _tightened(task, first, aim, keeps_layouts)
            if (actual := peak_of(candidate)) <= limit:
                return candidate
            if candidate.usage.peak > aim:
                break
    # This last plan does not depend on the limit, so the figure in the error is one that works.
    smallest = _tightened(task, first, 1, keeps_layouts=False)
    if (actual := peak_of(smallest)) <= limit:
        return smallest
    raise over_the_limit(task, smallest, max(actual, smallest.usage.peak))


def _tightened(task: Task, first: Compilation, aim: float, keeps_layouts: bool) -> Compilation:
    boundary = first.problem.boundary
    if keeps_layouts:
        inputs, outputs = dict(enumerate(first.decisions.inputs)), dict(enumerate(first.decisions.outputs))
        boundary = replace(boundary, inputs=inputs, outputs=outputs)
    with progress(task.name) as report:
        found = compile_program(
            task.program, replace(first.problem, boundary=boundary, memory_limit=aim), report
        )
    return replace(found, problem=first.problem, mesh=first.mesh)


def over_the_limit(task: Task, compilation: Compilation, least: float) -> ShardingError:
    largest = held_at_peak(compilation, task.paths)[:_VALUES_IN_AN_ERROR]
    subject = "The given plan" if task.options.plan else f"No plan for {task.name} fits: the smallest found"
    return ShardingError(
        f"{subject} needs {format_bytes(least)} ({least:.0f} bytes) on a device, over the memory limit "
        f"of {format_bytes(compilation.problem.memory_limit or 0)}. The largest values at its peak are:\n"
        + "".join(f"  {format_bytes(held.bytes):>10}  {held.layout}  {held.source}\n" for held in largest)
        + "Raise memory_limit, use more devices, donate the state, or recompute with jax.checkpoint."
    )
