"""Finds, from its rule, the dimensions along which a step can run one block at a time.

The blocks are treated as one more mesh axis, whose index is time. So a step can be cut exactly where its
rule could split it with no exchange, and the same rule gives the blocks' shapes and cost.

Gathering the cut dimension over another mesh axis leaves a block in several *stripes*, one from each
device. A step can take those if its rule could split it that much finer, and never asks for a position.
"""

import copy
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxshard.collectives.routes import hop_seconds
from jaxshard.cost.hardware import Machine
from jaxshard.cost.prices import LOCAL_SHARE
from jaxshard.cost.traffic import trace_on_shards, transfers_in
from jaxshard.ir.layout import PENDING, WHOLE, Grid, Layout
from jaxshard.ir.program import Value
from jaxshard.rules.choices import Choices
from jaxshard.rules.rule import Work
from jaxshard.rules.site import BLOCKS, BlockSite, Site
from jaxshard.schedule.steps import Action, Buffer, Marker, OnBlock, Schedule, Step, TakeBlock


class Cut(NamedTuple):
    states: tuple[int, ...]  # of each operand and result: a dimension, WHOLE, or PENDING for a sum
    action: Action  # on one block
    seconds: float  # for one block
    stripes: tuple[int, int] = (1, 1)  # in the operands' blocks, and in the results'
    needs_position: bool = False


class Cutter:
    """With `adds`, a step may add each block's part to its first operand, whose state is then PENDING."""

    def __init__(self, machine: Machine, count: int, adds: bool = False) -> None:
        self.machine, self.count = machine, count
        self._site_cuts = functools.cache(lambda site, count: list(_site_cuts(site, count, machine, adds)))

    def cut(self, step: Step, dims: dict[int, int], stripes: int = 1) -> Cut | None:
        """The cut with these dimensions for some of the operands and results, by position."""
        buffers, grid = step.inputs + step.outputs, self.machine.grid
        for cut in self._cuts(step, next(iter(dims.values())), stripes):
            counts = [cut.stripes[i >= len(step.inputs)] * self.count for i in range(len(buffers))]
            if all(cut.states[i] == dim for i, dim in dims.items()) and all(
                buffer.value.shape[dim] % (count * grid.count(buffer.layout.dims[dim])) == 0
                for buffer, dim, count in zip(buffers, cut.states, counts)
                if dim >= 0
            ):
                return cut
        return None

    def block(self, buffer: Buffer, state: int) -> Buffer:
        shape = tuple(size // self.count if d == state else size for d, size in enumerate(buffer.value.shape))
        return Buffer.of(Value(shape, buffer.value.dtype), buffer.layout, self.machine.grid)

    def body(
        self,
        cuts: Mapping[Step, Cut],
        arriving: Mapping[Buffer, int],
        shared: Sequence[Buffer],
        results: Sequence[Buffer],
    ) -> Schedule:
        """The work on one block. It takes a block of each `arriving` buffer, the `shared`, and a number."""
        number, steps = Buffer(Value((), np.dtype(np.int32)), Layout.whole(0), ()), []
        blocks = {buffer: self.block(buffer, state) for buffer, state in arriving.items()}
        wholes = {buffer: self.block(buffer, WHOLE) for buffer in shared}

        def operand(buffer: Buffer, dim: int, step: Step) -> Buffer:
            if buffer in blocks or dim < 0:
                return blocks.get(buffer) or wholes[buffer]
            block, take = self.block(buffer, dim), TakeBlock(self.count, dim, cuts[step].stripes[0])
            seconds = LOCAL_SHARE * block.nbytes / self.machine.memory_bandwidth
            steps.append(
                Step("slice", take, (wholes[buffer], number), (block,), step.source, Work.FUSED, seconds)
            )
            return block

        for step, cut in cuts.items():
            inputs = [operand(buffer, dim, step) for buffer, dim in zip(step.inputs, cut.states)]
            outputs = tuple(map(self.block, step.outputs, cut.states[len(inputs) :]))
            blocks.update(zip(step.outputs, outputs))
            transfers = tuple(each._replace(bytes=each.bytes // self.count) for each in step.transfers)
            inputs += [number] * isinstance(cut.action, OnBlock)
            changes: Any = {"action": cut.action, "seconds": cut.seconds, "transfers": transfers}
            steps.append(copy.replace(step, inputs=tuple(inputs), outputs=outputs, **changes))
        arguments = (*(blocks[buffer] for buffer in arriving), *wholes.values(), number)
        return Schedule(arguments, tuple(steps), tuple(blocks[buffer] for buffer in results))

    def _cuts(self, step: Step, dim: int, stripes: int) -> list[Cut]:
        if any(buffer.value.on_host for buffer in step.inputs + step.outputs):
            return []
        if isinstance(step.action, Site) and not step.transfers:
            cuts = self._site_cuts(step.action, self.count)
            if stripes == 1:
                return cuts
            finer = [
                c.states for c in self._site_cuts(step.action, self.count * stripes) if not c.needs_position
            ]
            return [cut._replace(stripes=(stripes, stripes)) for cut in cuts if cut.states in finer]
        if step.action is Marker.PIN:
            return [Cut((dim, dim), step.action, 0.0, (stripes, stripes))]
        if (hop := step.hop) is None:
            return []
        grid, before, after = self.machine.grid, hop.before.dims[dim], hop.after.dims[dim]
        stripes_after, left_over = divmod(stripes * grid.count(before), grid.count(after))
        if left_over or (hop.kind == "ppermute" and before != after):
            return []
        value = self.block(step.inputs[0], dim).value
        seconds = hop_seconds(hop, value.shape, value.dtype.itemsize, self.machine)
        return [Cut((dim, dim), step.action, seconds, (stripes, stripes_after))]


def _site_cuts(site: Site, count: int, machine: Machine, adds: bool) -> Iterator[Cut]:
    grid, operands = Grid((*site.grid.names, BLOCKS), (*site.grid.sizes, count)), len(site.op.inputs)
    every = Choices(site.op, site.rule, dataclasses.replace(machine, grid=grid))
    choices = every.among((*every.ways_to(site.layouts)[:-1], every.options[-1]))
    first = int(adds and site.rule.accumulator == 0)
    for choice in range(len(choices)):
        way, finer = choices.ways[choices.picks[choice, -1]], choices.site(choice)
        if way.exchanges or PENDING in way.states[first:operands] or WHOLE in way.states[operands:]:
            continue
        cut = Cut(way.states, OnBlock(finer), float(choices.compute_seconds[choice]))
        if site.rule.run is None:
            yield cut
        elif (needs_position := _needs_position(finer)) is not None:
            yield cut._replace(needs_position=needs_position)


def _needs_position(site: Site) -> bool | None:
    """Whether a rule's own `run` asks where its block lies. None if it treats the blocks as devices."""
    blocks = [jax.ShapeDtypeStruct(site.local_shape(i), v.dtype) for i, v in enumerate(site.op.inputs)]
    jaxpr = trace_on_shards(BlockSite.runner(site), [*blocks, np.int32(0)], site.grid)
    if any(getattr(effect, "name", None) == BLOCKS for effect in jaxpr.effects) or any(
        transfers_in(jaxpr, site.grid)
    ):
        return None
    return any(atom is jaxpr.invars[-1] for eqn in jaxpr.eqns for atom in eqn.invars)
