import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import mesh_of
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


def test_a_checkpoint_moves_between_caches_and_stores(store_of, tmp_path):
    path, state = tmp_path / "saved", state_of(Table.from_array(ARRAY, 24))
    for first, kind, cache_rows in [(0, "lmdb", 61), (4, "valkey", 24), (8, "memory", ROWS)]:
        jaxshard.save(path, train(parallel(), state, batches()[first : first + 4]))
        state = jaxshard.restore(path, like=state_of(Table(DIM, ROWS, cache_rows, store_of(kind), seed=5)))
    assert_trained_alike(state, dense_result())
    assert len(list(path.iterdir())) == 2


def test_restoring_drops_newer_rows(tmp_path):
    step = parallel()
    state = train(step, state_of(Table(DIM, cache_rows=24, store=tmp_path / "store")), batches(2))
    jaxshard.save(tmp_path / "saved", state)
    want = state[0]["items"].read(ALL)
    newer = train(step, state, batches())
    state = jaxshard.restore(tmp_path / "saved", like=newer)
    np.testing.assert_array_equal(state[0]["items"].read(ALL), want)
    with pytest.raises(ShardingError, match="restore"):
        newer[0]["items"].read(ALL)


def test_dense_leaves_keep_their_types_and_take_the_layout_of_like(tmp_path):
    split = NamedSharding(mesh_of(8), P("x"))
    state = {
        "half": jnp.asarray(ARRAY, jnp.bfloat16),
        "key": jax.random.split(jax.random.key(3), 8),
        "step": 7,
        "wide": np.array([2**40]),
        "../empty": jnp.zeros((0, 2)),
        "name": "left as in like",
    }
    jaxshard.save(tmp_path / "new" / "saved", state)
    like = {**state, "step": 0, "half": jax.ShapeDtypeStruct(ARRAY.shape, jnp.bfloat16, sharding=split)}
    restored = jaxshard.restore(tmp_path / "new" / "saved", like)
    assert restored["half"].sharding == split and restored["step"] == 7
    for name, leaf in state.items():
        assert type(restored[name]) is type(leaf) and np.all(restored[name] == leaf)


def test_a_checkpoint_that_is_damaged_or_does_not_fit_changes_nothing(tmp_path):
    like = state_of(Table.from_array(ARRAY, 24))

    def refused(message, like=like):
        with pytest.raises(ShardingError, match=message):
            jaxshard.restore(tmp_path, like=like)

    refused("no checkpoint")
    (tmp_path / "notes.txt").write_text("mine")
    jaxshard.save(tmp_path, train(parallel(), state_of(Table(DIM, ROWS, 24, seed=1)), batches(2)))
    assert (tmp_path / "notes.txt").read_text() == "mine"
    refused("another seed")
    refused("another shape", state_of(Table(DIM, ROWS + 1, 24)))
    refused("sum_of_squares", state_of(Table(DIM, ROWS, 24), optax.sgd(0.1)))
    refused("a Table in only one", state_of(ARRAY))
    jaxshard.save(tmp_path, state_of(Table.from_array(2 * ARRAY, 24)))
    refused(r"\['w'\] is float32\[4\]", ({**like[0], "w": np.zeros(5, np.float32)}, like[1]))
    for file in tmp_path.glob("data-*/*"):
        sound = file.read_bytes()
        file.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))
        refused("damaged")
        file.unlink()
        refused("Could not read")
        file.write_bytes(sound)
    manifest = tmp_path / "jaxshard-checkpoint.json"
    sound = json.loads(manifest.read_text())
    for text, message in [
        (json.dumps({**sound, "version": 99}), "Upgrade"),
        (json.dumps({**sound, "tables": []}), "damaged"),
        ("{", "damaged"),
    ]:
        manifest.write_text(text)
        refused(message)
    np.testing.assert_array_equal(like[0]["items"].read(ALL), ARRAY)


