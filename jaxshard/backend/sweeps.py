"""Runs a stencil's loop two trips at a time.

A sweep reads its neighbours' old values, so it cannot write where it reads, and XLA copies the carried
array in every trip. Of two sweeps in one trip, the second writes back into the carried array's buffer.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from jaxshard.ir.regions import Region
from jaxshard.rules.rule import Work
from jaxshard.schedule.steps import Schedule, Step

_READS_NEIGHBOURS = {"shifts", "slices", "splice", "pad"}
_LEAST_TRIPS = 4


def paired_sweeps(schedule: Schedule) -> Schedule:
    if jax.__version_info__ < (0, 11):  # its compiler drops the barrier too soon, and holds three fields
        return schedule
    steps = tuple(_paired(step) if _is_sweep(step) else step for step in schedule.steps)
    return dataclasses.replace(schedule, steps=steps)


def _is_sweep(step: Step) -> bool:
    """Beside a product or an inner loop the copy is nothing, and compiling the body twice would not pay."""
    if step.name != "scan" or step.trips < _LEAST_TRIPS or step.run.keywords["unroll"] != 1:  # type: ignore[attr-defined]
        return False
    inner = step.bodies[0].steps
    is_light = all(other.hop or other.work is not Work.KERNEL for other in inner)
    return is_light and any(other.name in _READS_NEIGHBOURS for other in inner)


def _paired(step: Step) -> Step:
    def run(body: Region, *shards: Any) -> Sequence[Any]:
        # Fused into the second sweep, the first would be computed again for each neighbour.
        apart = lambda *operands: lax.optimization_barrier(body(*operands))
        return step.run(apart, *shards, unroll=2)

    return dataclasses.replace(step, run=run)
