"""Which results take over the buffer of a donated argument."""

from jaxshard.schedule.steps import Schedule
from jaxshard.search.problem import Boundary


def written_in_place(schedule: Schedule, boundary: Boundary) -> dict[int, int]:
    """Result -> the donated argument that it replaces, where both lie alike."""
    return {
        result: argument
        for result, argument in boundary.successors.items()
        if argument in boundary.donated
        and schedule.inputs[argument].layout == schedule.outputs[result].layout
        and schedule.inputs[argument].value.on_host == schedule.outputs[result].value.on_host
    }
