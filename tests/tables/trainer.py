"""A trainer for the tests that need real processes. Its one argument is a JSON object of settings."""

import json
import os
import sys
import warnings

import jax
import numpy as np
from table_support import (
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
    train,
)

import jaxshard


def resume(store, path, steps):
    """Saves after every other step, and says when it is about to."""
    warnings.simplefilter("ignore")
    table = jaxshard.Table(DIM, ROWS, 24, store, host_cache=2000)
    state, first = jaxshard.restore(path, like=(state_of(table), 0))
    step = parallel()
    for done, batch in enumerate(step.prefetch(batches(steps)[first:]), first + 1):
        state, _ = step(state, batch)
        print("saving" if done % 2 == 0 else "stepping", flush=True)
        if done % 2 == 0:
            jaxshard.save(path, (state, done))


def hold(stores):
    """Trains a little, then waits for its input to end."""
    states = [train(parallel(), state_of(jaxshard.Table.from_array(ARRAY, 24, s)), batches()) for s in stores]
    print("holding", len(states), flush=True)
    sys.stdin.read()


def work(port, rank, stores, path):
    """One of two workers."""
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    for store, name, prefetch in zip(stores, ["sgd", "adagrad", "adagrad"], [True, False, True]):
        step, table = parallel(OPTIMIZERS[name]), jaxshard.Table.from_array(ARRAY, 36, store, host_cache=2000)
        state = train(
            step, state_of(table, OPTIMIZERS[name]), step.prefetch(batches()) if prefetch else batches()
        )
        assert_trained_alike(state, dense_result(name))
        owned = np.concatenate(list(table._handle.backing.store.scan()))
        assert table.statistics.rows_written > 0 and 0.3 * ROWS < len(owned) < 0.7 * ROWS
    everything = {"ids": ALL.reshape(-1, 5), "y": np.zeros(40, np.float32)}
    want = loss(dense_result()[0], everything)
    np.testing.assert_allclose(jaxshard.parallelize(loss)(state[0], everything), want, rtol=1e-5)
    try:
        step(state, batches()[rank])
    except jaxshard.ShardingError as error:
        print(error)
    state = train(step, jaxshard.restore(os.path.join(path, "of-one"), like=state), batches()[4:8])
    jaxshard.save(os.path.join(path, "of-two"), state)


if __name__ == "__main__":
    settings = json.loads(sys.argv[1])
    {"resume": resume, "hold": hold, "work": work}[settings.pop("job")](**settings)
