"""From decisions to the list of local operations and collectives, and the passes that improve it."""

import dataclasses
from collections.abc import Callable, Iterable

from jaxshard.backend.cpu import respelled
from jaxshard.backend.sweeps import paired_sweeps
from jaxshard.cost.hardware import Machine
from jaxshard.schedule.donation import carrying_stacks
from jaxshard.schedule.merge import merge_collectives
from jaxshard.schedule.overlap import Overlapper
from jaxshard.schedule.steps import Schedule


def improve(schedule: Schedule, machine: Machine, exchange_groups: int | None) -> Schedule:
    if exchange_groups != 1 and (machine.overlaps or exchange_groups):
        overlapper = Overlapper(machine, exchange_groups)
        schedule = everywhere(schedule, overlapper)
        overlapper.check()
    return everywhere(schedule, lambda region: merge_collectives(region, machine))


def tuned_for_xla(schedule: Schedule, machine: Machine, in_place: Iterable[int], is_on_cpu: bool) -> Schedule:
    """The same steps, spelled so that XLA copies less. The `in_place` arguments may be overwritten."""
    schedule = everywhere(carrying_stacks(schedule, in_place), paired_sweeps)
    return everywhere(schedule, lambda region: respelled(region, machine)) if is_on_cpu else schedule


def everywhere(schedule: Schedule, change: Callable[[Schedule], Schedule]) -> Schedule:
    """Applies a pass to the bodies of loops and branches, then to the schedule itself."""
    steps = [
        dataclasses.replace(step, bodies=tuple(everywhere(body, change) for body in step.bodies))
        if step.bodies
        else step
        for step in schedule.steps
    ]
    return change(Schedule(schedule.inputs, tuple(steps), schedule.outputs))
