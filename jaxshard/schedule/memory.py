"""Predicts what one device holds, by a liveness walk that counts only what XLA really stores."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from jaxshard.rules.rule import Work
from jaxshard.schedule.steps import Buffer, Schedule, Step


class Life(NamedTuple):
    buffer: Buffer
    born: int  # step numbers; -1 for an argument
    dies: int


class Usage(NamedTuple):
    by_step: np.ndarray  # bytes
    lives: list[Life]

    @property
    def peak(self) -> int:
        return int(self.by_step.max())

    def at_peak(self) -> list[Life]:
        """Largest first."""
        step = int(self.by_step.argmax())
        return sorted(
            (life for life in self.lives if life.born <= step <= life.dies),
            key=lambda life: -life.buffer.nbytes,
        )


def usage(schedule: Schedule, in_place: Collection[int], counts_arguments: bool = True) -> Usage:
    """`in_place` names the results that are written into an argument's buffer, and so are counted once."""
    steps, end = schedule.steps, len(schedule.steps)
    readers: dict[Buffer, list[Step]] = defaultdict(list)
    for step in steps:
        for buffer in step.inputs:
            readers[buffer].append(step)
    results = set(schedule.outputs)
    free = {schedule.outputs[i] for i in in_place}
    last = dict.fromkeys(results, end)
    lives, extra = [], np.zeros(end + 2)
    runs_at = {}
    for number in range(end - 1, -1, -1):
        step = steps[number]
        is_stored = step.work is not Work.VIEW or not results.isdisjoint(step.outputs)
        if step.work is Work.FUSED and results.isdisjoint(step.outputs):
            is_stored = any(_must_be_stored(readers[buffer], readers) for buffer in step.outputs)
        elif step.work is Work.VIEW and step.name in ("broadcast_in_dim", "iota"):
            is_stored |= any(r.work in (Work.KERNEL, Work.UPDATE) for r in readers[step.outputs[0]])
        dies = max([last.get(buffer, number) for buffer in step.outputs], default=number)
        # What is not stored is computed where it is read, so its operands live as long.
        runs_at[step] = number if is_stored else dies
        for buffer in step.inputs:
            last[buffer] = max(last.get(buffer, 0), runs_at[step])
        if is_stored:
            overwrites = (
                step.work in (Work.UPDATE, Work.FUSED) and last[step.inputs[0]] == number
                if step.inputs
                else False
            )
            for buffer in step.outputs:
                if buffer not in free:
                    lives.append(Life(buffer, number + overwrites, last.get(buffer, number)))
            if step.work is Work.UPDATE and step.outputs[0] in free:
                free.add(step.inputs[0])
        if step.bodies:
            carried = range(len(step.bodies[-1].outputs))
            extra[number] = max(usage(body, carried[: len(body.outputs)], False).peak for body in step.bodies)
            free.update(old for old, new in _carries(step) if last[old] == number and new in free)
    if counts_arguments:
        lives += [Life(buffer, -1, end) for buffer in schedule.inputs]
    lives += [
        Life(buffer, -1, end)
        for buffer in last
        if buffer.value.constant is not None and not buffer.layout.split_axes
    ]
    change = np.zeros(end + 2)
    sizes = [life.buffer.nbytes for life in lives]
    np.add.at(change, [max(life.born, 0) for life in lives], sizes)
    np.subtract.at(change, [life.dies + 1 for life in lives], sizes)
    return Usage((change.cumsum() + extra)[: end + 1], lives)


def _must_be_stored(direct: list[Step], readers: dict[Buffer, list[Step]]) -> bool:
    """Fusion ends at a kernel's operands, and at a value that several steps read."""
    while len(direct) == 1 and direct[0].work is Work.VIEW and len(direct[0].outputs) == 1:
        direct = readers[direct[0].outputs[0]]
    return len(direct) > 1 or any(step.work not in (Work.FUSED, Work.REDUCTION) for step in direct)


def _carries(step: Step) -> list[tuple[Buffer, Buffer]]:
    return [
        (old, new)
        for old in step.inputs
        for new in step.outputs
        if (old.shape, old.layout) == (new.shape, new.layout)
    ]
