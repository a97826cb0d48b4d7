"""A small recommender, trained with an array or with a Table in its place."""

import contextlib
import functools
import os
import shutil
import socket
import subprocess
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxshard

ROWS, DIM = 200, 4
ARRAY = np.random.default_rng(0).standard_normal((ROWS, DIM)).astype(np.float32)
ALL = np.arange(ROWS)
ADAGRAD = optax.adagrad(0.3)
OPTIMIZERS = {"sgd": optax.sgd(0.3), "adagrad": ADAGRAD}


def batches(count=12, seed=1):
    """Bags of three skewed ids, so at most 24 distinct ones a step."""
    rng = np.random.default_rng(seed)
    return [
        {"ids": (rng.random((8, 3)) ** 2 * ROWS).astype(np.int64), "y": rng.standard_normal(8, np.float32)}
        for _ in range(count)
    ]


def loss(params, batch):
    return jnp.mean((jnp.tanh(params["items"][batch["ids"]].sum(1)) @ params["w"] - batch["y"]) ** 2)


def step_of(optimizer, loss=loss):
    def step(state, batch):
        params, optimizer_state = state
        value, grads = jax.value_and_grad(loss)(params, batch)
        updates, optimizer_state = optimizer.update(grads, optimizer_state, params)
        return (optax.apply_updates(params, updates), optimizer_state), value

    return step


def parallel(optimizer=ADAGRAD, loss=loss, **options):
    return jaxshard.parallelize(step_of(optimizer, loss), donate_argnums=0, **options)


def state_of(items, optimizer=ADAGRAD):
    params = {"items": items, "w": np.linspace(-1, 1, DIM, dtype=np.float32)}
    return params, optimizer.init(params)


def train(step, state, data):
    for batch in data:
        state, _ = step(state, batch)
    return state


@functools.cache
def dense_result(name="adagrad", count=12):
    optimizer = OPTIMIZERS[name]
    return train(jax.jit(step_of(optimizer)), state_of(ARRAY, optimizer), batches(count))


def is_table(node):
    return isinstance(node, jaxshard.Table) and bool(jax.tree.leaves(node))


def assert_trained_alike(state, dense, ids=ALL, tolerance=2e-5):
    """Rows, optimizer state and dense weights."""
    leaves, wanted = jax.tree.leaves(state, is_leaf=is_table), jax.tree.leaves(dense)
    for leaf, want in zip(leaves, wanted, strict=True):
        got = leaf.read(ids) if is_table(leaf) else np.asarray(leaf)
        assert got.dtype == want.dtype
        np.testing.assert_allclose(got.astype(float), np.asarray(want, float), rtol=tolerance, atol=tolerance)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Server:
    """A Valkey or Redis server of the test's own, on loopback."""

    def __init__(self, folder, *options):
        program = shutil.which("valkey-server") or shutil.which("redis-server")
        if program is None:
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("no valkey-server on PATH")
        self.port = free_port()
        self.url = f"valkey://127.0.0.1:{self.port}"
        self.command = [program, "--bind", "127.0.0.1", "--port", str(self.port), "--dir", str(folder)]
        self.command += ["--save", "", *options]
        self.start()

    def start(self):
        import valkey

        self.process = subprocess.Popen(self.command, stdout=subprocess.DEVNULL)
        self.client = valkey.Valkey("127.0.0.1", self.port)
        while self.process.poll() is None:
            with contextlib.suppress(valkey.ConnectionError):
                self.client.ping()
                return
            time.sleep(0.01)
        pytest.fail("the server did not start")

    def stop(self):
        self.process.kill()
        self.process.wait()
