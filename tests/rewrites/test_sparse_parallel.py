"""Row updates through `parallelize`, on eight devices."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxshard

OPTIMIZERS = {
    "sgd": optax.sgd(0.1),
    "clipped adagrad": optax.chain(optax.clip_by_global_norm(0.5), optax.adagrad(0.1)),
    "adam": optax.adam(0.1, eps=1e-2),
}


def loss(params, ids):
    bags = params["table"][ids].sum(1) + jnp.take(params["table"], ids[:, 0] // 2, axis=0, mode="clip")
    return jnp.tanh(bags @ params["head"]).sum()


@pytest.mark.parametrize(
    ("name", "rows", "columns", "scanned"),
    [
        ("sgd", 40_000, 32, False),
        ("clipped adagrad", 40_000, 32, False),
        ("clipped adagrad", 200_000, 3, True),
        ("adam", 40_000, 32, False),
    ],
)
def test_steps_match_one_device(name, rows, columns, scanned):
    optimizer, random = OPTIMIZERS[name], np.random.default_rng(0)

    def step(state, ids):
        params, optimizer_state = state
        value, grads = jax.value_and_grad(loss)(params, ids)
        updates, optimizer_state = optimizer.update(grads, optimizer_state, params)
        return (optax.apply_updates(params, updates), optimizer_state), value

    fn = (lambda state, ids: lax.scan(step, state, ids)) if scanned else step
    params = {
        "table": random.standard_normal((rows, columns), np.float32) / 8,
        "head": np.ones(columns, np.float32),
    }
    expected = jax.device_get((params, optimizer.init(params)))
    state = jax.tree.map(jnp.array, expected)
    parallel, dense = jaxshard.parallelize(fn, donate_argnums=0), jax.jit(fn)
    pool = [0, -1, rows - 1, rows, -rows - 1, *random.integers(rows, size=100)]
    for _ in range(2):
        ids = np.int32(random.choice(pool, (2, 64, 4) if scanned else (64, 4)))
        (state, value), (expected, expected_value) = parallel(state, ids), dense(expected, ids)
        for got, wanted in zip(*map(jax.tree.leaves, [(state, value), (expected, expected_value)])):
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)
