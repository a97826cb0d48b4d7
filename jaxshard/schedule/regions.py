"""Finds the steps around a collective that can run block by block."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from jaxshard.collectives.routes import Hop
from jaxshard.ir.layout import Axes
from jaxshard.rules.rule import Work
from jaxshard.schedule.cuts import Cut, Cutter
from jaxshard.schedule.steps import Buffer, Step


@dataclass
class Region:
    axes: Axes
    cutter: Cutter
    arrivals: list[Step] = field(default_factory=list)  # collectives that join the cut dimension
    cuts: dict[Step, Cut] = field(default_factory=dict)  # the work, in order
    departures: list[Step] = field(default_factory=list)  # collectives that split it
    obstacle: Step | None = None  # the first reader of a block that needs all of the blocks

    @property
    def steps(self) -> list[Step]:
        return [*self.arrivals, *self.cuts, *self.departures]

    def cut(self, step: Step, dims: dict[int, int], stripes: int = 1) -> Cut | None:
        """Along the region's axes devices are on different blocks, so its work must not communicate there."""
        if any(axis in self.axes for transfer in step.transfers for axis in transfer.axes):
            return None
        return self.cutter.cut(step, dims, stripes)


def is_heavy(step: Step) -> bool:
    """Whether a transfer could hide behind this step: a product, a convolution, a factorisation."""
    return step.site is not None and step.work is Work.KERNEL and step.site.rule.flops > 0


def after_arrival(steps: Sequence[Step], hop: Hop, kinds: Collection[str], cutter: Cutter) -> Region:
    """The region that `steps[0]`, which is `hop`, feeds. Only collectives of these `kinds` go in steps."""
    region = Region(hop.axes, cutter, arrivals=[steps[0]])
    if not is_even(steps[0], hop.joined_dim, region):
        return Region(hop.axes, cutter)
    return _grown(region, {steps[0].outputs[0]: hop.joined_dim}, steps[1:], kinds)


def before_departure(steps: Sequence[Step], hop: Hop, kinds: Collection[str], cutter: Cutter) -> Region:
    """The region from the nearest heavy step to `steps[-1]`, which is `hop`."""
    region, wanted = Region(hop.axes, cutter), {steps[-1].inputs[0]: hop.split_dim}
    for i in range(len(steps) - 2, -1, -1):
        step, operands = steps[i], len(steps[i].inputs)
        dims = {operands + j: wanted.pop(b) for j, b in enumerate(step.outputs) if b in wanted}
        if dims and not step.has_effects and (cut := region.cut(step, dims)) and cut.stripes == (1, 1):
            if is_heavy(step):
                region.cuts[step] = cut
                return _grown(region, dict(zip(step.outputs, cut.states[operands:])), steps[i + 1 :], kinds)
            wanted.update({b: state for b, state in zip(step.inputs, cut.states) if state >= 0})
        if not wanted:
            break
    return region


def _grown(region: Region, dims: dict[Buffer, int], steps: Sequence[Step], kinds: Collection[str]) -> Region:
    """`dims` has the cut dimension of each buffer that comes in blocks."""
    late = {buffer for buffer, state in dims.items() if state < 0}  # known only when every block is done
    offered: dict[Buffer, tuple[Step, int]] = {}  # further arrivals, which nothing has read yet
    stripes: dict[Buffer, int] = {}
    for step in steps:
        if step.has_effects:
            region.obstacle = region.obstacle or step
            break
        if not late.isdisjoint(step.inputs):
            if not dims.keys().isdisjoint(step.inputs):
                region.obstacle = region.obstacle or step
            late.update(step.outputs)
            continue
        hop = step.hop if step.hop and step.hop.kind in kinds and step.hop.axes == region.axes else None
        unread = {buffer: offered.pop(buffer) for buffer in step.inputs if buffer in offered}
        known = {i: dims[buffer] for i, buffer in enumerate(step.inputs) if buffer in dims}
        striped = {stripes.get(step.inputs[i], 1) for i in known}
        if not known:
            if hop and hop.kind != "psum_scatter" and is_even(step, hop.joined_dim, region):
                offered[step.outputs[0]] = step, hop.joined_dim
        elif hop and hop.kind != "all_gather" and known[0] == hop.split_dim and striped == {1}:
            late.update(step.outputs)
            if is_even(step, hop.split_dim, region):
                region.departures.append(step)
        elif len(striped) == 1 and (cut := region.cut(step, known, *striped)):
            region.cuts[step] = cut
            for buffer, (arrival, dim) in unread.items():
                if striped == {1} and all(
                    state == dim for b, state in zip(step.inputs, cut.states) if b is buffer
                ):
                    region.arrivals.append(arrival)
                    dims[buffer] = dim
            for buffer, state in zip(step.outputs, cut.states[len(step.inputs) :]):
                if state < 0:
                    late.add(buffer)
                else:
                    dims[buffer], stripes[buffer] = state, cut.stripes[1]
        else:
            region.obstacle = region.obstacle or step
            late.update(step.outputs)
    return _trimmed(region)


def is_even(step: Step, dim: int, region: Region) -> bool:
    """Whether a collective's blocks along `dim` hold no padding."""
    buffers, grid = (step.inputs[0], step.outputs[0]), region.cutter.machine.grid
    return all(b.value.shape[dim] % grid.count(b.layout.dims[dim]) == 0 for b in buffers)


def _trimmed(region: Region) -> Region:
    """Light steps that lead to no heavy one and no departure do better on whole arrays."""
    needed = {step.inputs[0] for step in region.departures}
    for step in reversed(list(region.cuts)):
        if is_heavy(step) or not needed.isdisjoint(step.outputs):
            needed.update(step.inputs)
        else:
            del region.cuts[step]
    region.arrivals = [step for step in region.arrivals if step.outputs[0] in needed]
    return region
