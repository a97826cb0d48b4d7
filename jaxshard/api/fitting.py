"""Holds a plan to the memory limit by XLA's own figure, which a prediction can miss."""

from collections.abc import Callable
from typing import Any

from jaxshard.api.planned import Planned
from jaxshard.api.searching import tightened

_REPLANS = 3  # with the layouts of arguments and results kept, and then as many without


def fitted(first: Planned, limit: int, compiled: Callable[[Planned], Any]) -> Planned:
    """`first`, or a tighter plan. State may already lie in its layouts, so those change only if they must."""
    task, peak_of = first.task, lambda planned: compiled_peak(compiled(planned))
    if (needed := peak_of(first)) <= limit:
        return first
    if task.options.plan is not None:
        raise task.over_the_limit(first.compilation, needed, limit)
    for keeps_layouts in (True, False):
        planned, actual = first, needed
        for attempt in range(1, _REPLANS + 1):
            aim = planned.compilation.usage.peak * min(limit / actual, 0.95**attempt)
            planned = tightened(planned, aim, keeps_layouts)
            if (actual := peak_of(planned)) <= limit:
                return planned
            if planned.compilation.usage.peak > aim:
                break
    # This last plan does not depend on the limit, so the figure in the error is one that works.
    smallest = tightened(first, 1, keeps_layouts=False)
    if (actual := peak_of(smallest)) <= limit:
        return smallest
    raise task.over_the_limit(smallest.compilation, max(actual, smallest.compilation.usage.peak), limit)


def compiled_peak(compiled: Any) -> int:
    """Arguments, results and temporaries on one device, with donated buffers counted once."""
    sizes = compiled.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
    return held - sizes.alias_size_in_bytes
