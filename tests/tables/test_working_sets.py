"""Each device's part of a working set holds the rows that it caches."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import FREE_LINKS, integers, mesh_of, normal
from table_support import (
    ADAGRAD,
    ARRAY,
    DIM,
    OPTIMIZERS,
    assert_trained_alike,
    batches,
    dense_result,
    loss,
    parallel,
    state_of,
    step_of,
    train,
)

import jaxshard
from jaxshard import Table

TALL = normal(0, 20_000, DIM)


def batch_of(ids):
    return {"ids": np.reshape(ids, (-1, 3)), "y": np.ones(np.size(ids) // 3, np.float32)}


def assert_trains_like_dense(step, table, data):
    state, dense = train(step, state_of(table), data), train(jax.jit(step_of(ADAGRAD)), state_of(TALL), data)
    assert_trained_alike(state, dense, np.arange(len(TALL)))
    return state, dense


@pytest.mark.parametrize("mesh", [(8,), (2, 4), (3,)], ids=str)
def test_rows_in_groups_train_and_evaluate_like_dense_ones(mesh):
    options = {"mesh": mesh_of(*mesh), "hardware": FREE_LINKS}
    data = [batch_of(integers(seed, 6000, 3 * 1024)) for seed in range(4)]
    state, dense = assert_trains_like_dense(parallel(**options), Table.from_array(TALL, 4008), data)
    half_cached = batch_of(integers(9, 9000, 3 * 1024))
    got = jaxshard.parallelize(loss, **options)(state[0], half_cached)
    np.testing.assert_allclose(got, loss(dense[0], half_cached), rtol=1e-5)


def test_only_a_devices_share_of_the_working_set_travels():
    batch, row_bytes, cache_rows = batch_of(np.arange(3 * 4096)), 64 * 4, 1 << 18
    params = {"items": Table(64, cache_rows=cache_rows), "w": np.ones(64, np.float32)}
    plan = parallel(hardware="cpu").plan((params, ADAGRAD.init(params)), batch)
    assert plan.wire_bytes < 0.5 * batch["ids"].size * row_bytes
    assert plan.peak_bytes < 1.25 * 2 * cache_rows * row_bytes / 8


def test_a_batch_that_lies_on_one_device_outgrows_a_saved_plan():
    table, filling = Table.from_array(TALL, 4800), [batch_of(np.arange(600) + 600 * i) for i in range(8)]
    plan = parallel(hardware=FREE_LINKS).plan(state_of(table), filling[0])
    on_first_device = np.flatnonzero(table._handle.cache.rows_of(np.arange(4800)) < 600)
    assert_trains_like_dense(parallel(plan=plan), table, [*filling, batch_of(on_first_device), filling[0]])
    assert (table._handle.cache.rows_of(table._handle.directory.find(on_first_device)) < 600).all()


def test_a_saved_plan_with_one_group_opens_and_asks_for_a_new_search():
    """Never write this file again: it stands for those that users have."""
    plan = jaxshard.Plan.load(Path(__file__).with_name("plan_with_one_group.json"))
    assert plan.arguments[-1].shape == (32,)
    state = state_of(Table.from_array(ARRAY, 24))
    with pytest.raises(jaxshard.ShardingError, match="search again"):
        parallel(plan=plan)(state, batches()[0])
    assert_trained_alike(train(parallel(), state, batches()), dense_result())


def test_a_narrow_id_finds_its_place_in_a_large_working_set():
    def row_and_total(table, ids, k):
        return jax.lax.dynamic_index_in_dim(jnp.asarray(table), k), table[ids].sum()

    step, table = jaxshard.parallelize(row_and_total), Table.from_array(TALL, 4096)
    np.testing.assert_array_equal(step(table, np.arange(1000), np.uint8(3))[0], TALL[3:4])


def test_places_are_not_promised_to_be_sorted():
    step = jaxshard.parallelize(lambda table, ids: jnp.take(table, ids, 0, indices_are_sorted=True))
    np.testing.assert_array_equal(step(Table.from_array(TALL, 4096), np.arange(1000)), TALL[:1000])
    (runner,) = step._cache.kinds[0]._runners.values()
    assert [op.params["indices_are_sorted"] for op in runner.shortening.program({}).ops] == [False]


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("bags", [0, 8])
def test_a_table_with_no_lookup_stays_as_it_is(name, bags):
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), OPTIMIZERS[name])
    total = lambda params, ids: jnp.sin(params["used"][ids]).sum()
    states = []
    for step, table in (
        (parallel(optimizer, total), Table.from_array),
        (step_of(optimizer, total), jnp.array),
    ):
        params = {"used": table(ARRAY), "unused": table(ARRAY)}
        states.append(train(step, (params, optimizer.init(params)), [integers(0, 200, bags, 3)] * 2))
    assert_trained_alike(*states)


def test_zero_times_nan_spreads_in_an_array_as_tall_as_the_table():
    step = jaxshard.parallelize(lambda table, ids, x, y: table[ids].sum() + (x + 0.0 * y))
    x, y = (np.full(len(ARRAY), fill, np.float32) for fill in (1, np.nan))
    assert np.isnan(step(Table.from_array(ARRAY), np.arange(4), x, y)).all()
