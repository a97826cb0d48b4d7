"""Other spellings of a device's own operations, which XLA's CPU compiler runs or compiles faster."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from jaxshard.backend.cpu import pieces, transposes
from jaxshard.backend.cpu.bags import bags_in_blocks
from jaxshard.cost.hardware import Machine
from jaxshard.schedule.merge import SharedLaunch
from jaxshard.schedule.steps import Schedule, Step


def respelled(schedule: Schedule, machine: Machine) -> Schedule:
    schedule = bags_in_blocks(schedule, machine)
    fusible = {buffer for step in schedule.steps if step.name != "dot_general" for buffer in step.inputs}

    def spelling(step: Step) -> Callable[..., Sequence[Any]] | None:
        """It takes the operation itself, then the operation's operands and parameters."""
        if step.name == "transpose":
            return functools.partial(transposes.transpose, is_fusible=step.outputs[0] in fusible)
        return {"dot_general": transposes.multiply, "unstack": pieces.unstack}.get(step.name)

    def changed(step: Step) -> Step:
        if isinstance(step.run, SharedLaunch):
            return dataclasses.replace(step, run=dataclasses.replace(step.run, split=pieces.split))
        site, faster = step.site, spelling(step)
        if site is None or faster is None or step.run is not site:  # a blockwise step cuts its own operands
            return step
        op = dataclasses.replace(site.op, apply=functools.partial(faster, site.op))
        return dataclasses.replace(step, run=dataclasses.replace(site, op=op))

    return dataclasses.replace(schedule, steps=tuple(map(changed, schedule.steps)))
