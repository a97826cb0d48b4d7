"""Devices agree on a loop wherever it communicates, and a row's predicate stays with its row."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuzz.internals import with_random_plan
from jax import lax
from support import FREE_LINKS, mesh_of, normal, split_like_one_device

import jaxshard


def doublings(limit):
    return lax.while_loop(lambda c: c[0] < limit, lambda c: (2 * c[0], c[1] + 1), (1, 0))[1]


@pytest.mark.parametrize("hardware", [FREE_LINKS, "cpu", "h100"])
@pytest.mark.parametrize("shape", [(10,), (512,), (6, 4)], ids=str)
def test_each_row_makes_its_own_trips(shape, hardware):
    limits = np.arange(np.prod(shape), dtype=np.int32).reshape(shape) * 3
    split_like_one_device(jnp.vectorize(doublings), limits, hardware=hardware)


@pytest.mark.parametrize("seed", range(12))
def test_rows_may_be_carried_apart_from_their_predicate(seed):
    fn, limits = jax.vmap(doublings), np.arange(7, dtype=np.int32) * 5
    run, _ = with_random_plan(fn, [limits], mesh_of(4, 2), np.random.default_rng(seed))
    np.testing.assert_array_equal(run(limits)[0], fn(limits))


@pytest.mark.parametrize(
    "around",
    [
        lambda call, x: lax.map(call, x),
        lambda call, x: lax.map(lambda row: lax.cond(row[0] > 0, call, call, row), x),
        lambda call, x: lax.map(lambda rows: lax.map(call, rows), x.reshape(5, 2, -1)),
        lambda call, x: jax.vmap(call)(x),
    ],
)
def test_a_callback_in_a_loop_sees_each_row_once(around):
    seen, x = [], normal(0, 10, 4)
    note = lambda row: (seen.append(np.array(row)), -np.asarray(row))[1]
    call = lambda row: jax.pure_callback(
        note, jax.ShapeDtypeStruct((4,), "f4"), row, vmap_method="sequential"
    )
    result = jaxshard.parallelize(lambda x: jnp.sin(around(call, x)), hardware=FREE_LINKS)(x)
    np.testing.assert_allclose(np.reshape(result, x.shape), np.sin(-x), atol=1e-6)
    np.testing.assert_array_equal(seen, x)
