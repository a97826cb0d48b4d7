"""Point-to-point messages, as the fewest `ppermute` rounds."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

AxisName = str | tuple[str, ...]
Pair = tuple[int, int]  # sender, receiver


def fewest_rounds(pairs: Sequence[Pair]) -> list[list[int]]:
    """Groups the indices of `pairs` so that no rank sends twice, or receives twice, in one group.

    This colours the edges of a bipartite graph, which by König's theorem takes as many colours as the
    busiest rank has messages.
    """
    # For senders and for receivers: rank -> round -> the index of its message in that round.
    booked: list[dict[int, dict[int, int]]] = [defaultdict(dict), defaultdict(dict)]
    round_of: dict[int, int] = {}

    def book(index: int, turn: int) -> None:
        round_of[index] = turn
        for side, rank in enumerate(pairs[index]):
            booked[side][rank][turn] = index

    for index, pair in enumerate(pairs):
        taken = [booked[side][rank] for side, rank in enumerate(pair)]
        wanted, spare = (next(t for t in range(len(used) + 1) if t not in used) for used in taken)
        # Swapping the two rounds along the chain that starts at the receiver frees `wanted` there.
        chain, side, rank = [], 1, pair[1]
        while (link := booked[side][rank].get(wanted if side else spare)) is not None:
            chain.append(link)
            side, rank = 1 - side, pairs[link][1 - side]
        for link in chain:
            for side, rank in enumerate(pairs[link]):
                del booked[side][rank][round_of[link]]
        for link in chain:
            book(link, wanted + spare - round_of[link])
        book(index, wanted)
    rounds = defaultdict(list)
    for index, turn in sorted(round_of.items()):
        rounds[turn].append(index)
    return list(rounds.values())


def permute(x: Any, axis_name: AxisName, pairs: Sequence[Pair]) -> jax.Array:
    """`lax.ppermute` with ranks as `lax.axis_index` counts them. JAX's own takes axes in mesh order only."""
    given = axes_of(axis_name)
    ordered = tuple(axis for axis in jax.sharding.get_abstract_mesh().axis_names if axis in given)
    if len(ordered) < len(given):  # traced for its cost, with no mesh
        ordered = given
    ranks = np.arange(lax.axis_size(given)).reshape([lax.axis_size(axis) for axis in ordered])
    renamed = ranks.transpose([ordered.index(axis) for axis in given]).ravel().tolist()
    return lax.ppermute(x, ordered, [(renamed[sender], renamed[receiver]) for sender, receiver in pairs])


def axes_of(axis_name: Any) -> tuple[str, ...]:
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def mine(by_rank: Sequence[int] | np.ndarray | dict[int, Any], axis_name: AxisName) -> Any:
    """This device's entry of a table; known when tracing if all agree. Ranks missing from a dict get any."""
    if isinstance(by_rank, dict):
        default = next(iter(by_rank.values()))
        by_rank = [by_rank.get(rank, default) for rank in range(lax.axis_size(axis_name))]
    table = np.asarray(by_rank, np.int32)
    if (table == table[0]).all():
        return table[0]
    rank = lax.axis_index(axis_name)
    return lax.dynamic_index_in_dim(table, rank, keepdims=False, allow_negative_indices=False)


def rows_at(x: Any, start: Any, length: int, axis: int) -> jax.Array:
    if isinstance(start, int | np.integer):
        return lax.slice_in_dim(x, int(start), int(start) + length, axis=axis)
    return lax.dynamic_slice_in_dim(x, start, length, axis, allow_negative_indices=False)


def resized(x: Any, size: int, axis: int) -> jax.Array:
    """Crops the end of a dimension, or pads it with zeros."""
    if size <= x.shape[axis]:
        return x if size == x.shape[axis] else rows_at(x, 0, size, axis)
    widths = [(0, size - x.shape[axis] if d == axis else 0, 0) for d in range(x.ndim)]
    return lax.pad(x, jnp.zeros((), x.dtype), widths)
