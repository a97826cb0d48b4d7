"""Finds a *segment*: the steps around a collective that can run block by block."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from jaxshard.collectives.routes import Hop
from jaxshard.ir.layout import Axes
from jaxshard.rules.rule import Work
from jaxshard.schedule.cuts import Cut, Cutter
from jaxshard.schedule.steps import Buffer, Step


@dataclass
class Segment:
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
        """Along its axes devices are on different blocks, so its work must not communicate there."""
        if any(axis in self.axes for transfer in step.transfers for axis in transfer.axes):
            return None
        return self.cutter.cut(step, dims, stripes)


def is_heavy(step: Step) -> bool:
    """Whether a transfer could hide behind this step: a product, a convolution, a factorisation."""
    return step.site is not None and step.work is Work.KERNEL and step.site.rule.flops > 0


def after_arrival(steps: Sequence[Step], hop: Hop, kinds: Collection[str], cutter: Cutter) -> Segment:
    """The segment that `steps[0]`, which is `hop`, feeds. Only collectives of these `kinds` go in steps."""
    segment = Segment(hop.axes, cutter, arrivals=[steps[0]])
    if not is_even(steps[0], hop.joined_dim, segment):
        return Segment(hop.axes, cutter)
    return _grown(segment, {steps[0].outputs[0]: hop.joined_dim}, steps[1:], kinds)


def before_departure(steps: Sequence[Step], hop: Hop, kinds: Collection[str], cutter: Cutter) -> Segment:
    """The segment from the nearest heavy step to `steps[-1]`, which is `hop`."""
    segment, wanted = Segment(hop.axes, cutter), {steps[-1].inputs[0]: hop.split_dim}
    for i in range(len(steps) - 2, -1, -1):
        step, operands = steps[i], len(steps[i].inputs)
        dims = {operands + j: wanted.pop(b) for j, b in enumerate(step.outputs) if b in wanted}
        if dims and not step.has_effects and (cut := segment.cut(step, dims)) and cut.stripes == (1, 1):
            if is_heavy(step):
                segment.cuts[step] = cut
                return _grown(segment, dict(zip(step.outputs, cut.states[operands:])), steps[i + 1 :], kinds)
            wanted.update({b: state for b, state in zip(step.inputs, cut.states) if state >= 0})
        if not wanted:
            break
    return segment


def _grown(
    segment: Segment, dims: dict[Buffer, int], steps: Sequence[Step], kinds: Collection[str]
) -> Segment:
    """`dims` has the cut dimension of each buffer that comes in blocks."""
    late = {buffer for buffer, state in dims.items() if state < 0}  # known only when every block is done
    offered: dict[Buffer, tuple[Step, int]] = {}  # further arrivals, which nothing has read yet
    stripes: dict[Buffer, int] = {}
    for step in steps:
        if step.has_effects:
            segment.obstacle = segment.obstacle or step
            break
        if not late.isdisjoint(step.inputs):
            if not dims.keys().isdisjoint(step.inputs):
                segment.obstacle = segment.obstacle or step
            late.update(step.outputs)
            continue
        hop = step.hop if step.hop and step.hop.kind in kinds and step.hop.axes == segment.axes else None
        if hop and (hop.is_exact or step.inputs[0].value.on_host):  # a ring adds floats, on the devices
            hop = None
        unread = {buffer: offered.pop(buffer) for buffer in step.inputs if buffer in offered}
        known = {i: dims[buffer] for i, buffer in enumerate(step.inputs) if buffer in dims}
        striped = {stripes.get(step.inputs[i], 1) for i in known}
        if not known:
            if hop and hop.kind != "psum_scatter" and is_even(step, hop.joined_dim, segment):
                offered[step.outputs[0]] = step, hop.joined_dim
        elif hop and hop.kind != "all_gather" and known[0] == hop.split_dim and striped == {1}:
            late.update(step.outputs)
            if is_even(step, hop.split_dim, segment):
                segment.departures.append(step)
        elif len(striped) == 1 and (cut := segment.cut(step, known, *striped)):
            segment.cuts[step] = cut
            for buffer, (arrival, dim) in unread.items():
                if striped == {1} and all(
                    state == dim for b, state in zip(step.inputs, cut.states) if b is buffer
                ):
                    segment.arrivals.append(arrival)
                    dims[buffer] = dim
            for buffer, state in zip(step.outputs, cut.states[len(step.inputs) :]):
                if state < 0:
                    late.add(buffer)
                else:
                    dims[buffer], stripes[buffer] = state, cut.stripes[1]
        else:
            segment.obstacle = segment.obstacle or step
            late.update(step.outputs)
    return _trimmed(segment)


def is_even(step: Step, dim: int, segment: Segment) -> bool:
    """Whether a collective's blocks along `dim` hold no padding."""
    buffers, grid = (step.inputs[0], step.outputs[0]), segment.cutter.machine.grid
    return all(b.value.shape[dim] % grid.count(b.layout.dims[dim]) == 0 for b in buffers)


def _trimmed(segment: Segment) -> Segment:
    """Light steps that lead to no heavy one and no departure do better on whole arrays."""
    needed = {step.inputs[0] for step in segment.departures}
    for step in reversed(list(segment.cuts)):
        if is_heavy(step) or not needed.isdisjoint(step.outputs):
            needed.update(step.inputs)
        else:
            del segment.cuts[step]
    segment.arrivals = [step for step in segment.arrivals if step.outputs[0] in needed]
    return segment
