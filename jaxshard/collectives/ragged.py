"""An all-to-all whose pieces have sizes that are known only when it runs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshard.collectives.checks import device_count, dimension
from jaxshard.collectives.rounds import AxisName, axes_of
from jaxshard.errors import ShardingError
from jaxshard.units import is_whole_number


def ragged_all_to_all(
    rows: Any, sizes: Any, axis_name: AxisName, capacity: int | None = None
) -> tuple[jax.Array, jax.Array]:
    """Sends the first `sizes[0]` rows to rank 0, the next `sizes[1]` to rank 1, and so on.

    Gives `capacity` rows, those received in rank order and then zeros, and how many came from each rank.
    The default capacity is the worst case. If a smaller one overflows, the program fails on every device.
    """
    rows, sizes, devices = jnp.asarray(rows), jnp.asarray(sizes), device_count("ragged_all_to_all", axis_name)
    dimension("ragged_all_to_all", "the rows' dimension", 0, rows)
    if sizes.shape != (devices,) or not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise ShardingError(
            f"ragged_all_to_all got sizes of {sizes.dtype}{list(sizes.shape)}. "
            f"Give {devices} integers, one for each rank."
        )
    capacity = devices * len(rows) if capacity is None else capacity
    if not is_whole_number(capacity) or capacity < 1 or not len(rows):
        raise ShardingError(
            f"ragged_all_to_all got {len(rows)} rows and capacity={capacity!r}. Both must be 1 or more."
        )
    axes = axes_of(axis_name)
    table = _checked(lax.all_gather(sizes.astype(np.int32), axes), len(rows), capacity)  # [sender, receiver]
    native, padded = (functools.partial(way, axes=axes, capacity=capacity) for way in (_native, _padded))
    received = lax.platform_dependent(rows, table, cuda=native, tpu=native, default=padded)
    return received, table[:, lax.axis_index(axes)]


def _native(rows: jax.Array, table: jax.Array, axes: AxisName, capacity: int) -> jax.Array:
    me, blank = lax.axis_index(axes), jnp.zeros_like(rows, shape=(capacity, *rows.shape[1:]))
    taken_from, put_at = _starts(table, 1)[me], _starts(table, 0)[me]
    return lax.ragged_all_to_all(rows, blank, taken_from, table[me], put_at, table[:, me], axis_name=axes)


def _padded(rows: jax.Array, table: jax.Array, axes: AxisName, capacity: int) -> jax.Array:
    me, within = lax.axis_index(axes), jnp.arange(min(len(rows), capacity))
    pieces = jnp.take(rows, _starts(table, 1)[me][:, None] + within, 0, mode="clip")
    places = jnp.where(within < table[:, me, None], _starts(table, 0)[:, me, None] + within, capacity)
    blank = jnp.zeros((capacity, *rows.shape[1:]), rows.dtype)
    return blank.at[places].set(lax.all_to_all(pieces, axes, 0, 0), mode="drop")


def _starts(table: jax.Array, dim: int) -> jax.Array:
    return jnp.cumsum(table, dim, dtype=table.dtype) - table


def _checked(table: jax.Array, rows: int, capacity: int) -> jax.Array:
    """Every device has the whole table, so all fail together, and none is left waiting for another."""

    def refuse(table: Any) -> Any:
        table = np.asarray(table, np.int64)
        for rank, sizes in enumerate(table):
            if sizes.min() < 0 or sizes.sum() > rows:
                raise ShardingError(
                    f"ragged_all_to_all got sizes {sizes.tolist()} on rank {rank}, which has {rows} rows. "
                    "Give sizes from 0 up that add up to no more than the rows."
                )
        arriving = table.sum(0)
        raise ShardingError(
            f"ragged_all_to_all would bring {arriving.max()} rows to rank {arriving.argmax()}, over "
            f"capacity={capacity}. Raise it, or leave it out for the worst case."
        )

    is_valid = ((table >= 0) & (table <= rows)).all() & (table.sum(1) <= rows).all()
    is_valid &= (table.sum(0) <= capacity).all()
    fail = lambda table: table + jax.pure_callback(refuse, jax.ShapeDtypeStruct((), table.dtype), table)
    return lax.cond(is_valid, lambda table: table, fail, table)
