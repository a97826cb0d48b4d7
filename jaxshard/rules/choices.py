"""Turns a rule into the choices that a mesh offers, with the time of each."""

import functools
import itertools
from collections.abc import Sequence

import jax
import numpy as np

from jaxshard.cost.hardware import Machine
from jaxshard.cost.prices import HOST_BANDWIDTH
from jaxshard.cost.traffic import Transfer, transfers_of
from jaxshard.ir.layout import WHOLE, Layout
from jaxshard.ir.program import Op, Value
from jaxshard.rules.rule import Rule, Work
from jaxshard.rules.site import Site

# The share of its operands' and results' memory traffic that an operation really causes.
_TRAFFIC = {Work.VIEW: 0.0, Work.FUSED: 0.25, Work.REDUCTION: 0.5, Work.UPDATE: 1.0, Work.KERNEL: 1.0}


class Choices:
    """A choice gives each mesh axis one of the rule's ways. Operations with one signature share these."""

    def __init__(self, op: Op, rule: Rule, machine: Machine) -> None:
        self.op, self.rule, self.machine, self.grid = op, rule, machine, machine.grid
        self.values, self.ways = op.inputs + op.outputs, rule.ways(op)
        self._way_states = np.array([way.states for way in self.ways], np.int8)
        picks = np.array(list(itertools.product(range(len(self.ways)), repeat=len(self.grid.names))), int)
        parts = self._parts(picks)
        legal = self._legal(parts)
        self.picks, self.parts = picks[legal], parts[legal]
        # [operand or result, choice, mesh axis]
        self.states = np.ascontiguousarray(self._way_states[self.picks].transpose(2, 0, 1))
        self._sites: dict[int, Site] = {}
        self._found: dict[tuple[Layout, ...], int] = {}
        self._transfers: dict[int, tuple[Transfer, ...]] = {}

    def __len__(self) -> int:
        return len(self.picks)

    def site(self, choice: int) -> Site:
        if choice not in self._sites:
            layouts = (
                Layout.from_states(states, value.ndim, self.grid)
                for states, value in zip(self.states[:, choice].tolist(), self.values)
            )
            self._sites[choice] = Site(self.op, self.rule, self.grid, tuple(layouts))
        return self._sites[choice]

    def find(self, layouts: tuple[Layout, ...]) -> int:
        """The choice with these layouts. Raises KeyError if the rule offers none."""
        if layouts not in self._found:
            wanted = np.reshape([layout.states(self.grid) for layout in layouts], self.states[:, :1].shape)
            matches = np.flatnonzero((self.states == wanted).all((0, 2))).tolist()
            self._found |= {self.site(choice).layouts: choice for choice in matches}
        return self._found[layouts]

    def transfers(self, choice: int) -> tuple[Transfer, ...]:
        """The collectives inside the rule's own algorithm."""
        if choice not in self._transfers:
            found: tuple[Transfer, ...] = ()
            exchanges = self.rule.always_exchanges or any(self.ways[i].exchanges for i in self.picks[choice])
            if exchanges and self.grid.names:
                site = self.site(choice)
                shards = [
                    jax.ShapeDtypeStruct(site.local_shape(i), v.dtype) for i, v in enumerate(self.op.inputs)
                ]
                found = transfers_of(site, shards, self.grid)
            self._transfers[choice] = found
        return self._transfers[choice]

    @functools.cached_property
    def compute_seconds(self) -> np.ndarray:
        rule, share = self.rule, np.ones(len(self))
        for i, way in enumerate(self.ways):
            if (sizes := self._split_sizes(i)) and way.factor not in rule.unshared:
                parts = self.parts[:, i]
                share *= (
                    -(-max(sizes) // parts)
                    / max(sizes)
                    * np.where(parts > 1, rule.repeats.get(way.factor, 1), 1)
                )
        if rule.work is Work.OFFLOAD:
            return local_bytes(self.values[0], self.states[0], self.grid.sizes) / HOST_BANDWIDTH
        touched = range(len(self.values)) if rule.touches is None else rule.touches
        moved = sum(local_bytes(self.values[i], self.states[i], self.grid.sizes) for i in touched)
        memory_seconds = _TRAFFIC[rule.work] * moved / self.machine.memory_bandwidth
        return np.maximum(rule.flops * share / self.machine.flops, memory_seconds)

    @functools.cached_property
    def exchange_seconds(self) -> np.ndarray:
        """Each exchanging way is traced alone; the other ways of a choice only shrink its messages."""
        seconds = np.zeros(len(self))
        alone = {tuple(picks): choice for choice, picks in enumerate(self.picks.tolist())}
        splits = (self._way_states >= 0).any(1)
        for way in (i for i, way in enumerate(self.ways) if way.exchanges):
            for choice in np.flatnonzero(self.parts[:, way] > 1):
                picks = self.picks[choice]
                shrink = self.parts[choice, splits].prod() / self.parts[choice, way]
                for _, axes, count in self.transfers(alone[tuple(np.where(picks == way, way, 0).tolist())]):
                    seconds[choice] += self.machine.transfer_seconds(axes, count / shrink)
        return seconds

    def _parts(self, picks: np.ndarray) -> np.ndarray:
        """[choice, way]: the number of devices over which each way spreads."""
        uses = picks[:, None, :] == np.arange(len(self.ways))[:, None]
        return np.where(uses, np.array(self.grid.sizes, int), 1).prod(-1)

    def _split_sizes(self, way: int) -> list[int]:
        return [value.shape[state] for value, state in zip(self.values, self.ways[way].states) if state >= 0]

    def _legal(self, parts: np.ndarray) -> np.ndarray:
        legal = np.ones(len(parts), bool)
        for i, way in enumerate(self.ways):
            fits = self.rule.fits.get(way.factor, lambda _: True)
            must_divide = self._split_sizes(i) if way.factor in self.rule.even else []
            if must_divide or way.factor in self.rule.fits:
                for count in set(parts[:, i].tolist()) - {1}:
                    if any(size % count for size in must_divide) or not fits(count):
                        legal &= parts[:, i] != count
            for j, other in enumerate(self.ways[:i]):
                if any(a == b > WHOLE for a, b in zip(way.states, other.states)):
                    legal &= (parts[:, i] == 1) | (parts[:, j] == 1)
        return legal


def local_bytes(value: Value, states: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
    """The size of one padded shard of `value`, for each row of states."""
    shape = np.array(value.shape, np.int64)
    parts = np.where(states[:, None, :] == np.arange(len(shape))[:, None], np.array(sizes, np.int64), 1).prod(
        -1
    )
    return (-(-shape // parts)).prod(-1) * float(value.dtype.itemsize)
