import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from table_support import (
    ALL,
    ARRAY,
    DIM,
    ROWS,
    assert_trained_alike,
    batches,
    dense_result,
    free_port,
    parallel,
    state_of,
    train,
)

import jaxshard
from jaxshard import ShardingError, Table

HERE = Path(__file__).parent


@pytest.fixture
def trainer(compiled_programs):
    processes = []

    def start(**settings):
        command = [sys.executable, HERE / "trainer.py", json.dumps(settings, default=str)]
        paths = os.pathsep.join(map(str, HERE.parents[:2]))
        environment = {**os.environ, "PYTHONPATH": paths, "JAX_PLATFORMS": "cpu"}
        environment |= {name.upper(): str(value) for name, value in compiled_programs.items()}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen(command, env=environment, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


def test_two_workers_in_every_store(trainer, store_of, tmp_path):
    step, stores = parallel(), [store_of(kind) for kind in ("memory", "lmdb", "valkeys")]
    state = train(step, state_of(Table.from_array(ARRAY, 24)), batches(4))
    jaxshard.save(tmp_path / "of-one", state)
    port = free_port()
    workers = [trainer(job="work", port=port, rank=rank, stores=stores, path=tmp_path) for rank in range(2)]
    for worker in workers:
        assert "look up different ids" in worker.communicate(timeout=300)[0] and worker.returncode == 0
    with pytest.warns(UserWarning, match="workers"):
        like = state_of(Table(DIM, ROWS, 24, stores[1]))
    state = train(parallel(), jaxshard.restore(tmp_path / "of-two", like=like), batches()[8:])
    assert_trained_alike(state, dense_result())


def test_a_second_writer_is_refused_until_the_first_dies(trainer, store_of):
    stores = [store_of("lmdb"), store_of("valkey")]
    first = trainer(job="hold", stores=stores)
    assert first.stdout.readline() == "holding 2\n"
    for store in stores:
        with pytest.raises(ShardingError, match="two writers"):
            Table(DIM, ROWS, 24, store)
    first.kill()
    first.wait()
    for store in stores:
        with pytest.warns(UserWarning, match="left dirty"):
            table = Table(DIM, ROWS, 24, store)
        with pytest.raises(ShardingError, match="left dirty"):
            table.read(ALL)
        assert Table(DIM, ROWS, 24, store, allow_dirty=True).read(ALL).shape == ARRAY.shape


def test_a_killed_trainer_resumes_to_the_same_weights(trainer, tmp_path):
    """JAXSHARD_LONG=N kills it N times as often."""
    rng, kills = random.Random(0), 2 * int(os.environ.get("JAXSHARD_LONG", 1))
    settings = {
        "job": "resume",
        "store": tmp_path / "store",
        "path": tmp_path / "saved",
        "steps": 8 * kills + 1,
    }
    like = state_of(Table.from_array(ARRAY, 24)), 0
    jaxshard.save(settings["path"], like)
    for kill in range(kills):
        process = trainer(**settings)
        # Odd steps print "stepping" and even ones "saving", so the kills land in each by turns.
        for _ in range(2 * rng.randint(1, 3) + kill % 2):
            assert process.stdout.readline()
        time.sleep(0.004 * rng.random())
        process.kill()
        process.wait()
    assert trainer(**settings).wait(300) == 0
    state, done = jaxshard.restore(settings["path"], like=like)
    assert_trained_alike(state, dense_result(count=done))
    assert done == 8 * kills and len(list(settings["path"].iterdir())) == 2
    # The last step is in no checkpoint, so it reached the store only by the flush at exit.
    want = dense_result(count=done + 1)[0]["items"]
    np.testing.assert_allclose(Table(DIM, ROWS, 24, settings["store"]).read(ALL), want, atol=2e-5)
