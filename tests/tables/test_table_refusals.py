import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from table_support import (
    ADAGRAD,
    ALL,
    ARRAY,
    DIM,
    ROWS,
    assert_trained_alike,
    batches,
    dense_result,
    parallel,
    state_of,
    step_of,
    train,
)

import jaxshard
from jaxshard import ShardingError, Table

IDS = np.arange(8)


def test_bad_batches_are_refused_and_training_goes_on():
    step = parallel()
    state = train(step, state_of(Table.from_array(ARRAY, 24)), batches(6))
    for wrong in (ROWS, -ROWS - 1, 2**32):
        with pytest.raises(ShardingError, match=rf"table_support.py:\d+: the id {wrong} is out of range"):
            step(state, {**batches()[0], "ids": np.full((8, 3), wrong)})
        with pytest.raises(ShardingError, match=f"the id {wrong} is out of range"):
            state[0]["items"].read([wrong])
    with pytest.raises(ShardingError, match=r"state\[0\]\['items'\].*cache_rows=32"):
        step(state, {**batches()[0], "ids": np.arange(32).reshape(8, 4)})
    with pytest.raises(ShardingError, match=r"state\[0\]\['items'\].*donate_argnums"):
        jaxshard.parallelize(step_of(ADAGRAD))(state, batches()[0])
    with pytest.raises(ShardingError, match="memory limit"):
        parallel(memory_limit=10)(state, batches()[0])
    with pytest.raises(ShardingError, match="not one program"):
        step.lower(state, batches()[0])
    later = train(step, state, batches()[6:])
    with pytest.raises(ShardingError, match="donated"):
        step(state, batches()[0])
    assert_trained_alike(later, dense_result())


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda t, ids: t[ids] @ t.T, "transpose takes all of t"),
        (lambda t, ids: jnp.sum(t**2), "reduce_sum takes all of t"),
        (lambda t, ids: t[:5], "slice takes all of t"),
        (lambda t, ids: t[:, ids], "gather takes all of t"),
        (lambda t, ids: (t * ARRAY)[ids], "another array"),
        (lambda t, ids: lax.map(lambda i: t[i], ids), "before the loop"),
        (lambda t, ids: t[t[ids].argmax(1)], "depend on a Table's rows"),
        (lambda t, ids: t * 0.5, "lazy=True"),
        (lambda t, ids: t.sum(1), "replaces no argument"),
    ],
)
def test_uses_that_are_not_lookups(use, message):
    with pytest.raises(ShardingError, match=rf"test_table_refusals.py:\d+: .*{message}"):
        jaxshard.parallelize(use, donate_argnums=0)(Table(DIM, ROWS, 24), IDS)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (optax.adam(0.1), "lazy=True"),
        (optax.sgd(0.1, momentum=0.9), "lazy=True"),
        (optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1)), "lazy=True"),
        (optax.adafactor(0.1), "Adafactor"),
    ],
)
def test_optimizers_that_move_other_rows(optimizer, message):
    with pytest.raises(ShardingError, match=message):
        parallel(optimizer)(state_of(Table(DIM, ROWS, 24), optimizer), batches()[0])


def test_a_table_has_one_version_and_no_gradient_of_its_own():
    table = Table(DIM, cache_rows=24)
    with pytest.raises(ShardingError, match="is a gradient"):
        jaxshard.parallelize(jax.grad(lambda t, ids: t[ids].sum()))(table, IDS)
    with pytest.raises(ShardingError, match="two versions"):
        jaxshard.parallelize(lambda t, ids: (t, t.at[ids].add(1.0)), donate_argnums=0)(table, IDS)
    with pytest.raises(ShardingError, match="Pass it once"):
        jaxshard.parallelize(lambda t, u, ids: t.at[ids].add(u[ids]), donate_argnums=0)(table, table, IDS)


@pytest.mark.parametrize("cache_rows", [24, ROWS])
def test_the_cache_never_passes_for_the_table(cache_rows):
    table, look_up = Table.from_array(ARRAY, cache_rows), lambda table, ids: table[ids]
    np.testing.assert_array_equal(table[ALL - ROWS], ARRAY)
    for misuse in (
        lambda: jax.jit(look_up)(table, IDS),
        lambda: jax.jit(lambda: table[IDS])(),
        lambda: jax.jit(jaxshard.parallelize(look_up))(table, IDS),
        lambda: jaxshard.parallelize(lambda ids: table[ids])(IDS),
        lambda: jnp.take(table, IDS, axis=0),
        lambda: np.asarray(table),
        lambda: table + 1,
        lambda: pickle.dumps(table),
        lambda: jax.tree.map(jnp.abs, table).read(IDS),
        lambda: jaxshard.parallelize(look_up)(jax.tree.map(lambda x: 2 * x, table), IDS),
    ):
        with pytest.raises(ShardingError):
            misuse()


def test_a_copy_from_before_an_update_is_refused():
    state = train(parallel(), state_of(Table.from_array(ARRAY, 24)), batches(1))
    old = jax.tree.map(jnp.copy, state)
    train(parallel(), state, batches(1))
    with pytest.raises(ShardingError, match="before an update"):
        old[0]["items"].read(IDS)


@pytest.mark.parametrize(
    "options",
    [
        {"dim": 0},
        {"rows": 2**40},
        {"cache_rows": "lots"},
        {"cache_rows": 1.5},
        {"cache_rows": 2**30, "dim": 2**16},
        {"store": []},
        {"init": 0.1},
        {"dtype": int},
        {"admit_after": 0},
        {"expire_after": -1},
    ],
)
def test_bad_options(options):
    with pytest.raises(ShardingError, match=f"^{next(iter(options))} is"):
        Table(**{"dim": DIM, **options})


def test_a_cache_given_as_a_size():
    assert jax.tree.leaves(Table(DIM, cache_rows="1KiB"))[0].nbytes == 1024


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_function_that_changes_only_rows_outside_the_cache_is_refused(value, tmp_path):
    array = ARRAY.copy()
    array[-1] = value
    table = Table.from_array(array, 24)
    cleaned = jax.tree.map(jnp.nan_to_num, table)
    for use in (
        lambda: cleaned.read([-1]),
        lambda: jaxshard.parallelize(lambda t, ids: t[ids])(cleaned, ALL),
        lambda: jaxshard.parallelize(lambda t, ids: t.at[ids].add(1.0), donate_argnums=0)(cleaned, IDS),
        lambda: jaxshard.save(tmp_path, cleaned),
    ):
        with pytest.raises(ShardingError, match="outside a step"):
            use()
    np.testing.assert_array_equal(table.read(ALL), array)


@pytest.mark.parametrize("change", [lambda x: x.clip(-1000, 1000), lambda x: jnp.where(abs(x) < 1e-4, 0, x)])
def test_a_function_of_only_huge_or_tiny_values_is_refused(change):
    with pytest.raises(ShardingError, match="computed from the cache"):
        jax.tree.map(change, Table.from_array(ARRAY, 24)).read(IDS)


def test_a_cast_made_outside_a_step_is_not_trained():
    half = jax.tree.map(lambda x: x.astype(jnp.bfloat16), Table.from_array(ARRAY, 24))
    with pytest.raises(ShardingError, match="Cast the rows inside the step"):
        parallel()(state_of(half), batches()[0])
