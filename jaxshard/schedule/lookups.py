"""Sums looked-up values across devices as integers, so that no bit changes.

A lookup in a split table is a pending sum in which one device holds each element and the others hold zeros.
Added as floats, -0.0 would become 0.0, and subnormals may be flushed. So until arithmetic touches such a sum,
it is taken over the elements' bits.
"""

from collections.abc import Iterable

from jaxshard.ir.traits import Trait
from jaxshard.schedule.steps import Buffer, Marker, Reshard, Schedule, Step


def mark_exact_sums(schedule: Schedule) -> None:
    steps = [step for step in schedule.every_step() if _has_pending(step)]
    sums: set[Buffer] = set()  # the pending buffers to which several devices may have added
    count = -1
    while count < len(sums):  # a loop's body can make a sum of what it carries
        count = len(sums)
        for step in steps:
            sums.update(buffer for buffer in _sums_made(step, sums) if buffer.layout.pending)
    for step in steps:
        if (hop := step.hop) and hop.kind in ("psum", "psum_scatter") and step.inputs[0] not in sums:
            step.action = Reshard((hop._replace(is_exact=True),))


def _has_pending(step: Step) -> bool:
    return any([buffer.layout.pending for buffer in step.inputs + step.outputs])


def _sums_made(step: Step, sums: set[Buffer]) -> Iterable[Buffer]:
    if step.regions:
        return [after for before, after in _passages(step) if before in sums]
    if isinstance(step.action, Marker | Reshard):
        return [after for before, after in zip(step.inputs, step.outputs) if before in sums]
    only_copies = step.site is not None and step.site.op.has(Trait.COPIES)
    return () if only_copies and sums.isdisjoint(step.inputs) else step.outputs


def _passages(step: Step) -> Iterable[tuple[Buffer, Buffer]]:
    """The pairs of buffers that are one array, on the way into, around and out of a loop or branch."""
    control = step.control
    assert control is not None
    carried = [step.inputs[i] for i in control.carried]
    for body in control.bodies(step.bodies):
        yield from zip(body.outputs, step.outputs)
    yield from zip(carried, step.outputs)
    for region in step.bodies:
        yield from zip(control.entering(step.inputs), region.inputs)
        yield from zip(step.outputs[: len(carried)], region.inputs[control.consts :])