@pytest.mark.parametrize(
    ("saved", "like"),
    [
        ("run-\u00e9\ud800", "other"),
        (np.array([1.5, -2], ">f8"), np.zeros(2, ">f8")),
        (np.array([1, 2], ">i4"), np.zeros(2, ">i4")),
        (np.float16(-0.0), np.float16(1)),
        (np.array(["2020-01-01"], "M8[D]"), np.zeros(1, "M8[D]")),
        (True, False),
        (1 + 2j, 0j),
        (-(2**63), 0),
    ],
    ids=ascii,
)
def test_a_leaf_comes_back_exactly(saved, like, tmp_path):
    jaxshard.save(tmp_path, [saved])
    (got,) = jaxshard.restore(tmp_path, [like])
    assert type(got) is type(saved) and repr(got) == repr(saved)


@pytest.mark.parametrize(("saved", "like"), [(2**40 + 5, jnp.int32), (np.array(0.1), jnp.float32)])
def test_a_wide_number_is_not_cut_to_fit_like(saved, like, tmp_path):
    jaxshard.save(tmp_path, saved)
    assert jaxshard.restore(tmp_path, like(0)).item() == saved


def test_a_weak_type_stays_weak(tmp_path):
    jaxshard.save(tmp_path, jnp.asarray(0.5))
    assert (jaxshard.restore(tmp_path, jnp.asarray(0.0)) * jnp.ones(1, jnp.bfloat16)).dtype == jnp.bfloat16


@pytest.mark.parametrize(
    "leaf",
    [
        2**63,
        2**100,
        b"bytes",
        Path("a"),
        np.array(["a", "bc"]),
        np.array([None]),
        np.zeros(2, "i4,f4"),
        np.ma.array([1, 2], mask=[0, 1]),
        jax.ShapeDtypeStruct((2,), jnp.float32),
    ],
    ids=lambda leaf: type(leaf).__name__,
)
def test_a_leaf_that_would_not_come_back_is_refused(leaf, tmp_path):
    with pytest.raises(ShardingError, match=r"state\['leaf'\] is a .* would not come back"):
        jaxshard.save(tmp_path / "saved", {"leaf": leaf})
    assert not list(tmp_path.iterdir())


def test_a_function_must_be_the_same_in_like(tmp_path):
    jaxshard.save(tmp_path, {"activation": jax.nn.relu})
    assert jaxshard.restore(tmp_path, {"activation": jax.nn.relu})["activation"] is jax.nn.relu
    with pytest.raises(ShardingError, match="was the function relu"):
        jaxshard.restore(tmp_path, {"activation": jnp.tanh})


@pytest.mark.parametrize("damage", [b"", b"{", b"[]", b"\xff\xfe\x00", b'{"format": 1, "version": 1}'])
def test_save_replaces_a_damaged_checkpoint(damage, tmp_path):
    jaxshard.save(tmp_path, np.zeros(3))
    (tmp_path / "jaxshard-checkpoint.json").write_bytes(damage)
    jaxshard.save(tmp_path, np.ones(3))
    assert jaxshard.restore(tmp_path, np.zeros(3)).all() and len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_that_an_editor_saved_opens(encoding, tmp_path):
    jaxshard.save(tmp_path, np.ones(3))
    manifest = tmp_path / "jaxshard-checkpoint.json"
    manifest.write_text(manifest.read_text(), encoding, newline="\r\n")
    assert jaxshard.restore(tmp_path, np.zeros(3)).all()


@pytest.mark.parametrize("url", ["gs://bucket/run", Path("s3://bucket/run"), Path("valkey://127.0.0.1:1")])
def test_a_url_never_becomes_a_folder(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for use in (jaxshard.save, jaxshard.restore, lambda url, _: Table(DIM, store=url)):
        with pytest.raises(ShardingError, match="URL"):
            use(url, np.ones(3))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["StandardCheckpointer", "PyTreeCheckpointer"])
def test_orbax_is_refused_since_it_would_lose_the_rows(name, tmp_path):
    checkpointer = getattr(pytest.importorskip("orbax.checkpoint"), name)()
    with pytest.raises(ShardingError, match=r"Use jaxshard\.save"):
        checkpointer.save(tmp_path / "saved", state_of(Table.from_array(ARRAY, 24)))
