"""From "which rows each device has" and "which it needs" to `ppermute` rounds.

Halos, shifts, uneven slices, padding and concatenation along a split dimension are all this routine.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshard.collectives.rounds import AxisName, fewest_rounds, mine, permute, resized, rows_at


class Piece(NamedTuple):
    """Rows `start` to `start + length` of the global array whose shards are `shards[source]`."""

    source: int
    start: int
    length: int
    is_split: bool = True


class _Run(NamedTuple):
    """Consecutive rows that one device takes from one buffer of another, or of its own."""

    sender: int
    receiver: int
    buffer: int
    start: int
    position: int  # in the receiver's result
    length: int


def fetch_rows(
    shards: Sequence[Any],
    pieces: Sequence[Piece],
    starts: Sequence[int],
    length: int,
    axis: int,
    axis_name: AxisName,
    fill: Any = None,
    needed: np.ndarray | None = None,
) -> jax.Array:
    """Rows `starts[rank]` to `starts[rank] + length` of the concatenation of `pieces`.

    Rows beyond either end of it hold `fill`, or anything if that is None. If each rank's first row and end
    are given in `needed`, the rows outside those are not fetched, and hold anything.
    """
    ranges = [(start, start + length) for start in starts] if needed is None else needed.tolist()
    runs = list(_runs([shard.shape[axis] for shard in shards], pieces, starts, ranges))
    buffers, held = list(shards), [run for run in runs if run.sender == run.receiver]
    for turn in _rounds([run for run in runs if run.sender != run.receiver], len(starts)):
        received, offsets = _send(shards, turn, axis, axis_name)
        held += [run._replace(buffer=len(buffers), start=offset) for run, offset in zip(turn, offsets)]
        buffers.append(received)
    rows = _join_alike(buffers, held, length, axis)
    if rows is None:
        rows = _join_by_index(buffers, held, length, axis, axis_name)
    total = sum(piece.length for piece in pieces)
    if fill is None or (min(starts) >= 0 and max(starts) + length <= total):
        return rows
    # The search traces this for every choice, and `lax` traces several times faster than `jnp`.
    row = lax.add(lax.iota(np.int32, length), mine(starts, axis_name))
    is_real = lax.bitwise_and(lax.ge(row, np.int32(0)), lax.lt(row, np.int32(total)))
    return lax.select(lax.broadcast_in_dim(is_real, rows.shape, [axis]), rows, lax.full_like(rows, fill))


def _runs(
    sizes: list[int], pieces: Sequence[Piece], starts: Sequence[int], ranges: Sequence[Any]
) -> Iterator[_Run]:
    offsets = [0, *itertools.accumulate(piece.length for piece in pieces)]
    for receiver, (first, (low, high)) in enumerate(zip(starts, ranges)):
        for piece, offset in zip(pieces, offsets):
            row, end = max(low, offset), min(high, offset + piece.length)
            while row < end:
                owner, start = divmod(piece.start + row - offset, sizes[piece.source])
                count = min(end - row, sizes[piece.source] - start)
                yield _Run(
                    owner if piece.is_split else receiver, receiver, piece.source, start, row - first, count
                )
                row += count


def _rounds(runs: list[_Run], devices: int) -> list[list[_Run]]:
    """One round for each shift, which keeps the devices' work alike, unless that takes many more."""
    shifts, repeats = defaultdict(list), Counter[Any]()
    for run in runs:
        repeats[run[:3]] += 1
        shifts[run.buffer, (run.sender - run.receiver) % devices, repeats[run[:3]]].append(run)
    fewest = [[runs[i] for i in turn] for turn in fewest_rounds([run[:2] for run in runs])]
    if len(shifts) <= len(fewest) + 1:
        return list(shifts.values())
    cost = lambda rounds: (len(rounds), sum(max(run.length for run in turn) for turn in rounds))
    return min(fewest, _longest_first(runs), key=cost)


def _longest_first(runs: list[_Run]) -> list[list[_Run]]:
    """Every message of a round is padded to its longest, so the long ones should share rounds."""
    rounds, sending, receiving = defaultdict(list), defaultdict(set), defaultdict(set)  # type: ignore[var-annotated]
    for run in sorted(runs, key=lambda run: -run.length):
        busy = sending[run.sender], receiving[run.receiver]
        turn = next(turn for turn in itertools.count() if turn not in busy[0] and turn not in busy[1])
        rounds[turn].append(run)
        for turns in busy:
            turns.add(turn)
    return list(rounds.values())


def _send(shards: Sequence[Any], turn: list[_Run], axis: int, axis_name: AxisName) -> tuple[Any, list[int]]:
    """What arrives in one round, and where in it each run begins."""
    pool, offsets = _pooled(shards, turn, axis)
    longest = max(run.length for run in turn)
    wanted = [offsets[run.buffer] + run.start for run in turn]
    sent = [min(start, pool.shape[axis] - longest) for start in wanted]
    start = mine({run.sender: first for run, first in zip(turn, sent)}, axis_name)
    received = permute(rows_at(pool, start, longest, axis), axis_name, [run[:2] for run in turn])
    return received, [a - b for a, b in zip(wanted, sent)]


def _pooled(buffers: Sequence[Any], runs: list[_Run], axis: int) -> tuple[Any, dict[int, int]]:
    used = sorted({run.buffer for run in runs})
    offsets = [0, *itertools.accumulate(buffers[i].shape[axis] for i in used)]
    return lax.concatenate([buffers[i] for i in used], axis), dict(zip(used, offsets))


def _join_alike(buffers: list[Any], runs: list[_Run], length: int, axis: int) -> jax.Array | None:
    """Static slices, which XLA fuses, if every device puts the same rows of a buffer in the same place."""
    spans: dict[tuple[int, int], tuple[int, int]] = {}
    for run in runs:
        key = run.buffer, run.start - run.position
        first, end = spans.get(key, (length, 0))
        spans[key] = min(first, run.position), max(end, run.position + run.length)
    parts, filled = [], 0
    for (buffer, shift), (first, end) in sorted(spans.items(), key=lambda item: item[1]):
        if first < filled:
            return None
        if first > filled:
            parts.append(jnp.zeros_like(resized(buffers[0], first - filled, axis)))
        parts.append(rows_at(buffers[buffer], first + shift, end - first, axis))
        filled = end
    return resized(lax.concatenate(parts, axis) if parts else buffers[0], length, axis)


def _join_by_index(buffers: list[Any], runs: list[_Run], length: int, axis: int, axis_name: AxisName) -> Any:
    pool, offsets = _pooled(buffers, runs, axis)
    by_receiver = defaultdict(list)
    for run in sorted(runs, key=lambda run: run.position):
        by_receiver[run.receiver].append((run.position, offsets[run.buffer] + run.start - run.position))
    row = lax.iota(np.int32, length)
    index = row
    for k in range(max(map(len, by_receiver.values()))):
        kth = {rank: found[min(k, len(found) - 1)] for rank, found in by_receiver.items()}
        position, shift = mine(kth, axis_name)
        index = jnp.where(row >= position, row + shift, index)
    return jnp.take(pool, index, axis, mode="clip")
