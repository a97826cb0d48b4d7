"""Which results take over the buffer of a donated argument, and loops that keep to that buffer."""

import dataclasses
import functools
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jax import lax

from jaxshard.ir.regions import Region, run_scan, run_while
from jaxshard.rules.rule import Work
from jaxshard.schedule.steps import Buffer, Schedule, Step
from jaxshard.search.problem import Boundary


def written_in_place(schedule: Schedule, boundary: Boundary) -> dict[int, int]:
    """Result -> the donated argument that it replaces, where both lie alike."""
    return {
        result: argument
        for result, argument in boundary.successors.items()
        if argument in boundary.donated
        and schedule.inputs[argument].layout == schedule.outputs[result].layout
    }


def is_updated_in_part(schedule: Schedule, arguments: Iterable[int]) -> bool:
    """Whether a scatter or a slice update writes into one of `arguments`, here or in a loop or branch."""
    owned = {schedule.inputs[i] for i in arguments}
    for step in schedule.steps:
        if step.work is Work.UPDATE and step.inputs[0] in owned:
            return True
        if step.name == "reshape" and step.inputs[0] in owned:
            owned.update(step.outputs)
        inside = [i for i, buffer in enumerate(step.inputs[step.name == "cond" :]) if buffer in owned]
        if (
            inside
            and step.name in ("scan", "while", "cond")
            and any(is_updated_in_part(b, inside) for b in step.bodies)
        ):
            return True
    return False


def carrying_stacks(schedule: Schedule, arguments: Iterable[int]) -> Schedule:
    """Makes a scan that maps one of `arguments` to its next value write each row back where it was.

    XLA gives a scan's stacked results a buffer of their own, which would be a copy of a whole KV cache.
    """
    owned = {schedule.inputs[i] for i in arguments}
    if not owned or not any(step.bodies for step in schedule.steps):
        return schedule
    last: dict[Buffer, Step | None] = {buffer: step for step in schedule.steps for buffer in step.inputs}
    last.update(dict.fromkeys(schedule.outputs))
    steps = []
    for step in schedule.steps:
        spare = [i for i, buffer in enumerate(step.inputs) if buffer in owned and last[buffer] is step]
        if spare:
            owned.update(b for b in step.outputs if any(_is_alike(b, step.inputs[i]) for i in spare))
        steps.append(_reusing(step, spare) if spare and step.bodies else step)
    return Schedule(schedule.inputs, tuple(steps), schedule.outputs)


def _reusing(step: Step, spare: Sequence[int]) -> Step:
    """`spare` numbers the operands whose buffers the loop or branch may overwrite."""
    params: Any = getattr(step.run, "keywords", {})
    if step.name == "cond":
        return dataclasses.replace(
            step, bodies=tuple(carrying_stacks(b, [i - 1 for i in spare if i]) for b in step.bodies)
        )
    if getattr(step.run, "func", None) not in (run_scan, run_while):
        return step
    varying = [i for i in spare if i >= params["consts"]]
    body = step.bodies[-1]
    step = dataclasses.replace(step, bodies=(*step.bodies[:-1], carrying_stacks(body, varying)))
    if step.name == "while" or not params["length"]:
        return step
    makers = {buffer: inner for inner in body.steps for buffer in inner.outputs}
    rows = {body.inputs[i]: i for i in varying if i >= params["consts"] + params["carries"]}
    reused: dict[int, int] = {}
    for result in range(params["carries"], len(body.outputs)):
        if (row := _source_row(body.outputs[result], makers, rows)) is not None:
            reused[result] = rows.pop(row)
    return (
        dataclasses.replace(step, run=functools.partial(_scan_in_place, reused, **params)) if reused else step
    )


def _source_row(result: Buffer, makers: Mapping[Buffer, Step], rows: Mapping[Buffer, int]) -> Buffer | None:
    """The nearest of `rows` from which `result` follows with its shape kept."""
    queue, seen = deque([result]), {result}
    while queue:
        if (buffer := queue.popleft()) in rows:
            return buffer
        operands = makers[buffer].inputs if buffer in makers else ()
        new = [b for b in operands if _is_alike(b, result) and b not in seen]
        seen.update(new)
        queue.extend(new)
    return None


def _is_alike(a: Buffer, b: Buffer) -> bool:
    return a.shape == b.shape and a.value.dtype == b.value.dtype and a.layout == b.layout


def _scan_in_place(
    reused: Mapping[int, int],
    body: Region,
    *operands: Any,
    consts: int,
    carries: int,
    length: int,
    **order: Any,
) -> list[Any]:
    """`run_scan`, with each result in `reused` written into the stacked operand that it maps to."""
    kept = list(reused.values())
    scanned = [i for i in range(consts + carries, len(operands)) if i not in kept]

    def turn(carry: Any, sliced: Any) -> tuple[Any, dict[int, Any]]:
        (carried, stacks), (row, rows) = carry, sliced
        rows = rows | {i: lax.dynamic_index_in_dim(stacks[i], row, keepdims=False) for i in kept}
        results = dict(enumerate(body(*operands[:consts], *carried, *(rows[i] for i in sorted(rows)))))
        stacks = {
            i: lax.dynamic_update_index_in_dim(stacks[i], results.pop(r), row, 0) for r, i in reused.items()
        }
        return ([results.pop(r) for r in range(carries)], stacks), results

    initial = list(operands[consts : consts + carries]), {i: operands[i] for i in kept}
    sliced = lax.iota("int32", length), {i: operands[i] for i in scanned}
    (carried, stacks), collected = lax.scan(turn, initial, sliced, length, **order)
    collected |= {result: stacks[i] for result, i in reused.items()}
    return [*carried, *(collected[result] for result in sorted(collected))]
