"""Stores and checkpoints that the first release wrote open whole."""

import json
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxshard
from jaxshard import ShardingError, Table

FOLDER = Path(__file__).with_name("format-1")
writer = SimpleNamespace(**runpy.run_path(str(FOLDER / "write.py")))


def assert_as_written(state):
    with np.load(FOLDER / "values.npz") as values:
        for got, want in zip(writer.values_of(state), values.values(), strict=True):
            np.testing.assert_array_equal(got, want, strict=True)


def test_a_checkpoint():
    blank = {name: 0 * leaf for name, leaf in writer.extras().items() if name != "key"}
    like = writer.state_in(None, expire_after=4), {**blank, "key": jax.random.key(0)}
    state, extras = jaxshard.restore(FOLDER / "checkpoint", like)
    assert_as_written(state)
    for name, want in writer.extras().items():
        assert type(extras[name]) is type(want) and np.all(extras[name] == want)
    # Of the first step's eight ids, the fourth step saw three again. The others now expire.
    assert writer.step(state, writer.IDS[-8:])[0]["items"].statistics.rows_expired == 5


def test_a_checkpoint_without_optimizer_state():
    like = {"items": Table(2, cache_rows=8), "w": np.zeros(2, np.float32)}
    state = jaxshard.restore(FOLDER / "plain-checkpoint", like=like)
    np.testing.assert_array_equal(state["items"].read([-1, 2**40]), [[1, 2], [3, 4]])
    np.testing.assert_array_equal(state["w"], [5, 6])


@pytest.mark.parametrize("kind", ["lmdb", "valkey"])
def test_a_store(kind, tmp_path, start_server):
    if kind == "lmdb":
        store = shutil.copytree(FOLDER / "lmdb", tmp_path / "store")
    else:
        server = start_server()
        store = f"{server.url}#items"
        for name, entries in json.loads((FOLDER / "valkey.json").read_text()).items():
            server.client.hset(name, mapping={bytes.fromhex(k): bytes.fromhex(v) for k, v in entries.items()})
    with pytest.raises(ShardingError, match="another seed"):
        Table(16, store=store, seed=544)
    state = writer.state_in(store)
    # A step that moves nothing takes up the stored optimizer state. A store has no dense leaves.
    state = jaxshard.parallelize(lambda state: state)(state)
    with np.load(FOLDER / "values.npz") as values:
        rows = [(got, want) for got, want in zip(writer.values_of(state), values.values()) if want.ndim == 2]
    assert len(rows) == 3
    for got, want in rows:
        np.testing.assert_array_equal(got, want, strict=True)
