"""Gives each distinct id one slot, so that the rows of duplicates can be summed."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxshard.rewrites.sparse.lookups import read_rows, write_rows

# Filling this many words of scratch costs about what sorting one id does.
_SCRATCH_WORDS_PER_ID = 256


def assign_slots(ids: jax.Array, rows: int) -> tuple[jax.Array, jax.Array]:
    """The id in each slot, and the slot of each id. There are as many slots as ids, and the spare ones
    hold `rows`. That id stands for no row, and its own slot is spare or out of range.
    """
    if rows <= _SCRATCH_WORDS_PER_ID * len(ids):
        return _by_first_position(ids, rows)
    return _by_rank(ids, rows)


def _by_first_position(ids: jax.Array, rows: int) -> tuple[jax.Array, jax.Array]:
    positions = lax.iota(jnp.int32, len(ids))
    dimensions = lax.ScatterDimensionNumbers((), (0,), (0,))
    unseen = jnp.full(rows, len(ids), jnp.int32)
    first = lax.scatter_min(unseen, ids[:, None], positions, dimensions, mode="drop")
    slots = jnp.where(ids < rows, read_rows(first, ids), positions)
    return jnp.where(slots == positions, ids, rows), slots


def _by_rank(ids: jax.Array, rows: int) -> tuple[jax.Array, jax.Array]:
    ordered, order = lax.sort((ids, lax.iota(jnp.int32, len(ids))), num_keys=1, is_stable=False)
    is_new = jnp.concatenate([jnp.zeros(1, bool), ordered[1:] != ordered[:-1]])
    ranks = lax.cumsum(is_new.astype(jnp.int32))
    return write_rows(jnp.full_like(ids, rows), ranks, ordered), write_rows(jnp.zeros_like(ids), order, ranks)
