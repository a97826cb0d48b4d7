"""Predicts what one device holds, by a liveness walk that counts only what XLA really stores."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from jaxshard.rules.maps import Map
from jaxshard.rules.rule import Work
from jaxshard.schedule.steps import Buffer, Schedule, Step

type Readers = dict[Buffer, list[Step]]


class Life(NamedTuple):
    buffer: Buffer
    born: int  # step numbers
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
        alive = [
            life for life in self.lives if life.born <= step <= life.dies and not life.buffer.value.on_host
        ]
        return sorted(alive, key=lambda life: -life.buffer.nbytes)


def usage(schedule: Schedule, in_place: Collection[int], counts_arguments: bool = True) -> Usage:
    """`in_place` names the results that are written into an argument's buffer, and so are counted once."""
    end, results = len(schedule.steps), set(schedule.outputs)
    readers: Readers = defaultdict(list)
    for step in schedule.steps:
        for buffer in step.inputs:
            readers[buffer].append(step)
    counted = {schedule.outputs[i] for i in in_place}  # as part of another buffer
    last, lives, scratch = dict.fromkeys(results, end), [], np.zeros(end + 1)
    for number, step in reversed(list(enumerate(schedule.steps))):
        is_stored = not results.isdisjoint(step.outputs) or _is_stored(step, readers)
        # What is not stored is computed where it is read, so its operands live as long.
        runs_at = (
            number if is_stored else max([last.get(buffer, 0) for buffer in step.outputs], default=number)
        )
        for buffer in step.inputs:
            last[buffer] = max(last.get(buffer, 0), runs_at)
        if step.bodies or step.transfers:
            scratch[number] = _scratch(step)
        if step.name == "reshape" and step.outputs[0] in counted:
            counted.update(step.inputs)
        if is_stored:
            reused = {new: old for old, new in _overwritten(step) if last[old] == number}
            counted.update(
                old for new, old in reused.items() if new in counted and step.work is not Work.FUSED
            )
            lives += [
                Life(b, number + (b in reused), last.get(b, number)) for b in step.outputs if b not in counted
            ]
    constants = [b for b in last if b.value.constant is not None and not b.layout.split_axes]
    lives += [Life(buffer, 0, end) for buffer in (*constants, *(schedule.inputs if counts_arguments else ()))]
    sizes = [life.buffer.device_bytes for life in lives]
    total_at = lambda steps: np.bincount(np.array(steps, int), sizes, end + 2)
    change = total_at([life.born for life in lives]) - total_at([life.dies + 1 for life in lives])
    return Usage(change.cumsum()[:-1] + scratch, lives)


def _is_stored(step: Step, readers: Readers) -> bool:
    """Fusion ends at a kernel's operands, and at a value that several steps read and is dear to repeat."""
    if step.work not in (Work.FUSED, Work.VIEW):
        return True
    if step.work is Work.VIEW and step.name not in ("broadcast_in_dim", "iota"):
        return False
    for buffer in step.outputs:
        direct = readers[buffer]
        while len(direct) == 1 and direct[0].work is Work.VIEW and len(direct[0].outputs) == 1:
            direct = readers[direct[0].outputs[0]]
        if any(reader.work in (Work.KERNEL, Work.UPDATE, Work.OFFLOAD) for reader in direct):
            return True
        if step.work is Work.FUSED and len(direct) > (2 if _is_repeated(step) else 1):
            return True
    return False


def _is_repeated(step: Step) -> bool:
    """XLA repeats cheap arithmetic on one array in each of a few readers."""
    result = step.outputs[0]
    is_cheap = step.site is None or step.site.rule.flops <= result.value.size
    return is_cheap and sum(buffer.shape == result.shape for buffer in set(step.inputs)) < 2


def _overwritten(step: Step) -> list[tuple[Buffer, Buffer]]:
    """The operands that results can replace where they lie, if nothing reads them later."""
    if step.work in (Work.UPDATE, Work.FUSED):
        return list(zip(step.inputs[:1], step.outputs))
    replaced = step.control.replaced if step.control else {}
    return [(step.inputs[operand], step.outputs[result]) for result, operand in replaced.items()]


def _scratch(step: Step) -> int:
    """What a step holds while it runs, beside its operands and results."""
    if (
        isinstance(step.action, Map) and step.trips == 1
    ):  # inlined, so its totals take no room until they are made
        return max(usage(step.bodies[0], (), False).peak - sum(buffer.nbytes for buffer in step.outputs), 0)
    if step.hop and step.inputs[0].value.on_host:
        return step.inputs[0].nbytes + step.outputs[0].nbytes
    if step.bodies:
        return max(usage(body, range(len(body.outputs)), False).peak for body in step.bodies)
    joins_pieces = step.hop is None or step.hop.kind == "all_to_all"
    return max((buffer.nbytes for buffer in step.inputs), default=0) if joins_pieces else 0
