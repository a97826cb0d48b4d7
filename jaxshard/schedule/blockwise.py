"""Turns a segment into one step, whose body is the work on one block, and prices it."""

from collections.abc import Callable
from typing import Any

from jaxshard.collectives.blocks import Passage, step_order
from jaxshard.cost.prices import COPIES
from jaxshard.cost.traffic import Transfer
from jaxshard.schedule.segments import Segment, is_heavy
from jaxshard.schedule.steps import Blockwise, Buffer, Step


def blockwise(segment: Segment, is_read_outside: Callable[[Buffer], bool]) -> Step:
    machine, groups = segment.cutter.machine, segment.cutter.count
    arriving = {step.outputs[0]: _passage(step).joined_dim for step in segment.arrivals}
    made = {buffer: (dim, 1) for buffer, dim in arriving.items()}  # with the cut dimension and its stripes
    for step, cut in segment.cuts.items():
        made |= {
            buffer: (dim, cut.stripes[1]) for buffer, dim in zip(step.outputs, cut.states[len(step.inputs) :])
        }
    kept = {buffer: cut for buffer, cut in made.items() if is_read_outside(buffer)}
    shared = list(dict.fromkeys(b for step in segment.cuts for b in step.inputs if b not in made))
    leaving = [step.inputs[0] for step in segment.departures]
    body = segment.cutter.body(segment.cuts, arriving, shared, [*kept, *leaving])

    copied: float = sum(buffer.nbytes * (2 * groups if dim < 0 else 2) for buffer, (dim, _) in kept.items())
    collectives = segment.arrivals + segment.departures
    copied += sum(COPIES.get(step.name, 0) * step.outputs[0].nbytes for step in collectives)
    transfers, stages = _transfers(segment)
    hiding = sum(step.seconds for step in body.steps if not step.transfers) if machine.overlaps else 0.0
    beside = [0.0, *[hiding] * groups, 0.0]
    waiting = sum(max(sum(stage) - work_seconds, 0) for stage, work_seconds in zip(stages, beside))
    arrivals, departures = (tuple(map(_passage, steps)) for steps in (segment.arrivals, segment.departures))
    return Step(
        "blockwise",
        Blockwise(segment.axes, groups, arrivals, departures, tuple(kept.values()), stages),
        (*(step.inputs[0] for step in segment.arrivals), *shared),
        (*kept, *(step.outputs[0] for step in segment.departures)),
        collectives[0].source,
        seconds=waiting + copied / machine.memory_bandwidth,
        transfers=transfers,
        reason=_reason(segment),
        bodies=(body,),
    )


def _passage(step: Step) -> Any:
    assert step.hop is not None
    return Passage(
        None if step.name == "all_gather" else step.hop.split_dim,
        None if step.name == "psum_scatter" else step.hop.joined_dim,
    )


def _transfers(segment: Segment) -> tuple[tuple[Transfer, ...], tuple[tuple[float, float], ...]]:
    """The `ppermute`s in the order of `run_in_blocks`, and the seconds of each stage's, in and out."""
    machine, groups = segment.cutter.machine, segment.cutter.count
    devices, axes = machine.grid.count(segment.axes), machine.grid.in_order(segment.axes)

    def pieces(collectives: list[Step], steps: list[int]) -> list[Transfer]:
        return [
            Transfer("ppermute", axes, collective.transfers[0].bytes // (devices - 1))
            for step in steps
            for collective in collectives
            for _ in range(devices // groups - (step == 0))
        ]

    order = step_order(groups, bool(segment.arrivals))
    seconds = lambda moved: sum(machine.transfer_seconds(axes, transfer.bytes) for transfer in moved)
    transfers, stages = [], []
    for i in range(-1, groups + 1):  # before the first block's work, beside each, and after the last
        coming = pieces(segment.arrivals, order[i + 1 : i + 2])
        going = pieces(segment.departures, order[i - 1 : i] if i > 0 else [])
        transfers += coming + going
        stages.append((seconds(coming), seconds(going)))
    return tuple(transfers), tuple(stages)


def _reason(segment: Segment) -> str:
    collectives = segment.arrivals + segment.departures
    style = "pairwise exchange" if collectives[0].name == "all_to_all" else "ring"
    work = next((step.name for step in segment.cuts if is_heavy(step)), "the work between")
    moves = ", ".join(f"{step.inputs[0]} to {step.outputs[0]}" for step in collectives)
    return f"{style} in {segment.cutter.count} steps beside {work}: {moves}"
