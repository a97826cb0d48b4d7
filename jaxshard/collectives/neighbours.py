"""Arrays sent to listed ranks and received from listed ranks."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxshard.collectives.checks import device_count
from jaxshard.collectives.rounds import AxisName, axes_of, fewest_rounds, mine, permute, resized
from jaxshard.errors import ShardingError
from jaxshard.units import is_whole_number

Ranks = Sequence[Sequence[int | None]]


class _Message(NamedTuple):
    sender: int
    receiver: int
    array: int  # in the sender's list
    slot: int  # in the receiver's


def neighbour_exchange(
    arrays: Sequence[Any], axis_name: AxisName, send_to: Ranks, receive_from: Ranks
) -> list[jax.Array]:
    """Rank r sends `arrays[i]` to `send_to[r][i]`, and its result j comes from `receive_from[r][j]`.

    None, or a shorter list, means no partner; that result is zeros. Several messages between two ranks
    arrive in order. All devices run one program, so where result j has different shapes on different
    ranks, each is padded with zeros to the largest.
    """
    if not isinstance(arrays, list | tuple):
        raise ShardingError(f"neighbour_exchange takes a list of arrays, not {type(arrays).__name__}.")
    arrays, devices = list(map(jnp.asarray, arrays)), device_count("neighbour_exchange", axis_name)
    axis_name = axes_of(axis_name)
    messages = _matched(send_to, receive_from, len(arrays), devices)
    results = [
        _blank(slot, [arrays[message.array] for message in messages if message.slot == slot])
        for slot in range(max(map(len, receive_from)))
    ]
    for turn in _rounds(messages, arrays):
        sent = sorted({message.array for message in turn})
        longest = max(arrays[i].size for i in sent)
        which = mine({message.sender: sent.index(message.array) for message in turn}, axis_name)
        packed = lax.select_n(which, *(resized(arrays[i].ravel(), longest, 0) for i in sent))
        arrived = permute(packed, axis_name, [message[:2] for message in turn])
        for array, slot in sorted({message[2:] for message in turn}):
            piece = arrived[: arrays[array].size].reshape(arrays[array].shape)
            for dim, size in enumerate(results[slot].shape):
                piece = resized(piece, size, dim)
            receivers = {message.receiver for message in turn if message[2:] == (array, slot)}
            is_mine = mine([rank in receivers for rank in range(devices)], axis_name)
            results[slot] = jnp.where(is_mine, piece, results[slot])
    return results


def _rounds(messages: list[_Message], arrays: list[jax.Array]) -> list[list[_Message]]:
    """The fewest rounds. A round is as long as its longest message, so sizes mix only to save a round."""

    def coloured(key: Any) -> list[list[_Message]]:
        alike = defaultdict(list)
        for message in messages:
            alike[key(arrays[message.array])].append(message)
        return [
            [group[i] for i in turn]
            for group in alike.values()
            for turn in fewest_rounds([message[:2] for message in group])
        ]

    return min(coloured(lambda x: (x.dtype, x.size)), coloured(lambda x: x.dtype), key=len)


def _matched(send_to: Ranks, receive_from: Ranks, arrays: int, devices: int) -> list[_Message]:
    sent = _positions("send_to", send_to, devices)
    awaited = {pair[::-1]: slots for pair, slots in _positions("receive_from", receive_from, devices).items()}
    for rank, ranks in enumerate(send_to):
        if len(ranks) > arrays:
            raise ShardingError(
                f"neighbour_exchange got {arrays} arrays, but send_to[{rank}] is {ranks}. "
                "List one rank for each."
            )
    for sender, receiver in sorted({*sent, *awaited}):
        given, taken = (len(side.get((sender, receiver), ())) for side in (sent, awaited))
        if given != taken:
            raise ShardingError(
                f"In neighbour_exchange, rank {sender} sends {given} to rank {receiver}, which receives "
                f"{taken} from it: send_to[{sender}] is {send_to[sender]} and receive_from[{receiver}] is "
                f"{receive_from[receiver]}. List each message on both sides."
            )
    return [_Message(a, b, array, slot) for a, b in sent for array, slot in zip(sent[a, b], awaited[a, b])]


def _positions(name: str, table: Any, devices: int) -> dict[tuple[int, ...], list[int]]:
    """(rank, partner) -> where the partner stands in the rank's list."""
    is_list = lambda x: hasattr(x, "__len__") and not isinstance(x, str | dict)
    if not is_list(table) or len(table) != devices or not all(map(is_list, table)):
        raise ShardingError(
            f"neighbour_exchange got {name}={table!r}. "
            f"Give a list of ranks for each of the {devices} devices."
        )
    found: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for rank, partners in enumerate(table):
        for position, partner in enumerate(partners):
            if partner is None:
                continue
            if not is_whole_number(partner) or not 0 <= partner < devices:
                raise ShardingError(
                    f"neighbour_exchange got {name}[{rank}]={partners}. "
                    f"Give ranks from 0 to {devices - 1}, or None."
                )
            found[rank, int(partner)].append(position)
    return found


def _blank(slot: int, arriving: list[jax.Array]) -> jax.Array:
    if len({(x.dtype, x.ndim) for x in arriving}) != 1:
        found = sorted({f"{x.dtype}{list(x.shape)}" for x in arriving})
        raise ShardingError(
            f"neighbour_exchange's result {slot} needs one dtype and one number of dimensions on all ranks, "
            f"but they receive {found or 'nothing'} there. Reorder the lists in receive_from."
        )
    return jnp.zeros(tuple(map(max, zip(*(x.shape for x in arriving)))), arriving[0].dtype)
