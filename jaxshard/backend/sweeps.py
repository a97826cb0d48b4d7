"""Runs a stencil's loop two trips at a time.

A sweep reads its neighbours' old values, so it cannot write where it reads, and XLA copies the carried
array in every trip. Of two sweeps in one trip, the second writes back into the carried array's buffer.
"""

import copy

from jaxshard.ir.regions import Scan
from jaxshard.ir.traits import Trait
from jaxshard.rules.rule import Work
from jaxshard.schedule.steps import Marker, Schedule, Step

_LEAST_TRIPS = 4


def paired_sweeps(schedule: Schedule) -> Schedule:
    return schedule.with_steps([(step.bodies and _paired(step)) or step for step in schedule.steps])


def _paired(step: Step) -> Step | None:
    scan, body = step.action, step.bodies[0]
    if not isinstance(scan, Scan) or scan.length < _LEAST_TRIPS or scan.unroll != 1 or not _is_sweep(body):
        return None
    # Fused into the second sweep, the first would be computed again for each neighbour.
    results = tuple(map(copy.copy, body.outputs))
    barrier = Step("optimization_barrier", Marker.BARRIER, body.outputs, results, step.source, Work.VIEW)
    apart = Schedule(body.inputs, (*body.steps, barrier), results)
    return copy.replace(step, action=copy.replace(scan, unroll=2), bodies=(apart,))


def _is_sweep(body: Schedule) -> bool:
    """Beside a product or an inner loop the copy is nothing, and compiling the body twice would not pay."""
    is_light = all(step.hop or step.work is not Work.KERNEL for step in body.steps)
    return is_light and any(step.site and step.site.op.has(Trait.READS_NEIGHBOURS) for step in body.steps)
