"""Makes a scan that maps a donated stack to its next value write each row back where it was.

XLA gives a scan's stacked results a buffer of their own, which would be a copy of a whole KV cache.
"""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from jax import lax

from jaxshard.ir.lineage import successors
from jaxshard.ir.regions import Control, Region, Scan
from jaxshard.schedule.steps import Buffer, Schedule, Step


@dataclass(frozen=True, kw_only=True)
class ScanInPlace(Scan):
    reused: frozendict[int, int]  # stacked result -> the stacked operand that it is written into

    @property
    def replaced(self) -> dict[int, int]:
        return {**super().replaced, **self.reused}

    def __call__(self, body: Region, *operands: Any) -> list[Any]:  # type: ignore[override]
        def turn(carry: Any, sliced: Any) -> tuple[Any, dict[int, Any]]:
            (carried, stacks), (row, rows) = carry, sliced
            rows = rows | {i: lax.dynamic_index_in_dim(stacks[i], row, keepdims=False) for i in stacks}
            results = dict(
                enumerate(body(*operands[: self.consts], *carried, *(rows[i] for i in sorted(rows))))
            )
            written = lambda stack, result: lax.dynamic_update_index_in_dim(
                stack, results.pop(result), row, 0
            )
            stacks = {i: written(stacks[i], result) for result, i in self.reused.items()}
            return ([results.pop(result) for result in range(self.carries)], stacks), results

        scanned = {i: operands[i] for i in range(self.carried.stop, len(operands))}
        initial = [operands[i] for i in self.carried], {i: scanned.pop(i) for i in self.reused.values()}
        sliced = lax.iota("int32", self.length), scanned
        (carried, stacks), collected = lax.scan(turn, initial, sliced, self.length, self.reverse, self.unroll)
        collected |= {result: stacks[i] for result, i in self.reused.items()}
        return [*carried, *(collected[result] for result in sorted(collected))]


def stacks_in_place(schedule: Schedule, arguments: Iterable[int]) -> Schedule:
    """`arguments` may be overwritten."""
    owned = {schedule.inputs[i] for i in arguments}
    if not owned or not any(step.regions for step in schedule.steps):
        return schedule
    last: dict[Buffer, Step | None] = {buffer: step for step in schedule.steps for buffer in step.inputs}
    last.update(dict.fromkeys(schedule.outputs))
    steps = []
    for step in schedule.steps:
        spare = [i for i, buffer in enumerate(step.inputs) if buffer in owned and last[buffer] is step]
        if spare:
            owned.update(b for b in step.outputs if any(_is_alike(b, step.inputs[i]) for i in spare))
        steps.append(_reusing(step, step.control, spare) if spare and step.regions and step.control else step)
    return schedule.with_steps(steps)


def _reusing(step: Step, control: Control, spare: Sequence[int]) -> Step:
    """`spare` numbers the operands whose buffers the loop or branch may overwrite."""
    varying = [i - control.selectors for i in spare if i >= control.carried.start]
    bodies = [stacks_in_place(body, varying) for body in control.bodies(step.bodies)]
    step = copy.replace(step, bodies=(*step.bodies[: control.tests], *bodies))
    if not isinstance(control, Scan) or not control.length:
        return step
    stacked_results = range(control.carries, len(step.outputs))
    pairs = successors(step.regions[0], filter(control.is_stacked, spare), stacked_results)
    reused = frozendict(
        {new: old for new, old in pairs.items() if _is_alike(step.outputs[new], step.inputs[old])}
    )
    return copy.replace(step, action=ScanInPlace(reused=reused, **asdict(control))) if reused else step


def _is_alike(a: Buffer, b: Buffer) -> bool:
    return a.value.struct == b.value.struct and a.layout == b.layout and not a.value.on_host
