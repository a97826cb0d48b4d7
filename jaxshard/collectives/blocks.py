"""Runs work block by block as the blocks arrive, so that one step's transfers lie beside another's work.

The devices form `groups` groups, and one dimension is cut into as many blocks. In step s, the devices
of group g work on block (g - s) mod `groups`. The pairwise exchange, ring products and ring attention
differ only in how blocks come and go. Each moves as many bytes as the collective that it replaces.
"""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxshard.collectives.rounds import AxisName, axes_of, permute, rows_at


class Passage(NamedTuple):
    """A tiled collective, taken in steps: `all_to_all` has both dimensions, and the other two have one.

    An arrival joins the dimension that is cut into blocks, and a departure splits it. `all_gather` and
    `psum_scatter` go round a ring, which needs a group for each device.
    """

    split_dim: int | None
    joined_dim: int | None


def step_order(groups: int, has_arrivals: bool) -> list[int]:
    """Step 0 is a group's own block. It goes where it can hide a transfer at one end."""
    return list(range(groups)) if has_arrivals else [*range(1, groups), 0]


def run_in_blocks(
    work: Callable[[Any, Any, list[Any]], tuple[Any, Sequence[tuple[Any, Passage]]]],
    shards: Sequence[Any],
    arrivals: Sequence[Passage],
    axis_name: AxisName,
    groups: int,
) -> tuple[Any, list[Any]]:
    """The last state, and the result of each departure.

    `work(state, number, blocks)` takes block `number` of each arrival. It gives the next state, and each
    departure with that block of its operand. The first state is None.
    """
    links = _Links(axes_of(axis_name), groups)
    order = step_order(groups, bool(arrivals))
    receive = lambda step, held: [links.receive(step, *case) for case in zip(held, arrivals)]
    send = lambda step: [links.send(step, *case) for case in zip_longest(leaving, results, departures)]
    leaving: list[Any] = []
    departures: list[Passage] = []
    results: list[Any] = []
    shards, state, blocks = list(shards), None, receive(order[0], shards)
    for i, step in enumerate(order):
        # Left free, XLA's GPU scheduler bunches the transfers together, away from the work.
        shards, blocks, leaving, results, state = lax.optimization_barrier(
            (shards, blocks, leaving, results, state)
        )
        shards = [block if way.split_dim is None else x for x, block, way in zip(shards, blocks, arrivals)]
        following = receive(order[i + 1], shards) if i + 1 < groups else []
        if i:
            results = send(order[i - 1])
        state, made = work(state, (links.group + groups - step) % groups, blocks)
        blocks, leaving, departures = following, [block for block, _ in made], [way for _, way in made]
    results = send(order[-1])
    return state, [x.total() if isinstance(x, _Sum) else x for x in results]


def with_block(whole: Any, block: Any, number: Any, count: int, dim: int, stripes: int = 1) -> jax.Array:
    """`whole`, which is `count` blocks long and may not exist yet, with one block filled in."""
    if stripes > 1:
        whole = None if whole is None else _striped(whole, dim, stripes)
        filled = with_block(whole, _striped(block, dim, stripes), number, count, dim + 1)
        return lax.collapse(filled, dim, dim + 2)
    size = block.shape[dim]
    if whole is None:
        whole = jnp.zeros_like(block, shape=(*block.shape[:dim], size * count, *block.shape[dim + 1 :]))
    return lax.dynamic_update_slice_in_dim(whole, block, number * size, dim, allow_negative_indices=False)


def block_of(whole: Any, number: Any, count: int, dim: int, stripes: int = 1) -> jax.Array:
    """With several `stripes`, the dimension has that many equal parts, and a block has its share of each."""
    if stripes > 1:
        return lax.collapse(block_of(_striped(whole, dim, stripes), number, count, dim + 1), dim, dim + 2)
    size = whole.shape[dim] // count
    return rows_at(whole, number * size, size, dim)


def _striped(x: Any, dim: int, stripes: int) -> jax.Array:
    return x.reshape(*x.shape[:dim], stripes, -1, *x.shape[dim + 1 :])


def added(total: Any, part: Any) -> jax.Array:
    """A running sum that may not exist yet. Narrow floats add up in float32, as inside one product."""
    if jnp.issubdtype(part.dtype, jnp.floating) and part.dtype.itemsize < 4:
        part = part.astype(jnp.float32)
    return part if total is None else total + part


class _Sum(NamedTuple):
    own: Any = None
    passing: Any = None

    def total(self) -> Any:
        return self.own if self.passing is None else self.own + self.passing


class _Links:
    def __init__(self, axis_name: AxisName, groups: int) -> None:
        self.axis_name, self.groups, self.devices = axis_name, groups, lax.axis_size(axis_name)
        self.members, self.rank = self.devices // groups, lax.axis_index(axis_name)
        self.group = self.rank // self.members

    def receive(self, step: int, x: Any, way: Passage) -> Any:
        """On a ring, `x` is the block of the step before."""
        if way.split_dim is None:
            return self._shifted(x, 1, 0) if step else x
        assert way.joined_dim is not None
        block = None
        for turn in range(self.members):
            piece = block_of(x, self._peer(self.rank, step, turn), self.devices, way.split_dim)
            piece, sender = self._shifted(piece, step, turn), self._peer(self.rank, -step, -turn)
            if self.members == 1:
                return piece
            block = with_block(block, piece, sender % self.members, self.members, way.joined_dim)
        return block

    def send(self, step: int, block: Any, result: Any, way: Passage) -> Any:
        if way.joined_dim is None:
            own, passing = result or _Sum()
            if not step:
                return _Sum(block, passing)
            return _Sum(own, self._shifted(block if passing is None else passing + block, 1, 0))
        assert way.split_dim is not None
        for turn in range(self.members):
            receiver, sender = self._peer(self.rank, -step, -turn), self._peer(self.rank, step, turn)
            piece = block_of(block, receiver % self.members, self.members, way.split_dim)
            result = with_block(
                result, self._shifted(piece, -step, -turn), sender, self.devices, way.joined_dim
            )
        return result

    def _peer(self, rank: Any, step: int, turn: int) -> Any:
        """The device `step` groups on, and `turn` places on within its group."""
        group, member = rank // self.members + step % self.groups, rank + turn % self.members
        return group % self.groups * self.members + member % self.members

    def _shifted(self, x: Any, step: int, turn: int) -> Any:
        if not step and not turn:
            return x
        return permute(
            x, self.axis_name, [(rank, self._peer(rank, step, turn)) for rank in range(self.devices)]
        )
