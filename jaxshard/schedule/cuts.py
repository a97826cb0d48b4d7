"""Proves from its rule that a step can run on one block of a dimension at a time.

The blocks are treated as one more mesh axis, whose index is time. So a step can be cut exactly where its
rule could split it with no exchange, and the same rule gives the blocks' shapes and cost.
"""

from __future__ import annotations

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
from jaxshard.hardware import Machine
from jaxshard.layout import PENDING, WHOLE, Grid
from jaxshard.program import Value
from jaxshard.rules.choices import Choices
from jaxshard.rules.site import Site
from jaxshard.schedule.steps import Buffer, Step
from jaxshard.traffic import transfers_of

_BLOCKS = "<blocks>"


class Cut(NamedTuple):
    states: tuple[
        int, ...
    ]  # of each operand and result: a dimension, WHOLE, or PENDING for a sum over blocks
    run: Callable[..., Sequence[Any]]  # (the block's number, *blocks) -> blocks
    seconds: float  # for one block


class Cutter:
    def __init__(self, machine: Machine, count: int) -> None:
        self.machine, self.count = machine, count
        grid = Grid((*machine.grid.names, _BLOCKS), (*machine.grid.sizes, count))
        self._choices = functools.cache(
            lambda site: Choices(site.op, site.rule, dataclasses.replace(machine, grid=grid))
        )
        self._site_cuts = functools.cache(lambda site: list(self._cuts_of_site(site)))

    def cut(self, step: Step, dims: dict[int, int]) -> Cut | None:
        """The cut with these dimensions for some of the operands and results, by position."""
        buffers = step.inputs + step.outputs
        for cut in self._cuts(step, next(iter(dims.values()))):
            if all(cut.states[i] == dim for i, dim in dims.items()) and all(
                self._divides(buffer, state) for buffer, state in zip(buffers, cut.states) if state >= 0
            ):
                return cut
        return None

    def block(self, buffer: Buffer, state: int) -> Buffer:
        shape = tuple(size // self.count if d == state else size for d, size in enumerate(buffer.value.shape))
        return Buffer.of(Value(shape, buffer.value.dtype), buffer.layout, self.machine.grid)

    def _divides(self, buffer: Buffer, dim: int) -> bool:
        return buffer.value.shape[dim] % (self.count * self.machine.grid.count(buffer.layout.dims[dim])) == 0

    def _cuts(self, step: Step, dim: int) -> list[Cut]:
        if step.site and not step.transfers:
            return self._site_cuts(step.site)
        if step.name == "sharding_constraint":
            return [Cut((dim, dim), lambda _, x: [x], 0.0)]
        if (hop := step.hop) and hop.before.dims[dim] == hop.after.dims[dim]:
            value = self.block(step.inputs[0], dim).value
            run = lambda _, x: [take_hop(x, hop, value.shape, self.machine.grid)]
            return [Cut((dim, dim), run, hop_seconds(hop, value.shape, value.dtype.itemsize, self.machine))]
        return []

    def _cuts_of_site(self, site: Site) -> Iterator[Cut]:
        choices, operands = self._choices(site), len(site.op.inputs)
        present = np.array([layout.states(site.grid) for layout in site.layouts], np.int8)
        for choice in np.flatnonzero((choices.states[:, :, :-1] == present[:, None]).all((0, 2))).tolist():
            way = choices.ways[choices.picks[choice, -1]]
            if way.exchanges or PENDING in way.states[:operands] or WHOLE in way.states[operands:]:
                continue
            run = functools.partial(_run_block, choices.site(choice))
            if site.rule.run is None or _is_local(run, choices.site(choice), site.grid):
                yield Cut(way.states, run, float(choices.compute_seconds[choice]))


@dataclass(frozen=True, eq=False)
class _BlockSite(Site):
    number: Any

    def offset(self, index: int, dim: int) -> Any:
        axes = self.axes(index, dim)
        if _BLOCKS not in axes:
            return super().offset(index, dim)
        shard = lax.axis_index(axes[:-1]) if axes[:-1] else 0
        return (shard * self.grid.sizes[-1] + self.number) * self.local_shape(index)[dim]


def _run_block(site: Site, number: Any, *blocks: Any) -> Sequence[Any]:
    return _BlockSite(site.op, site.rule, site.grid, site.layouts, number)(*blocks)


def _is_local(run: Callable[..., Any], site: Site, grid: Grid) -> bool:
    """A rule's own `run` may ask JAX about the axes that split it, and JAX does not know the blocks' axis."""
    blocks = [jax.ShapeDtypeStruct(site.local_shape(i), v.dtype) for i, v in enumerate(site.op.inputs)]
    try:
        return not transfers_of(run, [np.int32(0), *blocks], grid)
    except NameError:
        return False
