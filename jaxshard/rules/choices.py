"""Turns a rule into the choices that a mesh offers, with the time of each."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxshard.cost.hardware import Machine
from jaxshard.cost.prices import HOST_BANDWIDTH
from jaxshard.cost.traffic import Transfer, transfers_of
from jaxshard.ir.layout import WHOLE, Layout
from jaxshard.ir.program import Op, Value
from jaxshard.rules.rule import Rule, Way, Work
from jaxshard.rules.site import Site

type Picks = tuple[int, ...]  # for each mesh axis, the number of a way
type Follower = tuple[int, int, int]  # a way, one that must come first, and into how many parts
type Options = tuple[tuple[int, ...], ...]  # for each mesh axis, those that it may pick from

# The share of its operands' and results' memory traffic that an operation really causes.
_TRAFFIC = {Work.VIEW: 0.0, Work.FUSED: 0.25, Work.REDUCTION: 0.5, Work.UPDATE: 1.0, Work.KERNEL: 1.0}


class Choice(NamedTuple):
    site: Site
    compute_seconds: float
    transfers: tuple[Transfer, ...]


class Choices:
    """A choice gives each mesh axis one of the rule's ways. Operations with one signature share these.

    There are ways ** axes of them, so they are listed only on demand, and `among` gives a part to list.
    """

    def __init__(
        self,
        op: Op,
        rule: Rule,
        machine: Machine,
        parent: Choices | None = None,
        options: Options | None = None,
    ) -> None:
        self.op, self.rule, self.machine, self.grid = op, rule, machine, machine.grid
        self.values = op.inputs + op.outputs
        self.ways: list[Way] = rule.ways(op) if parent is None else parent.ways
        self.options = options or (tuple(range(len(self.ways))),) * len(self.grid.names)
        self._way_states = np.array([way.states for way in self.ways], np.int8)
        self._followers: list[Follower] = _followers(rule, self.ways) if parent is None else parent._followers
        self._rivals: np.ndarray = (
            _rivals(self._way_states, self._followers) if parent is None else parent._rivals
        )
        self._sites: dict[Picks, Site] = {} if parent is None else parent._sites
        self._transfers: dict[Picks, tuple[Transfer, ...]] = {} if parent is None else parent._transfers
        self._subsets: dict[Options, Choices] = {}
        self._found: dict[tuple[Layout, ...], Choice] = {}

    def __len__(self) -> int:
        return len(self.picks)

    def among(self, options: Options) -> Choices:
        if options not in self._subsets:
            self._subsets[options] = Choices(self.op, self.rule, self.machine, self, options)
        return self._subsets[options]

    @functools.cached_property
    def picks(self) -> np.ndarray:
        """[choice, mesh axis]: the number of a way."""
        combinations = list(itertools.product(*self.options))
        picks = np.array(combinations, int).reshape(len(combinations), len(self.options))
        return picks[self._legal(picks, self._parts(picks))]

    @functools.cached_property
    def parts(self) -> np.ndarray:
        return self._parts(self.picks)

    @functools.cached_property
    def states(self) -> np.ndarray:
        """[operand or result, choice, mesh axis]"""
        return np.ascontiguousarray(self._way_states[self.picks].transpose(2, 0, 1))

    def site(self, choice: int) -> Site:
        return self.site_of(tuple(self.picks[choice].tolist()))

    def site_of(self, picks: Picks) -> Site:
        if picks not in self._sites:
            layouts = (
                Layout.from_states([self.ways[way].states[i] for way in picks], value.ndim, self.grid)
                for i, value in enumerate(self.values)
            )
            self._sites[picks] = Site(self.op, self.rule, self.grid, tuple(layouts))
        return self._sites[picks]

    def ways_to(self, layouts: Sequence[Layout]) -> Options:
        """For each mesh axis, the ways that use it as these layouts do."""
        states = [layout.states(self.grid) for layout in layouts]
        by_axis = [tuple(row[axis] for row in states) for axis in range(len(self.grid.names))]
        matching = lambda wanted: tuple(i for i, way in enumerate(self.ways) if tuple(way.states) == wanted)
        return tuple(map(matching, by_axis))

    def find(self, layouts: tuple[Layout, ...]) -> Choice:
        """The choice with these layouts. Raises KeyError if the rule offers none."""
        if layouts not in self._found:
            matches = self.among(self.ways_to(layouts))
            for picks, seconds in zip(map(tuple, matches.picks.tolist()), matches.compute_seconds.tolist()):
                site = self.site_of(picks)
                self._found[site.layouts] = Choice(site, seconds, self._transfers_of(picks))
        return self._found[layouts]

    def _transfers_of(self, picks: Picks) -> tuple[Transfer, ...]:
        """The collectives inside the rule's own algorithm."""
        if picks not in self._transfers:
            found: tuple[Transfer, ...] = ()
            exchanges = self.rule.always_exchanges or any(self.ways[i].exchanges for i in picks)
            if exchanges and self.grid.names:
                site = self.site_of(picks)
                shards = [
                    jax.ShapeDtypeStruct(site.local_shape(i), v.dtype) for i, v in enumerate(self.op.inputs)
                ]
                found = transfers_of(site, shards, self.grid)
            self._transfers[picks] = found
        return self._transfers[picks]

    @functools.cached_property
    def _offered(self) -> list[tuple[int, Way]]:
        return [(i, self.ways[i]) for i in sorted({*ways for ways in self.options})]

    @functools.cached_property
    def compute_seconds(self) -> np.ndarray:
        rule, share = self.rule, np.ones(len(self))
        for i, way in self._offered:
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
        memory_seconds = (
            _TRAFFIC[rule.work] * moved + rule.scratch_bytes * share
        ) / self.machine.memory_bandwidth
        return np.maximum(rule.flops * share / self.machine.flops, memory_seconds)

    @functools.cached_property
    def exchange_seconds(self) -> np.ndarray:
        """Each exchanging way is traced alone; the other ways of a choice only shrink its messages."""
        seconds = np.zeros(len(self))
        splits = (self._way_states >= 0).any(1)
        for way in (i for i, way in self._offered if way.exchanges):
            for choice in np.flatnonzero(self.parts[:, way] > 1):
                picks = self.picks[choice]
                shrink = self.parts[choice, splits].prod() / self.parts[choice, way]
                for _, axes, count in self._transfers_of(tuple(np.where(picks == way, way, 0).tolist())):
                    seconds[choice] += self.machine.transfer_seconds(axes, count / shrink)
        return seconds

    def _parts(self, picks: np.ndarray) -> np.ndarray:
        """[choice, way]: the number of devices over which each way spreads."""
        uses = picks[:, None, :] == np.arange(len(self.ways))[:, None]
        return np.where(uses, np.array(self.grid.sizes, int), 1).prod(-1)

    def _split_sizes(self, way: int) -> list[int]:
        return [value.shape[state] for value, state in zip(self.values, self.ways[way].states) if state >= 0]

    def _legal(self, picks: np.ndarray, parts: np.ndarray) -> np.ndarray:
        legal = np.ones(len(parts), bool)
        for i, way in self._offered:
            fits = self.rule.fits.get(way.factor, lambda _: True)
            must_divide = self._split_sizes(i) if way.factor in self.rule.even else []
            if must_divide or way.factor in self.rule.fits:
                for count in set(parts[:, i].tolist()) - {1}:
                    if any(size % count for size in must_divide) or not fits(count):
                        legal &= parts[:, i] != count
        for i, j, count in self._followers:
            comes_first = ~((picks == i).cumsum(1) * (picks == j)).any(1)
            legal &= (parts[:, i] == 1) | (comes_first & (parts[:, j] == count))
        is_used = parts > 1
        return legal & ~(is_used @ self._rivals & is_used).any(1)


def _followers(rule: Rule, ways: Sequence[Way]) -> list[Follower]:
    return [
        (i, j, rule.follows[minor.factor][major.factor])
        for i, minor in enumerate(ways)
        if minor.factor in rule.follows
        for j, major in enumerate(ways)
        if major.factor in rule.follows[minor.factor]
    ]


def _rivals(way_states: np.ndarray, followers: Sequence[Follower]) -> np.ndarray:
    """[way, way]: whether two different ways split the same dimension of some value."""
    same_split = (way_states[:, None] == way_states) & (way_states > WHOLE)
    rivals = same_split.any(-1) & ~np.eye(len(way_states), dtype=bool)
    for i, j, _ in followers:
        rivals[i, j] = rivals[j, i] = False
    return rivals


def local_bytes(value: Value, states: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
    """The size of one padded shard of `value`, for each row of states."""
    shape = np.array(value.shape, np.int64)
    parts = np.where(states[:, None, :] == np.arange(len(shape))[:, None], np.array(sizes, np.int64), 1).prod(
        -1
    )
    return (-(-shape // parts)).prod(-1) * float(value.dtype.itemsize)
