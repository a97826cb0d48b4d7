"""Small independent collectives share a launch, where packing them together costs less than the latency."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from jaxshard.cost.hardware import Machine
from jaxshard.cost.traffic import Transfer
from jaxshard.schedule.steps import Buffer, Reshard, Schedule, Step

_COPIES = 2  # merging packs the operands, and unpacks the results


def merge_collectives(schedule: Schedule, machine: Machine, saves_memory: bool) -> Schedule:
    """Steps run in waves, with a round of merged launches between two waves.

    A collective waits until the last round in which it delays no other, and takes all ready ones like
    it along. So gradients' sums gather at the end, and weights' gathers at the start.
    """
    keys = {step: key for step in schedule.steps if step.hop and (key := _key(step, machine))}
    if saves_memory:
        keys |= _in_buckets(schedule, keys)
    if len(set(keys.values())) == len(keys):
        return schedule
    before, after = _dependencies(schedule.steps)
    depth: dict[Step, int] = {}  # rounds that must still follow
    for step in reversed(schedule.steps):
        depth[step] = max([depth[later] for later in after[step]], default=0) + (step in keys)
    position = {step: i for i, step in enumerate(schedule.steps)}
    waiting = {step: len(earlier) for step, earlier in before.items()}
    ready, ordered = [step for step in schedule.steps if not waiting[step]], []
    held: dict[Hashable, list[Step]] = defaultdict(list)

    def release(step: Step) -> None:
        for later in after[step]:
            waiting[later] -= 1
            if not waiting[later]:
                ready.append(later)

    while ready:
        wave = []
        while ready:
            step = ready.pop()
            if step in keys:
                held[keys[step]].append(step)
            else:
                wave.append(step)
                release(step)
        ordered += sorted(wave, key=position.__getitem__)
        while held and not ready:
            urgent = max(held, key=lambda key: max(depth[step] for step in held[key]))
            group = sorted(held.pop(urgent), key=position.__getitem__)
            ordered.append(_merged(group, machine) if len(group) > 1 else group[0])
            for step in group:
                release(step)
    return schedule.with_steps(ordered)


def _in_buckets(schedule: Schedule, keys: dict[Step, Hashable]) -> dict[Step, Hashable]:
    """Keys by which a scatter shares its launch only with those whose sums are made at about the same time.

    Each sum is held whole until the launch. Together they may take as much as the schedule's largest buffer.
    """
    made = [buffer for step in schedule.steps for buffer in step.outputs]
    room = max((buffer.nbytes for buffer in made), default=0)
    scatters = {step.inputs[0]: step for step in keys if step.name == "psum_scatter"}
    bucketed: dict[Step, Hashable] = {}
    bucket = held = 0
    for buffer in filter(scatters.__contains__, made):
        if held + buffer.nbytes > room:
            bucket, held = bucket + 1, 0
        held += buffer.nbytes
        bucketed[scatters[buffer]] = keys[scatters[buffer]], bucket
    return bucketed


def _dependencies(steps: Sequence[Step]) -> tuple[dict[Step, list[Step]], dict[Step, list[Step]]]:
    makers: dict[Buffer, Step] = {}
    before, after, effects = {}, defaultdict(list), []  # type: ignore[var-annotated]
    for step in steps:
        before[step] = [makers[buffer] for buffer in step.inputs if buffer in makers]
        if step.has_effects:
            before[step] += effects[-1:]
            effects.append(step)
        for earlier in before[step]:
            after[earlier].append(step)
        for buffer in step.outputs:
            makers[buffer] = step
    return before, after


def _key(step: Step, machine: Machine) -> Hashable:
    """Equal for collectives that can share a launch; None where copying would cost more than a launch."""
    hop, dtype = step.hop, step.inputs[0].value.dtype
    if hop is None or not step.transfers or hop.kind == "ppermute" or not isinstance(dtype, np.dtype):
        return None
    if step.inputs[0].value.on_host:
        return None
    copying = _COPIES * max(step.inputs[0].nbytes, step.outputs[0].nbytes) / machine.memory_bandwidth
    return (hop.kind, hop.axes, hop.is_exact, dtype) if copying < machine.latency(hop.axes) else None


def _merged(group: list[Step], machine: Machine) -> Step:
    hops: list[Any] = [step.hop for step in group]
    kind, axes, outputs = hops[0].kind, hops[0].axes, tuple(step.outputs[0] for step in group)
    largest = max(group, key=lambda step: step.transfers[0].bytes)
    return Step(
        kind,
        Reshard(tuple(hops)),
        tuple(step.inputs[0] for step in group),
        outputs,
        largest.source,
        seconds=sum(step.seconds for step in group) - (len(group) - 1) * machine.latency(axes),
        transfers=(Transfer(kind, axes, sum(step.transfers[0].bytes for step in group)),),
        reason=f"{largest.reason}, and {len(group) - 1} more",
    )
