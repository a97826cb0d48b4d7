"""Which results take over the buffer of a donated argument."""

from __future__ import annotations

from jaxshard.problem import Boundary
from jaxshard.schedule.steps import Schedule


def written_in_place(schedule: Schedule, boundary: Boundary) -> dict[int, int]:
    """Result -> the donated argument that it replaces, where both lie alike."""
    return {
        result: argument
        for result, argument in boundary.successors.items()
        if argument in boundary.donated
        and schedule.inputs[argument].layout == schedule.outputs[result].layout
    }
