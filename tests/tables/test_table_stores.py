import contextlib
import resource
import sys

import numpy as np
import optax
import pytest
from table_support import (
    ALL,
    ARRAY,
    DIM,
    ROWS,
    assert_trained_alike,
    batches,
    dense_result,
    parallel,
    state_of,
    train,
)

import jaxshard
from jaxshard import ShardingError, Table
from jaxshard.tables.index import spread
from jaxshard.tables.stores.opening import open_store, parse


@pytest.mark.parametrize("kind", ["memory", "lmdb", "valkeys"])
def test_a_store_acts_as_a_dict(kind, store_of):
    rng, model = np.random.default_rng(0), {}
    with contextlib.closing(open_store(parse(store_of(kind)), None, host_cache=1500)) as store:
        for turn in range(150):
            ids, width = (rng.permutation(120)[: rng.integers(0, 30)] - 60) << 40, 4 + 4 * (turn // 60)
            records, lengths = store.get(ids, width)
            assert [bytes(r[:n]) for r, n in zip(records, lengths)] == [model.get(i, b"") for i in ids]
            if turn % 5 == 4:
                store.delete(ids)
                model = {i: record for i, record in model.items() if i not in ids}
            else:
                store.put(ids, records := rng.integers(0, 3, (len(ids), width), np.uint8))
                model.update(zip(ids, map(bytes, records)))
        assert sorted(np.concatenate(list(store.scan()))) == sorted(model)


def test_ids_are_spread_as_in_every_release():
    assert spread(np.array([0, 1, 2, 3, -1, 2**40]), 7).tolist() == [0, 1, 3, 3, 2, 0]


def test_lmdb_grows_past_its_first_map(tmp_path):
    array = np.random.default_rng(0).standard_normal((40_000, 96), np.float32)
    Table.from_array(array, 8, tmp_path, host_cache="1MB").close()
    with contextlib.closing(Table(96, len(array), 8, tmp_path)) as table:
        np.testing.assert_array_equal(table.read(np.arange(len(array))), array)


@pytest.mark.parametrize("kind", ["lmdb", "valkeys"])
def test_opening_again_supersedes_and_resumes(kind, store_of):
    store = store_of(kind)
    old = train(parallel(), state_of(Table.from_array(ARRAY, 24, store)), batches(6))
    for wrong, message in [((DIM + 1, ROWS), "another shape"), ((DIM, None), "another shape")]:
        with pytest.raises(ShardingError, match=message):
            Table(*wrong, 24, store)
    with pytest.raises(ShardingError, match="has rows already"):
        Table.from_array(ARRAY, 24, store)
    old[0]["items"].read(ALL)
    params, sums = state_of(Table(DIM, ROWS, 24, store))
    with pytest.raises(ShardingError, match="opened again"):
        old[0]["items"].read(ALL)
    sums[0].sum_of_squares["w"], params["w"] = old[1][0].sum_of_squares["w"], old[0]["w"]
    state = train(parallel(), (params, sums), batches()[6:])
    assert_trained_alike(state, dense_result())
    state[0]["items"].close()
    with pytest.raises(ShardingError, match="another shape"):
        Table(DIM, ROWS, 24, store, dtype="bfloat16")
    with pytest.raises(ShardingError, match="has rows already"):
        Table.from_array(ARRAY, 24, store)


def test_a_store_keeps_its_seed_and_its_optimizer(tmp_path):
    train(parallel(), state_of(Table(DIM, ROWS, 24, tmp_path)), batches(1))[0]["items"].close()
    with pytest.raises(ShardingError, match="another seed"):
        Table(DIM, ROWS, 24, tmp_path, seed=1)
    adam, table = optax.adam(0.1), Table(DIM, ROWS, 24, tmp_path, lazy=True)
    with pytest.raises(ShardingError, match="optimizer state of another shape"):
        parallel(adam)(state_of(table, adam), batches()[0])
    table.clear()
    np.testing.assert_array_equal(table.read(ALL), Table(DIM, ROWS, 24).read(ALL))


@pytest.mark.parametrize(("library", "store"), [("lmdb", "items.db"), ("valkey", "valkey://127.0.0.1:1")])
def test_a_missing_extra_says_what_to_install(library, store, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ShardingError, match=f"pip install {library}"):
        Table(DIM, store=store)


def until_refused(step, state, data, message):
    for done, batch in enumerate(data):
        try:
            state, _ = step(state, batch)
        except ShardingError as error:
            assert message in str(error)
            return state, data[done:]
    pytest.fail("no step was refused")


@contextlib.contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (64, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_loses_nothing(tmp_path):
    step, table = parallel(), Table.from_array(ARRAY, 24, tmp_path / "store", host_cache=1000)
    state = train(step, state_of(table), batches(4))
    with full_disk():
        state, rest = until_refused(step, state, batches()[4:], "disk is full")
        assert_trained_alike(state, dense_result(count=12 - len(rest)))
    assert_trained_alike(train(step, state, rest), dense_result())


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path):
    jaxshard.save(tmp_path, Table.from_array(ARRAY, 24))
    newer, before = Table.from_array(2 * ARRAY, 24), sorted(tmp_path.rglob("*"))
    with full_disk(), pytest.raises(ShardingError, match="as it was"):
        jaxshard.save(tmp_path, newer)
    assert sorted(tmp_path.rglob("*")) == before
    np.testing.assert_array_equal(jaxshard.restore(tmp_path, like=newer).read(ALL), ARRAY)


def test_a_server_that_goes_away_or_fills_up_loses_nothing(start_server):
    server, step = start_server(), parallel()
    state = train(step, state_of(Table.from_array(ARRAY, 24, server.url)), batches(4))
    server.client.save()
    server.stop()
    state, rest = until_refused(step, state, batches()[4:], "Bring it back")
    server.start()
    server.client.config_set("maxmemory", 1)
    state, rest = until_refused(step, state, rest, "maxmemory")
    server.client.config_set("maxmemory", 0)
    assert_trained_alike(train(step, state, rest), dense_result())


def test_a_server_that_comes_back_with_older_data_needs_a_restore(start_server, tmp_path):
    servers, step = [start_server(), start_server()], parallel()
    urls = [server.url for server in servers]
    state = train(step, state_of(Table.from_array(ARRAY, 24, urls)), batches(4))
    jaxshard.save(tmp_path, state)
    servers[1].client.save()
    state = train(step, state, batches()[4:8])
    servers[1].stop()
    servers[1].start()
    state, _ = until_refused(step, state, batches()[8:], "older data")
    state = train(step, jaxshard.restore(tmp_path, like=state), batches()[4:])
    assert_trained_alike(state, dense_result())
    state[0]["items"].close()
    for wrong in (urls[::-1], urls[:1]):
        with pytest.warns(UserWarning, match="do not belong together"):
            table = Table(DIM, ROWS, 24, wrong)
        with pytest.raises(ShardingError, match="do not belong together"):
            table.read(ALL)


def test_names_passwords_and_eviction_policy(start_server):
    server = start_server()
    first, second = (Table.from_array(n * ARRAY, 24, f"{server.url}#table{n}") for n in (1, 2))
    np.testing.assert_array_equal(2 * first.read(ALL), second.read(ALL))
    with pytest.raises(ShardingError) as refusal:
        Table(DIM, store=server.url.replace("//", "//user:sesame@"))
    assert "sesame" not in str(refusal.value)
    server.client.config_set("maxmemory-policy", "allkeys-lru")
    with pytest.raises(ShardingError, match="noeviction"):
        Table(DIM, store=server.url)
