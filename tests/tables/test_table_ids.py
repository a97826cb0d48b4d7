import jax
import jax.numpy as jnp
import numpy as np
import pytest
from table_support import (
    ADAGRAD,
    ALL,
    ARRAY,
    DIM,
    ROWS,
    assert_trained_alike,
    batches,
    parallel,
    state_of,
    step_of,
    train,
)

import jaxshard
from jaxshard import ShardingError, Table

# Many of these are equal in their low 32 bits.
WIDE = np.concatenate([[-(2**63), 2**63 - 1, -1, 0], (ALL[4:] - 100) * 2**40 + 5])
INIT = jax.nn.initializers.normal(1.0)


def test_a_hash_table_trains_like_the_array_of_its_first_rows():
    first = Table(DIM, cache_rows=8, init=INIT).read(WIDE[::-1])[::-1]
    assert len(np.unique(first, axis=0)) == ROWS and 0.9 < first.std() < 1.1
    assert (Table(DIM, cache_rows=8, init=INIT, seed=1).read(WIDE) != first).all()
    dense = train(jax.jit(step_of(ADAGRAD)), state_of(first), batches())
    data = [{**batch, "ids": WIDE[batch["ids"]]} for batch in batches()]
    state = train(parallel(), state_of(Table(DIM, cache_rows=24, init=INIT)), data)
    assert_trained_alike(state, dense, WIDE)


def test_reading_and_evaluating_insert_nothing():
    table = Table(DIM, cache_rows=8)
    looked_up = jaxshard.parallelize(lambda table, ids: jnp.take(table, ids, axis=0))(table, WIDE)
    np.testing.assert_array_equal(looked_up, table[WIDE])
    assert not list(table._handle.backing.store.scan()) and (table._handle.directory.find(WIDE) < 0).all()


def test_arithmetic_and_masks_on_wide_ids_are_done_in_64_bits():
    def model(table, ids):
        return table[ids % ROWS] * (ids != 5)[:, None] + table[(jnp.sort(ids) >> 40) % 7] + (ids % 3)[:, None]

    ids = np.concatenate([WIDE, [5]])
    want = ARRAY[ids % ROWS] * (ids != 5)[:, None] + ARRAY[(np.sort(ids) >> 40) % 7] + (ids % 3)[:, None]
    np.testing.assert_allclose(jaxshard.parallelize(model)(Table.from_array(ARRAY, 24), ids), want, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.uint32, np.uint64])
def test_ids_of_other_types(dtype):
    table, ids = Table(DIM, cache_rows=8), np.array([0, 3, np.iinfo(dtype).max, np.iinfo(dtype).min], dtype)
    both = jaxshard.parallelize(lambda table, ids: (table[ids], jnp.take(table, ids, axis=0)))
    np.testing.assert_array_equal(both(table, ids), [table.read(ids)] * 2)


def test_wide_ids_with_x64():
    table = Table(DIM, cache_rows=8)
    want = table.read(WIDE)
    with jax.enable_x64(True):
        np.testing.assert_array_equal(
            jaxshard.parallelize(lambda t, ids: t[ids])(table, jnp.asarray(WIDE)), want
        )


def test_ids_drawn_inside_the_step():
    draw = lambda table, key: table[jax.random.randint(key, (16,), 0, ROWS)]
    split, table = jaxshard.parallelize(draw), Table.from_array(ARRAY, 24)
    for key in jax.random.split(jax.random.key(0)):
        np.testing.assert_array_equal(split(table, key), draw(ARRAY, key))


def test_any_other_use_of_a_wide_id_raises():
    model, table = (
        jaxshard.parallelize(lambda table, ids: table[ids] * ids[:, None]),
        Table(DIM, cache_rows=8),
    )
    np.testing.assert_array_equal(model(table, np.array([2])), 2 * table.read([2]))
    with pytest.raises(ShardingError, match=rf"test_table_ids.py:\d+: .* the id {2**40}"):
        model(table, np.array([2**40]))


@pytest.mark.parametrize(("kind", "cache_rows"), [("memory", 6), ("memory", 64), ("lmdb", 6), ("valkey", 6)])
def test_admission_and_expiry(kind, cache_rows, store_of, tmp_path):
    zeros, data = jax.nn.initializers.zeros, np.random.default_rng(0).integers(0, 20, (40, 6))
    make = lambda store: Table(
        1, None, cache_rows, store, zeros, host_cache=500, admit_after=2, expire_after=3
    )
    count = jaxshard.parallelize(lambda table, ids: table.at[ids].add(1.0), donate_argnums=0)
    table, want, seen, last = make(store_of(kind)), np.zeros(20), np.zeros(20), np.zeros(20)
    for number, ids in enumerate(count.prefetch(data)):
        table = count(table, ids)
        seen[ids], last[ids] = seen[ids] + 1, number
        np.add.at(want, ids[seen[ids] >= 2], 1)
        want[last <= number - 3] = seen[last <= number - 3] = 0
        if number == 20:
            jaxshard.save(tmp_path / "saved", table)
            table = jaxshard.restore(tmp_path / "saved", like=table)
        np.testing.assert_array_equal(table.read(np.arange(20))[:, 0], want)
    table.flush()
    assert sorted(np.concatenate(list(table._handle.backing.store.scan()))) == list(np.flatnonzero(want))
    assert table.statistics.rows_expired > 0


def test_frequent_rows_stay_in_the_cache():
    table, step = (
        Table(1, cache_rows=8),
        jaxshard.parallelize(lambda t, ids: t.at[ids].add(1.0), donate_argnums=0),
    )
    for first in [0, 0, 0, 10, 20, 30, 40]:
        table = step(table, first + np.arange(4))
    loaded = table.statistics.rows_loaded
    assert step(table, np.arange(4)).statistics.rows_loaded == loaded == 20


def test_a_branch_that_ids_do_not_take_is_not_run():
    eqx = pytest.importorskip("equinox")
    look_up = jaxshard.parallelize(lambda table, ids: table[eqx.error_if(ids, ids < 0, "negative id")])
    table, ids = Table.from_array(ARRAY, 24), np.arange(16)
    np.testing.assert_array_equal(look_up(table, ids), ARRAY[ids])
    with pytest.raises(Exception, match="negative id"):
        look_up(table, ids - 1)


def test_ids_and_rows_pass_through_shard_maps_on_a_mesh_of_their_own():
    mesh, spec = jax.sharding.Mesh(jax.devices(), "d"), jax.P("d")
    shifted = jax.shard_map(lambda x: x + jax.lax.axis_index("d"), mesh=mesh, in_specs=spec, out_specs=spec)
    model, ids = lambda table, ids: shifted(table[shifted(ids)]), np.arange(16)
    got = jaxshard.parallelize(model)(Table.from_array(ARRAY, 24), ids)
    np.testing.assert_allclose(got, jax.jit(model)(ARRAY, ids), atol=1e-6)
