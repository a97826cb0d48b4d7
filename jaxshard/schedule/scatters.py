"""Scatters each pending sum as soon as it is made, in a schedule that must save memory.

A device's part of a pending sum is as large as the whole sum. A gradient is made in the backward pass and
first read by the optimizer. If it were scattered only there, every device would hold all gradients whole.
"""

from collections import Counter, defaultdict

from jaxshard.schedule.steps import Buffer, Reshard, Schedule, Step


def scatter_early(schedule: Schedule) -> Schedule:
    """Moves each such reshard up to the step that makes the last of its operands."""
    readers = Counter([*(buffer for step in schedule.steps for buffer in step.inputs), *schedule.outputs])
    made_at: dict[Buffer, int] = {}
    at: dict[int, list[Step]] = defaultdict(list)
    for position, step in enumerate(schedule.steps):
        if _shrinks_sums(step) and any(readers[buffer] == 1 for buffer in step.inputs):
            position = max(made_at.get(buffer, 0) for buffer in step.inputs)
        at[position].append(step)
        made_at.update(dict.fromkeys(step.outputs, position))
    return schedule.with_steps(step for position in sorted(at) for step in at[position])


def _shrinks_sums(step: Step) -> bool:
    """Or at least does not enlarge them: on several axes, other hops may come before the scatter."""
    return isinstance(step.action, Reshard) and all(
        before.layout.pending and after.nbytes <= before.nbytes
        for before, after in zip(step.inputs, step.outputs)
    )
