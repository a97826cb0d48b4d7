"""Turns a region into one step, whose body is the work on one block, and prices it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxshard.collectives.blocks import Passage, added, block_of, run_in_blocks, step_order, with_block
from jaxshard.collectives.rounds import resized
from jaxshard.collectives.routes import COPIES, LOCAL_SHARE
from jaxshard.cost.traffic import Transfer
from jaxshard.ir.layout import WHOLE, Layout
from jaxshard.ir.program import Value
from jaxshard.ir.source import Source
from jaxshard.rules.rule import Work
from jaxshard.schedule.regions import Region, is_heavy
from jaxshard.schedule.steps import Buffer, Schedule, Step


def blockwise(region: Region, is_read_outside: Callable[[Buffer], bool]) -> Step:
    machine, groups = region.cutter.machine, region.cutter.count
    devices = machine.grid.count(region.axes)
    states = {step.outputs[0]: _passage(step).joined_dim for step in region.arrivals}
    stripes = dict.fromkeys(states, 1)
    for step, cut in region.cuts.items():
        states.update(zip(step.outputs, cut.states[len(step.inputs) :]))
        stripes.update(dict.fromkeys(step.outputs, cut.stripes[1]))
    kept = {buffer: state for buffer, state in states.items() if is_read_outside(buffer)}
    shared = list(dict.fromkeys(b for step in region.cuts for b in step.inputs if b not in states))
    arrivals, departures = (list(map(_passage, steps)) for steps in (region.arrivals, region.departures))

    def run(body: Callable[..., Sequence[Any]], *shards: Any) -> list[Any]:
        def work(so_far: Any, number: Any, blocks: list[Any]) -> tuple[Any, Sequence[Any]]:
            made = body(number, *blocks, *shards[len(arrivals) :])
            so_far = [
                added(whole, block) if dim < 0 else with_block(whole, block, number, groups, dim, stripes[b])
                for whole, block, (b, dim) in zip(so_far or [None] * len(kept), made, kept.items())
            ]
            return so_far, list(zip(made[len(kept) :], departures))

        padded = [
            x if dim is None else resized(x, devices * step.outputs[0].shape[dim], dim)
            for x, step, (dim, _) in zip(shards, region.arrivals, arrivals)
        ]
        wholes, results = run_in_blocks(work, padded, arrivals, region.axes, groups)
        return [x if x.dtype == b.value.dtype else x.astype(b.value.dtype) for x, b in zip(wholes, kept)] + [
            x if dim is None else resized(x, step.outputs[0].shape[dim], dim)
            for x, step, (_, dim) in zip(results, region.departures, departures)
        ]

    body = _body(region, states, shared, [*kept, *(step.inputs[0] for step in region.departures)])
    copied: float = sum(buffer.nbytes * (2 * groups if state < 0 else 2) for buffer, state in kept.items())
    collectives = region.arrivals + region.departures
    copied += sum(COPIES.get(step.name, 0) * step.outputs[0].nbytes for step in collectives)
    transfers, stages = _transfers(region)
    hiding = sum(step.seconds for step in body.steps if not step.transfers) if machine.overlaps else 0.0
    beside = [0.0, *[hiding] * groups, 0.0]
    waiting = sum(max(sum(stage) - work_seconds, 0) for stage, work_seconds in zip(stages, beside))
    return Step(
        "blockwise",
        run,
        (*(step.inputs[0] for step in region.arrivals), *shared),
        (*kept, *(step.outputs[0] for step in region.departures)),
        collectives[0].source,
        seconds=waiting + copied / machine.memory_bandwidth,
        transfers=transfers,
        reason=_reason(region),
        bodies=(body,),
        trips=groups,
        stages=stages,
    )


def _passage(step: Step) -> Any:
    assert step.hop is not None
    return Passage(
        None if step.name == "all_gather" else step.hop.split_dim,
        None if step.name == "psum_scatter" else step.hop.joined_dim,
    )


def _body(region: Region, states: dict[Buffer, int], shared: list[Buffer], results: list[Buffer]) -> Schedule:
    """Takes the block's number, a block of each arrival, and what the region reads from outside."""
    cutter, steps = region.cutter, []
    number = Buffer(Value((), np.dtype(np.int32)), Layout.whole(0), ())
    blocks = {buffer: cutter.block(buffer, states.get(buffer, WHOLE)) for buffer in (*states, *shared)}
    made = lambda buffers: tuple(blocks[buffer] for buffer in buffers)

    def operand(buffer: Buffer, dim: int, stripes: int, source: Source) -> Buffer:
        if buffer in states or dim == WHOLE:
            return blocks[buffer]
        block = cutter.block(buffer, dim)
        run = lambda number, x: [block_of(x, number, cutter.count, dim, stripes)]
        seconds = LOCAL_SHARE * block.nbytes / cutter.machine.memory_bandwidth
        steps.append(Step("slice", run, (number, blocks[buffer]), (block,), source, Work.FUSED, seconds))
        return block

    for step, cut in region.cuts.items():
        operands = [operand(*case, cut.stripes[0], step.source) for case in zip(step.inputs, cut.states)]
        steps.append(
            dataclasses.replace(
                step,
                run=cut.run,
                inputs=(number, *operands),
                outputs=made(step.outputs),
                seconds=cut.seconds,
                transfers=tuple(t._replace(bytes=t.bytes // cutter.count) for t in step.transfers),
                hop=None,
            )
        )
    inputs = (number, *made(step.outputs[0] for step in region.arrivals), *made(shared))
    return Schedule(inputs, tuple(steps), made(results))


def _transfers(region: Region) -> tuple[tuple[Transfer, ...], tuple[tuple[float, float], ...]]:
    """The `ppermute`s in the order of `run_in_blocks`, and the seconds of each stage's, in and out."""
    machine, groups = region.cutter.machine, region.cutter.count
    devices, axes = machine.grid.count(region.axes), machine.grid.in_order(region.axes)

    def pieces(collectives: list[Step], steps: list[int]) -> list[Transfer]:
        return [
            Transfer("ppermute", axes, collective.transfers[0].bytes // (devices - 1))
            for step in steps
            for collective in collectives
            for _ in range(devices // groups - (step == 0))
        ]

    order = step_order(groups, bool(region.arrivals))
    seconds = lambda moved: sum(machine.transfer_seconds(axes, transfer.bytes) for transfer in moved)
    transfers, stages = [], []
    for i in range(-1, groups + 1):  # before the first block's work, beside each, and after the last
        coming = pieces(region.arrivals, order[i + 1 : i + 2])
        going = pieces(region.departures, order[i - 1 : i] if i > 0 else [])
        transfers += coming + going
        stages.append((seconds(coming), seconds(going)))
    return tuple(transfers), tuple(stages)


def _reason(region: Region) -> str:
    collectives = region.arrivals + region.departures
    style = "pairwise exchange" if collectives[0].name == "all_to_all" else "ring"
    work = next((step.name for step in region.cuts if is_heavy(step)), "the work between")
    moves = ", ".join(f"{step.inputs[0]} to {step.outputs[0]}" for step in collectives)
    return f"{style} in {region.cutter.count} steps beside {work}: {moves}"
