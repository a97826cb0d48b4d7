"""Writes the `Plan` that users read. Its rows are read off the schedule, so they agree with what runs."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxshard.cost.hardware import Machine
from jaxshard.driver.describe.exchanges import exchanges
from jaxshard.driver.describe.pin_costs import pin_costs
from jaxshard.driver.pipeline import Compilation
from jaxshard.driver.progress import without_cycle_collection
from jaxshard.driver.replay import recipe_of
from jaxshard.driver.task import Task
from jaxshard.plan import Plan
from jaxshard.plan.places import listings, portable
from jaxshard.plan.records import Collective, Donation, Fallback, Held, Leaf, Line, TableUpdate
from jaxshard.plan.views.folding import path_of, without_numbers
from jaxshard.rules.site import Site
from jaxshard.schedule.steps import Buffer, Step

_MEMORY_SAMPLES = 200
_LARGEST_VALUES = 8
_LARGE = 1 << 16  # bytes: a smaller array is no loss if it stays whole


@without_cycle_collection()
def describe(
    task: Task, compilation: Compilation, arrived: Iterable[int], in_shardings: Any, out_shardings: Any
) -> Plan:
    """`arrived` numbers the arguments that are taken as they arrive."""
    schedule, boundary = compilation.schedule, compilation.problem.boundary
    paths, result_paths, in_place = task.paths, task.result_paths, compilation.in_place
    notes = {i: "pinned" for i, pin in enumerate(task.in_pins) if pin is not None}
    notes |= dict.fromkeys(arrived, "as it arrived")
    result_notes = {i: f"replaces {paths[before]}" for i, before in boundary.successors.items()}
    result_notes |= dict.fromkeys(boundary.outputs, "pinned")
    path_of_input = dict(zip(task.program.inputs, paths))
    by_step = compilation.usage.by_step
    steps = list(schedule.walk())
    places = {source: str(source) for source in {step.source for step, _ in steps}}
    names = {place: portable(place) for place in set(places.values())}
    place_of = lambda step: names[places[step.source]]
    return Plan(
        name=task.name,
        mesh=compilation.mesh,
        in_shardings=in_shardings,
        out_shardings=out_shardings,
        hardware=task.options.hardware_for(compilation.mesh),
        memory_limit=task.options.limit_for(compilation.mesh),
        seconds=schedule.seconds,
        peak_bytes=compilation.usage.peak,
        gap=compilation.gap,
        arguments=_leaves(schedule.inputs, paths, dict.fromkeys(in_place.values(), "in place") | notes),
        results=_leaves(schedule.outputs, result_paths, result_notes),
        collectives=tuple(
            Collective(*transfer, trips, place_of(step), step.reason)
            for step, trips in steps
            for transfer in step.transfers
        ),
        fallbacks=fallbacks(compilation),
        donations=_donations(compilation, paths, result_paths),
        table_updates=tuple(
            TableUpdate(path_of_input[update.table], update.by_rows, portable(update.obstacle))
            for update in task.row_updates
        ),
        lines=_lines(steps, compilation.problem.machine, place_of),
        memory=tuple(int(part.max()) for part in np.array_split(by_step, min(_MEMORY_SAMPLES, len(by_step)))),
        held_at_peak=held_at_peak(compilation, paths),
        pin_costs=pin_costs(
            steps,
            {schedule.inputs[i]: paths[i] for i in notes},
            {schedule.outputs[i]: result_paths[i] for i in boundary.outputs},
        ),
        exchanges=exchanges(steps, compilation.problem.machine.overlaps, place_of),
        listings=listings(names),
        recipe=recipe_of(compilation),
    )


def fallbacks(compilation: Compilation, unknown_only: bool = False) -> tuple[Fallback, ...]:
    """The operations with no rule, and those whose rule has no way to split a large operand."""
    return tuple(
        Fallback(str(step.name), portable(str(step.source)), sum(buffer.nbytes for buffer in step.inputs))
        for step in compilation.schedule.every_step()
        if (site := step.site) and site.grid.names
        if site.rule.is_fallback or (not unknown_only and _cannot_split(step, site))
    )


def _cannot_split(step: Step, site: Site) -> bool:
    buffers = step.inputs + step.outputs
    if any(buffer.layout.split_axes for buffer in buffers) or not buffers:
        return False
    largest = max(range(len(site.layouts)), key=lambda i: buffers[i].nbytes)
    return buffers[largest].nbytes >= _LARGE and all(
        way.states[largest] < 0 for way in site.rule.ways(site.op)
    )


def held_at_peak(compilation: Compilation, argument_paths: Sequence[str]) -> tuple[Held, ...]:
    schedule, place = compilation.schedule, functools.cache(portable)
    paths = dict(zip(schedule.inputs, argument_paths))
    groups: dict[Hashable, list[tuple[Buffer, str]]] = defaultdict(list)
    sources = {buffer: step.source for step in schedule.steps for buffer in step.outputs}
    for buffer, *_ in compilation.usage.at_peak():
        origin = paths.get(buffer) or place(str(sources.get(buffer, "a constant")))
        kind = without_numbers(origin) if buffer in paths else origin
        groups[kind, buffer.layout, buffer.value.shape, buffer.value.dtype].append((buffer, origin))
    rows = []
    for group in groups.values():
        (buffer, _), count = group[0], len(group)
        layout = f"{count} x {buffer}" if count > 1 else str(buffer)
        rows.append(Held(layout, count * buffer.nbytes, path_of(origin for _, origin in group)))
    return tuple(sorted(rows, key=lambda row: -row.bytes)[:_LARGEST_VALUES])


def _leaves(buffers: Sequence[Buffer], paths: Sequence[str], notes: Mapping[int, str]) -> tuple[Leaf, ...]:
    return tuple(
        Leaf(path, buffer.value.shape, buffer.layout.dims, str(buffer), buffer.nbytes, notes.get(i, ""))
        for i, (buffer, path) in enumerate(zip(buffers, paths))
    )


def _donations(
    compilation: Compilation, paths: Sequence[str], result_paths: Sequence[str]
) -> tuple[Donation, ...]:
    schedule, boundary = compilation.schedule, compilation.problem.boundary
    successors = {argument: result for result, argument in boundary.successors.items()}
    found = []
    for i in sorted({*successors, *boundary.donated}):
        buffer, obstacle = schedule.inputs[i], ""
        if i not in successors:
            obstacle = f"no result is left with its shape and dtype, {buffer.value}"
        elif (result := schedule.outputs[successors[i]]).layout != buffer.layout:
            obstacle = f"it is {buffer}, but {result_paths[successors[i]]} is pinned to {result}"
        found.append(Donation(paths[i], buffer.nbytes, i in boundary.donated, obstacle))
    return tuple(found)


def _lines(
    steps: Sequence[tuple[Step, int]], machine: Machine, place_of: Callable[[Step], str]
) -> tuple[Line, ...]:
    costs: dict[str, list[Any]] = defaultdict(lambda: [0.0, 0.0, 0])
    for step, trips in steps:
        if step.seconds or step.transfers:
            alone = sum(machine.transfer_seconds(axes, count) for _, axes, count in step.transfers)
            cost, waiting = costs[place_of(step)], min(alone, step.seconds)  # transfers may run beside work
            cost[0] += (step.seconds - waiting) * trips
            cost[1] += waiting * trips
            cost[2] += int(sum(transfer.bytes for transfer in step.transfers)) * trips
    return tuple(Line(source, *cost) for source, cost in costs.items())
