import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from jax.sharding import PartitionSpec as P
from support import FREE_LINKS, mesh_of
from table_support import (
    ADAGRAD,
    ALL,
    ARRAY,
    DIM,
    OPTIMIZERS,
    ROWS,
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


@pytest.mark.parametrize(
    ("name", "cache_rows", "kind", "prefetch"),
    [
        ("sgd", 24, "memory", False),
        ("adagrad", 24, "memory", True),
        ("adagrad", 61, "memory", False),
        ("adagrad", ROWS, "memory", True),
        ("sgd", 24, "lmdb", True),
        ("adagrad", 24, "lmdb", False),
        ("sgd", 24, "valkey", False),
        ("adagrad", 24, "valkeys", True),
    ],
)
def test_training_equals_dense_training(name, cache_rows, kind, prefetch, store_of):
    table = Table.from_array(ARRAY, cache_rows, store_of(kind), host_cache=3000)
    step = parallel(OPTIMIZERS[name], hardware=FREE_LINKS)
    state = train(
        step, state_of(table, OPTIMIZERS[name]), step.prefetch(batches()) if prefetch else batches()
    )
    assert_trained_alike(state, dense_result(name))
    statistics, distinct = table.statistics, [len(np.unique(batch["ids"])) for batch in batches()]
    assert statistics.hits + statistics.rows_loaded == sum(distinct)
    assert statistics.rows_prefetched == prefetch * (statistics.rows_loaded - distinct[0])
    assert (statistics.rows_written > 0) == (cache_rows < ROWS)
    assert f"hit rate {statistics.hit_rate:.1%}" in str(statistics)


def like_dense(optimizer=ADAGRAD, loss=loss, array=ARRAY, tolerance=2e-5, **options):
    dense = train(jax.jit(step_of(optimizer, loss)), state_of(array, optimizer), batches(5))
    state = state_of(Table.from_array(array, 61), optimizer)
    state = train(parallel(optimizer, loss, hardware=FREE_LINKS, **options), state, batches(5))
    assert_trained_alike(state, dense, tolerance=tolerance)


def test_every_way_to_look_up_at_once():
    def loss(params, batch):
        items, ids = params["items"], batch["ids"]
        embed = nn.Embed(ROWS, DIM).apply({"params": {"embedding": items}}, ids[:, 0])
        clipped = jnp.take(items, 2 * ids[:, 1], axis=0, mode="clip")
        bags = jax.ops.segment_sum(items[-1 - ids[:, 2]] * (ids[:, 2:] % 2), jnp.arange(8) // 2, 8)
        again = jax.checkpoint(lambda items, ids: jnp.sin(items[ids]))(items, ids[:, 0])
        single = (
            items[ids[0, 0]]
            + items[7]
            + items[ids[:, 1], 2][:, None]
            + jax.vmap(lambda i: items[i])(ids[:, 0])
        )
        return jnp.mean((jnp.tanh(embed + clipped + bags + again + single) @ params["w"] - batch["y"]) ** 2)

    like_dense(loss=loss)


def test_clipping_and_a_schedule():
    like_dense(optax.chain(optax.clip_by_global_norm(0.1), optax.adagrad(optax.linear_schedule(0.5, 0.1, 4))))


def test_bfloat16_rows():
    like_dense(array=ARRAY.astype(jnp.bfloat16), tolerance=3e-2)


@pytest.mark.parametrize("shape", [(2, 4), (3,)])
def test_other_meshes(shape):
    like_dense(mesh=mesh_of(*shape), in_shardings=(P(), None))


def test_under_a_mesh_with_explicit_axes():
    step = parallel()
    with jax.set_mesh(jax.make_mesh((4, 2), ("a", "b"))):
        state = train(step, state_of(Table.from_array(ARRAY, 24)), batches())
        assert_trained_alike(state, dense_result())


def test_two_tables_and_an_array_with_one_gradient():
    def step(params, ids):
        grads = jax.grad(lambda p: jnp.sin(p["a"][ids] + p["b"][ids] + p["c"][ids]).sum())(params)
        return {name: params[name] - 0.1 * grads[name] for name in params}

    dense = {"a": ARRAY, "b": 2 * ARRAY, "c": 3 * ARRAY}
    state = {"a": Table.from_array(ARRAY, 24), "b": Table.from_array(2 * ARRAY, 61), "c": 3 * ARRAY}
    split = jaxshard.parallelize(step, donate_argnums=0)
    for batch in batches(4):
        dense, state = jax.jit(step)(dense, batch["ids"]), split(state, batch["ids"])
    assert_trained_alike(state, dense)


def test_row_wise_state_and_direct_writes():
    def step(table, sums, ids):
        grads = jax.grad(lambda table: jnp.sin(table[ids]).sum())(table)
        sums = jnp.asarray(sums) + jnp.mean(jnp.square(grads), axis=1)
        table = jnp.asarray(table) - jnp.asarray(grads) / jnp.sqrt(sums)[:, None]
        return table.at[ids[0] // 2].set(0.5), sums

    sums_of = lambda table: jax.tree.map(lambda x: jnp.ones(len(x)), table)
    dense, table = (ARRAY, sums_of(ARRAY)), Table.from_array(ARRAY, 61)
    state, split = (table, sums_of(table)), jaxshard.parallelize(step, donate_argnums=(0, 1))
    for batch in batches(5):
        dense, state = jax.jit(step)(*dense, batch["ids"]), split(*state, batch["ids"])
    assert_trained_alike(state, dense)


def test_lazy_adam_and_an_average_move_only_the_rows_looked_up():
    adam = optax.adamw(0.05)

    def step(state, batch):
        trained, value = step_of(adam)(state[0], batch)
        return (trained, optax.incremental_update(trained[0], state[1], 0.5)), value

    start = lambda items: (state_of(items, adam), jax.tree.map(jnp.copy, state_of(items, adam)[0]))
    dense = start(ARRAY)
    for batch in batches(6):
        is_seen = np.isin(ALL, batch["ids"])[:, None]
        keep = lambda new, old, is_seen=is_seen: np.where(is_seen, new, old) if new.ndim == 2 else new
        dense = jax.tree.map(keep, jax.jit(step)(dense, batch)[0], dense)
    state = start(Table.from_array(ARRAY, 24, lazy=True))
    assert_trained_alike(train(jaxshard.parallelize(step, donate_argnums=0), state, batches(6)), dense)


def test_a_frozen_table_and_labels():
    labels = lambda params: {"items": jax.tree.map(lambda _: "frozen", params["items"]), "w": "trained"}
    like_dense(optax.multi_transform({"frozen": optax.set_to_zero(), "trained": optax.adam(0.1)}, labels))


def test_a_new_optimizer_starts_afresh_and_a_copied_state_goes_on():
    dense, step = dense_result(), parallel()
    dense = train(jax.jit(step_of(ADAGRAD)), (dense[0], ADAGRAD.init(dense[0])), batches(6, seed=2))
    state = train(step, state_of(Table.from_array(ARRAY, 24)), batches(6))
    params, _ = train(step, jax.tree.map(jnp.copy, state), batches()[6:])
    assert_trained_alike(train(step, (params, jax.jit(ADAGRAD.init)(params)), batches(6, seed=2)), dense)


def test_evaluation_check_and_plan_change_nothing():
    step, table = parallel(hardware=FREE_LINKS), Table.from_array(ARRAY, 24)
    state = train(step, step.place(state_of(table), batches()[0])[0], batches())
    cache, slots = jax.tree.leaves(state[0]["items"])[0], table._handle.directory.ids.copy()
    assert {shard.data.shape for shard in cache.addressable_shards} == {(3, DIM)}
    everything = {"ids": ALL.reshape(-1, 5), "y": np.zeros(40, np.float32)}
    evaluate = jaxshard.parallelize(loss, hardware=FREE_LINKS)
    np.testing.assert_allclose(evaluate(state[0], everything), loss(dense_result()[0], everything), rtol=1e-5)
    evaluate.check(state[0], everything)
    step.check(state, batches()[0])
    plan = step.plan(jax.eval_shape(lambda: state), batches()[0])
    assert jax.tree.structure(plan.in_shardings) == jax.tree.structure((state, batches()[0]))
    assert not cache.is_deleted() and (table._handle.directory.ids == slots).all()
    assert_trained_alike(state, dense_result())
    state = train(parallel(plan=plan), state, batches(14)[12:])
    assert cache.is_deleted()
    assert_trained_alike(state, dense_result(count=14))


def test_a_working_set_grows_with_the_batches():
    array = np.random.default_rng(0).standard_normal((6000, DIM)).astype(np.float32)
    data = [
        {"ids": np.arange(6000).reshape(-1, 3) % n, "y": np.ones(2000, np.float32)} for n in (10, 6000, 50)
    ]
    dense = train(jax.jit(step_of(ADAGRAD)), state_of(array), data)
    state = train(parallel(), state_of(Table.from_array(array)), data)
    assert_trained_alike(state, dense, np.arange(6000))


def test_prefetch_survives_reused_buffers_changed_batches_and_errors():
    def loader():
        buffer = batches()[0]
        for batch in batches():
            buffer["ids"][:], buffer["y"][:] = ROWS - 1 - batch["ids"], batch["y"]
            yield buffer
        raise KeyError("the end")

    step, state = parallel(), state_of(Table.from_array(ARRAY, 24))
    with pytest.raises(KeyError, match="the end"):
        for batch in step.prefetch(loader()):
            batch["ids"][:] = ROWS - 1 - batch["ids"]
            state, _ = step(state, batch)
    assert_trained_alike(state, dense_result())


def test_an_interrupt_after_a_step_has_begun_waits_for_the_next_call(monkeypatch):
    def interrupt(ids):
        raise KeyboardInterrupt

    step, table = parallel(), Table.from_array(ARRAY, 24)
    state = state_of(table)
    monkeypatch.setattr(table._handle, "stage", interrupt)
    with pytest.raises(KeyboardInterrupt):
        for batch in step.prefetch(batches()):
            state, _ = step(state, batch)
    assert_trained_alike(train(step, state, batches()[1:]), dense_result())


def test_a_flax_train_state_with_a_hash_table():
    table = Table(DIM, cache_rows=8)
    ids, embed = np.array([-5, 2**50, 2**50]), nn.Embed(*table.shape)
    want = table.read(ids) - [[1], [2], [2]]

    @jaxshard.parallelize(donate_argnames="state")
    def step(state, *, ids):
        grads = jax.grad(lambda params: embed.apply({"params": params}, ids).sum())(state.params)
        return state.apply_gradients(grads=grads), optax.tree.norm(grads)

    state, norm = step(
        TrainState.create(apply_fn=None, params={"embedding": table}, tx=optax.sgd(1.0)), ids=ids
    )
    np.testing.assert_allclose(state.params["embedding"].read(ids), want, atol=1e-6)
    np.testing.assert_allclose(norm, np.sqrt(5 * DIM), rtol=1e-6)


def test_nothing_compiles_after_the_first_step(caplog):
    step, data = parallel(), batches()
    with jax.log_compiles():
        state = train(step, state_of(Table.from_array(ARRAY, 40)), data[:1])
        assert "Compiling" in caplog.text
        caplog.clear()
        state = train(step, state, data[1:])
    assert "Compiling" not in caplog.text and state[0]["items"].statistics.rows_written > 0
