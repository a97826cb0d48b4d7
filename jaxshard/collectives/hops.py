"""Runs the collectives of a reshard, its *hops*, on one device's shard."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshard.collectives.exact import as_bits
from jaxshard.collectives.rounds import fewest_rounds, mine, permute, resized, rows_at
from jaxshard.collectives.routes import Hop
from jaxshard.ir.layout import Grid, Layout
from jaxshard.ir.program import Shape


def take_hop(x: Any, hop: Hop, shape: Shape, grid: Grid) -> jax.Array:
    """`x` is a shard, in the layout `hop.before`, of an array whose global shape is `shape`."""
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        bits = jax.random.key_data(x)
        tail = bits.shape[x.ndim :]
        before, after = (Layout(layout.dims + ((),) * len(tail)) for layout in (hop.before, hop.after))
        moved = take_hop(bits, hop._replace(before=before, after=after), shape + tail, grid)
        return jax.random.wrap_key_data(moved, impl=jax.random.key_impl(x))
    local = hop.after.local_shape(shape, grid)
    if 0 in shape:
        return jnp.zeros(local, x.dtype)
    match hop.kind:
        case "psum":
            return summed(x, hop)
        case "disperse":
            return jnp.where(lax.axis_index(hop.axes) == 0, x, jnp.zeros((), x.dtype))
        case "ppermute":
            return _move_tiles(jnp.asarray(x), hop, local, grid)
        case "all_gather":
            joined = lax.all_gather(x, hop.axes, axis=hop.joined_dim, tiled=True)
            return resized(joined, local[hop.joined_dim], hop.joined_dim)
    dim = hop.split_dim
    x = resized(x, local[dim] * grid.count(hop.axes), dim)
    if hop.kind == "slice":
        return rows_at(x, lax.axis_index(hop.axes) * local[dim], local[dim], dim)
    if hop.kind == "psum_scatter":
        return summed(x, hop, dim)
    joined = lax.all_to_all(x, hop.axes, dim, hop.joined_dim, tiled=True)
    return resized(joined, local[hop.joined_dim], hop.joined_dim)


def summed(x: Any, hop: Hop, scattered_dim: int | None = None) -> jax.Array:
    def total(parts: Any) -> jax.Array:
        if scattered_dim is None:
            return lax.psum(parts, hop.axes)
        return lax.psum_scatter(parts, hop.axes, scatter_dimension=scattered_dim, tiled=True)

    return as_bits(total, x) if hop.is_exact else total(x)


def _move_tiles(x: jax.Array, hop: Hop, local: Shape, grid: Grid) -> jax.Array:
    """Cuts both layouts into equal tiles, and sends each straight to the devices that need it."""
    tile = tuple(map(math.gcd, x.shape, local))
    sizes = [grid.count([axis]) for axis in hop.axes]
    places = [dict(zip(hop.axes, place)) for place in np.ndindex(*sizes)]
    messages = []  # sender, receiver, the corner in the sender's shard, the corner in the receiver's
    for receiver, place in enumerate(places):
        for corner in itertools.product(*(range(0, size, step) for size, step in zip(local, tile))):
            owner, held = dict(place), []
            for offset, size, have, before, after in zip(
                corner, local, x.shape, hop.before.dims, hop.after.dims
            ):
                block, start = divmod(_rank(place, after, grid) * size + offset, have)
                owner.update(zip(before, np.unravel_index(block, [grid.count([axis]) for axis in before])))
                held.append(start)
            messages.append((_rank(owner, hop.axes, grid), receiver, held, corner))
    result, me = jnp.zeros(local, x.dtype), lax.axis_index(hop.axes)
    for indices in fewest_rounds([message[:2] for message in messages]):
        turn = [messages[i] for i in indices]
        origin = mine({sender: held for sender, _, held, _ in turn}, hop.axes)
        arrived = lax.dynamic_slice(x, list(origin), tile)
        if any(sender != receiver for sender, receiver, *_ in turn):
            arrived = permute(arrived, hop.axes, [message[:2] for message in turn])
        corners = {receiver: corner for _, receiver, _, corner in turn}
        destination = list(mine(corners, hop.axes))
        if len(corners) < len(places):
            arrived = jnp.where(
                jnp.isin(me, np.array(list(corners))), arrived, lax.dynamic_slice(result, destination, tile)
            )
        result = lax.dynamic_update_slice(result, arrived, destination)
    return result


def _rank(place: dict[str, Any], axes: tuple[str, ...], grid: Grid) -> int:
    rank = 0
    for axis in axes:
        rank = rank * grid.count([axis]) + int(place[axis])
    return rank
