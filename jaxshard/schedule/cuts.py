"""Proves from its rule that a step can run on one block of a dimension at a time.

The blocks are treated as one more mesh axis, whose index is time. So a step can be cut exactly where its
rule could split it with no exchange, and the same rule gives the blocks' shapes and cost.

Gathering the cut dimension over another mesh axis leaves a block in several *stripes*, one from each
device. A step can take those if its rule could split it that much finer, and never asks for a position.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxshard.collectives.hops import take_hop
from jaxshard.collectives.routes import hop_seconds
from jaxshard.cost.hardware import Machine
from jaxshard.cost.traffic import transfers_of
from jaxshard.ir.layout import PENDING, WHOLE, Grid
from jaxshard.ir.program import Value
from jaxshard.rules.choices import Choices
from jaxshard.rules.site import Site
from jaxshard.schedule.steps import Buffer, Step

_BLOCKS = "<blocks>"


class Cut(NamedTuple):
    states: tuple[int, ...]  # of each operand and result: a dimension, WHOLE, or PENDING for a sum
    run: Callable[..., Sequence[Any]]  # (the block's number, *blocks) -> blocks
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

    def _cuts(self, step: Step, dim: int, stripes: int) -> list[Cut]:
        if step.site and not step.transfers and not step.bodies:
            cuts = self._site_cuts(step.site, self.count)
            if stripes == 1:
                return cuts
            finer = [
                c.states for c in self._site_cuts(step.site, self.count * stripes) if not c.needs_position
            ]
            return [cut._replace(stripes=(stripes, stripes)) for cut in cuts if cut.states in finer]
        if step.name == "sharding_constraint":
            return [Cut((dim, dim), lambda _, x: [x], 0.0, (stripes, stripes))]
        if (hop := step.hop) is None:
            return []
        grid, before, after = self.machine.grid, hop.before.dims[dim], hop.after.dims[dim]
        stripes_after, left_over = divmod(stripes * grid.count(before), grid.count(after))
        if left_over or (hop.kind == "ppermute" and before != after):
            return []
        value = self.block(step.inputs[0], dim).value
        run = lambda _, x: [take_hop(x, hop, value.shape, grid)]
        seconds = hop_seconds(hop, value.shape, value.dtype.itemsize, self.machine)
        return [Cut((dim, dim), run, seconds, (stripes, stripes_after))]


def _site_cuts(site: Site, count: int, machine: Machine, adds: bool) -> Iterator[Cut]:
    grid, operands = Grid((*site.grid.names, _BLOCKS), (*site.grid.sizes, count)), len(site.op.inputs)
    choices = Choices(site.op, site.rule, dataclasses.replace(machine, grid=grid))
    first = int(adds and site.rule.accumulator == 0)
    present = np.array([layout.states(site.grid) for layout in site.layouts], np.int8)
    for choice in np.flatnonzero((choices.states[:, :, :-1] == present[:, None]).all((0, 2))).tolist():
        way, finer = choices.ways[choices.picks[choice, -1]], choices.site(choice)
        if way.exchanges or PENDING in way.states[first:operands] or WHOLE in way.states[operands:]:
            continue
        cut = Cut(way.states, functools.partial(_run_block, finer), float(choices.compute_seconds[choice]))
        if site.rule.run is None or _runs_alone(finer, None, site.grid):
            yield cut
        elif _runs_alone(finer, np.int32(0), site.grid):
            yield cut._replace(needs_position=True)


@dataclass(frozen=True, eq=False)
class _BlockSite(Site):
    number: Any

    def offset(self, index: int, dim: int) -> Any:
        axes = self.axes(index, dim)
        if _BLOCKS not in axes:
            return super().offset(index, dim)
        if self.number is None:
            raise NameError(_BLOCKS)
        shard = lax.axis_index(axes[:-1]) if axes[:-1] else 0
        return (shard * self.grid.sizes[-1] + self.number) * self.local_shape(index)[dim]


def _run_block(site: Site, number: Any, *blocks: Any) -> Sequence[Any]:
    return _BlockSite(site.op, site.rule, site.grid, site.layouts, number)(*blocks)


def _runs_alone(site: Site, number: Any, grid: Grid) -> bool:
    """A rule's own `run` may ask JAX about the axes that split it, and JAX does not know the blocks' axis."""
    blocks = [jax.ShapeDtypeStruct(site.local_shape(i), v.dtype) for i, v in enumerate(site.op.inputs)]
    try:
        return not transfers_of(functools.partial(_run_block, site, number), blocks, grid)
    except NameError:
        return False
