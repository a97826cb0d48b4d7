"""Step time of a recommender as its table grows tenfold, under `jax.jit` and under `parallelize`.

Run `python benchmarks/row_updates.py`. The largest default table, with Adagrad's state and the dense
gradient of `jax.jit`, needs about 3 GB.
"""

import argparse
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxshard

BATCH, IDS_PER_EXAMPLE, WIDTH = 1024, 8, 64
OPTIMIZERS = {"sgd": optax.sgd(1e-3), "adagrad": optax.adagrad(1e-2)}


def loss(params, batch):
    features = params["table"][batch["ids"]].reshape(BATCH, -1)
    scores = jax.nn.relu(features @ params["hidden"]) @ params["head"]
    return optax.sigmoid_binary_cross_entropy(scores, batch["clicked"]).mean()


def training_step(optimizer):
    def step(state, batch):
        params, optimizer_state = state
        value, grads = jax.value_and_grad(loss)(params, batch)
        updates, optimizer_state = optimizer.update(grads, optimizer_state, params)
        return (optax.apply_updates(params, updates), optimizer_state), value

    return step


def measure(transform, optimizer, rows, steps):
    """The median milliseconds of a step, and the last loss."""
    random = np.random.default_rng(0)
    shapes = {"table": (rows, WIDTH), "hidden": (IDS_PER_EXAMPLE * WIDTH, WIDTH), "head": (WIDTH,)}
    params = {
        name: jnp.asarray(0.1 * random.standard_normal(shape, np.float32)) for name, shape in shapes.items()
    }
    state = params, optimizer.init(params)
    step = transform(training_step(optimizer), donate_argnums=0)
    times = []
    for _ in range(steps + 2):
        batch = {
            "ids": random.integers(rows, size=(BATCH, IDS_PER_EXAMPLE), dtype=np.int32),
            "clicked": random.integers(2, size=BATCH).astype(np.float32),
        }
        start = time.perf_counter()
        state, value = jax.block_until_ready(step(state, batch))
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[2:]), float(value)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1 << 18, 10 << 18])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--cpu-devices", type=int, default=8)
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", options.cpu_devices)

    print(f"JAX {jax.__version__}, {jax.device_count()} x {jax.devices()[0].device_kind}\n")
    print("| Optimizer | Rows | `jax.jit`, one device (ms) | `parallelize` (ms) |\n|---|---|---|---|")
    for name, optimizer in OPTIMIZERS.items():
        for rows in options.rows:
            dense, expected = measure(jax.jit, optimizer, rows, options.steps)
            by_rows, value = measure(jaxshard.parallelize, optimizer, rows, options.steps)
            np.testing.assert_allclose(value, expected, rtol=1e-4)
            print(f"| {name} | {rows:,} | {dense:.1f} | {by_rows:.1f} |", flush=True)


if __name__ == "__main__":
    main()
