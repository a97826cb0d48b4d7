import contextlib
import os
import resource
import shutil
import socket
import subprocess
import sys
import weakref
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from table_support import (
    ADAGRAD,
    ALL,
    ARRAY,
    DIM,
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


def test_a_closed_table_frees_its_bookkeeping(tmp_path):
    table = Table(4, cache_rows=1024, store=tmp_path, admit_after=2)
    held = [weakref.ref(part) for part in (table._handle.directory, table._handle.sightings)]
    table.close()
    assert [part() for part in held] == [None, None]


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


@pytest.mark.parametrize(
    ("scale", "opens"), [(1 + 1e-5, True), (1.01, False), (-1, False)], ids=["rounding", "wider", "negated"]
)
def test_an_initializer_may_round_otherwise_but_not_differ(scale, opens, tmp_path):
    def init(key, shape, dtype):
        return jax.nn.initializers.normal(0.01)(key, shape, dtype) * scale + 1e-7

    train(parallel(), state_of(Table(DIM, ROWS, 24, tmp_path)), batches(1))[0]["items"].close()
    with contextlib.nullcontext() if opens else pytest.raises(ShardingError, match="another seed"):
        assert Table(DIM, ROWS, 24, tmp_path, init).read(ALL).shape == ARRAY.shape


def reopened(state, store):
    """The state, with its tables closed and made anew from the store."""
    state[0]["items"].close()
    params, sums = state_of(Table(DIM, ROWS, 24, store))
    sums[0].sum_of_squares["w"], params["w"] = state[1][0].sum_of_squares["w"], state[0]["w"]
    return params, sums


def test_a_bfloat16_evaluation_or_checkpoint_leaves_the_records_alone(tmp_path):
    step, evaluate, store = parallel(), jaxshard.parallelize(loss), tmp_path / "store"
    halved = lambda params: jax.tree.map(lambda x: x.astype(jnp.bfloat16), params)
    state, everything = state_of(Table.from_array(ARRAY, 24, store)), {"ids": ALL[:, None], "y": ARRAY[:, 0]}
    for done in (4, 8):
        state = train(step, state, batches()[done - 4 : done])
        want = jax.jit(loss)(halved(dense_result(count=done)[0]), everything)
        np.testing.assert_allclose(evaluate(halved(state[0]), everything), want, rtol=1e-2)
        jaxshard.save(tmp_path / "saved", halved(state[0]))
        assert len(state[0]["items"]._handle.backing.fields) == 2
    state = reopened(state, store)
    np.testing.assert_allclose(evaluate(halved(state[0]), everything), want, rtol=1e-2)
    saved = jaxshard.restore(tmp_path / "saved", halved(state_of(Table(DIM, ROWS, 24))[0]))
    np.testing.assert_array_equal(saved["items"].read(ALL), halved(state[0])["items"].read(ALL))
    assert_trained_alike(train(step, state, batches()[8:]), dense_result())


@pytest.mark.parametrize("is_kept", [True, False])
def test_a_store_offers_the_optimizer_state_that_was_trained_last(is_kept, tmp_path):
    step, dense = parallel(), dense_result(count=4)
    state = train(step, state_of(Table.from_array(ARRAY, 24, tmp_path)), batches(4))
    second = state[0], ADAGRAD.init(state[0])
    if is_kept:
        state, dense = second, (dense[0], ADAGRAD.init(dense[0]))
    else:
        step.check(second, batches()[0])
    state = train(step, reopened(train(step, state, batches()[4:8]), tmp_path), batches()[8:])
    assert_trained_alike(state, train(jax.jit(step_of(ADAGRAD)), dense, batches()[4:]))


def test_a_backup_opens_and_leaves_the_writer_its_lock(tmp_path):
    table = Table.from_array(ARRAY, 24, tmp_path / "store")
    shutil.copytree(tmp_path / "store", tmp_path / "backup")
    np.testing.assert_array_equal(Table(DIM, ROWS, 24, tmp_path / "backup").read(ALL), ARRAY)
    code = "import fcntl, sys; fcntl.flock(open(sys.argv[1]), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    command = [sys.executable, "-c", code, tmp_path / "store" / "worker-0" / "writer.lock"]
    assert b"BlockingIOError" in subprocess.run(command, capture_output=True).stderr
    table.close()
    subprocess.run(command, check=True)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_keep_the_lock(tmp_path):
    table, (ours, theirs) = Table.from_array(ARRAY, 24, tmp_path), socket.socketpair()
    if not (child := os.fork()):
        ours.close()
        theirs.send(b".")
        theirs.recv(1)
        os._exit(0)
    with ours, theirs:
        ours.recv(1)
        table.close()
        np.testing.assert_array_equal(Table(DIM, ROWS, 24, tmp_path).read(ALL), ARRAY)
    os.waitpid(child, 0)


TALL = np.random.default_rng(0).standard_normal((3000, DIM), np.float32)
TEARS = {
    "empty": lambda data: b"",
    "a few bytes": lambda data: data[:100],
    "half": lambda data: data[: len(data) // 2],
    "blank end": lambda data: data[: len(data) // 2 + 99].ljust(len(data), b"\0"),
    "blank": lambda data: bytes(len(data)),
    "hole": lambda data: data[: len(data) // 2] + bytes(20_000) + data[len(data) // 2 + 20_000 :],
}


@pytest.mark.filterwarnings("ignore:.*is damaged")
@pytest.mark.parametrize("tear", TEARS)
def test_a_torn_lmdb_file_is_an_error_that_restore_mends(tear, tmp_path):
    store, file = tmp_path / "store", tmp_path / "store" / "worker-0" / "data.mdb"
    with contextlib.closing(Table.from_array(TALL, 24, store)) as table:
        jaxshard.save(tmp_path / "saved", table)
    file.write_bytes(torn := TEARS[tear](file.read_bytes()))
    table = Table(DIM, len(TALL), 24, store, allow_dirty=True)
    with pytest.raises(ShardingError, match=r"is damaged.*jaxshard\.restore"):
        table.read(np.arange(len(TALL)))
    assert file.read_bytes() == torn
    jaxshard.restore(tmp_path / "saved", table).close()
    np.testing.assert_array_equal(Table(DIM, len(TALL), 24, store).read(np.arange(len(TALL))), TALL)


def test_an_lmdb_file_cut_while_open_is_an_error(tmp_path):
    table = Table.from_array(TALL, 24, tmp_path, host_cache=100)
    os.truncate(tmp_path / "worker-0" / "data.mdb", 10_000)
    with pytest.raises(ShardingError, match="cut short"):
        table.read(np.arange(len(TALL)))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_map_that_cannot_grow_loses_nothing(tmp_path):
    records = np.random.default_rng(0).integers(0, 256, (len(ids := np.arange(220_000)), 300), np.uint8)
    with contextlib.closing(open_store(str(tmp_path), None, host_cache=1 << 27)) as store:
        store.put(ids, records)
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        limits = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (used + (110 << 20), limits[1]))
        try:
            with pytest.raises(ShardingError, match=r"cannot grow.*ulimit -v"):
                store.commit({})
        finally:
            resource.setrlimit(resource.RLIMIT_AS, limits)
        store.commit({})
    with contextlib.closing(open_store(str(tmp_path), None, host_cache=1)) as store:
        np.testing.assert_array_equal(store.get(ids, 300)[0], records)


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
