"""Trains a recommender whose embedding table is a `jaxshard.Table`, on one CPU device.

python benchmarks/tables.py speed     # beside dense jax.jit, and PyTorch's sparse Embedding if installed
python benchmarks/tables.py memory    # an LMDB table ten times its host cache; Linux only
"""

import argparse
import importlib.util
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxshard

DIM, FIELDS, HIDDEN, RATE = 64, 26, 128, 0.05
OPTIMIZER = optax.adagrad(RATE)


def make_batches(count, size, rows, exponent=1.05):
    """Zipf ids, with the popular rows scattered over the table."""
    rng = np.random.default_rng(0)
    shares, places = np.cumsum(np.arange(1, rows + 1) ** -exponent), rng.permutation(rows)
    for _ in range(count):
        ids = places[np.searchsorted(shares, shares[-1] * rng.random((size, FIELDS)))]
        yield {"ids": ids, "y": (ids[:, 0] % 2).astype(np.float32)}


def dense_layers():
    rng = np.random.default_rng(1)
    return {
        "hidden": rng.standard_normal((DIM, HIDDEN), np.float32) * DIM**-0.5,
        "out": rng.standard_normal(HIDDEN, np.float32) * HIDDEN**-0.5,
    }


def step(state, batch):
    def loss(params):
        bags = params["items"][batch["ids"]].sum(1)
        return jnp.mean((jax.nn.relu(bags @ params["hidden"]) @ params["out"] - batch["y"]) ** 2)

    params, optimizer_state = state
    value, grads = jax.value_and_grad(loss)(params)
    updates, optimizer_state = OPTIMIZER.update(grads, optimizer_state, params)
    return (optax.apply_updates(params, updates), optimizer_state), value


def losses_in_jax(run, items, batches):
    params = {"items": items, **dense_layers()}
    state = params, OPTIMIZER.init(params)
    for batch in batches:
        state, loss = run(state, batch)
        yield float(loss)


def losses_in_torch(array, batches):
    import torch

    torch.sparse.check_sparse_tensor_invariants.disable()
    items = torch.nn.Embedding.from_pretrained(torch.tensor(array), freeze=False, sparse=True)
    hidden, out = (torch.tensor(weights, requires_grad=True) for weights in dense_layers().values())
    optimizer = torch.optim.Adagrad([items.weight, hidden, out], RATE, initial_accumulator_value=0.1)
    for batch in batches:
        bags = items(torch.from_numpy(batch["ids"])).sum(1)
        loss = torch.mean((torch.relu(bags @ hidden) @ out - torch.from_numpy(batch["y"])) ** 2)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def speed(options):
    rows, warm_up = options.rows, options.steps // 2
    array = np.random.default_rng(2).standard_normal((rows, DIM), np.float32) * np.float32(0.01)
    batches = list(make_batches(warm_up + options.steps, options.batch, rows))
    distinct = max(len(np.unique(batch["ids"])) for batch in batches)
    tables = {}

    def with_table(name, cache_rows, prefetch):
        run = jaxshard.parallelize(step, donate_argnums=0)
        tables[name] = jaxshard.Table.from_array(array, cache_rows)
        return losses_in_jax(run, tables[name], run.prefetch(batches) if prefetch else batches)

    runs = {
        "dense jax.jit": lambda _: losses_in_jax(jax.jit(step, donate_argnums=0), jnp.array(array), batches),
        f"Table, cache_rows={distinct}": lambda name: with_table(name, distinct, prefetch=False),
        f"Table, cache_rows={rows // 8}": lambda name: with_table(name, max(rows // 8, distinct), False),
        "the same, with prefetch": lambda name: with_table(name, max(rows // 8, distinct), prefetch=True),
    }
    if importlib.util.find_spec("torch"):
        runs["PyTorch sparse Embedding"] = lambda _: losses_in_torch(array, batches)
    print(f"{rows:,} rows of {DIM}, {options.batch} x {FIELDS} ids a step ({distinct:,} distinct), Adagrad")
    print(f"{'':28}{'ms a step':>10}{'CPU ms':>8}{'speed-up':>10}{'hit rate':>10}{'last loss':>11}")
    baseline = None
    for name, start in runs.items():
        clocks, losses = zip(*(((time.perf_counter(), time.process_time()), loss) for loss in start(name)))
        wall, cpu = 1e3 * np.median(np.diff(clocks, axis=0)[-options.steps :], axis=0)
        baseline, hits = baseline or wall, ""
        if table := tables.pop(name, None):
            hits = f"{table.statistics.hit_rate:.0%}"
            table.close()
        print(f"{name:28}{wall:10.1f}{cpu:8.1f}{baseline / wall:10.1f}{hits:>10}{losses[-1]:11.6f}")


def own_memory():
    """In MiB. It leaves out LMDB's mapped file, whose pages the system takes back when it needs them."""
    (line,) = (
        line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("RssAnon")
    )
    return int(line.split()[1]) / 1024


def memory(options):
    """Passes twice over every row: the first pass makes the rows, and the second reads them from disk."""
    ids_a_step, record_bytes = options.batch // 4 * FIELDS, 2 * 4 * DIM
    steps = options.rows // ids_a_step
    ids = np.random.default_rng(0).permutation(steps * ids_a_step).reshape(steps, -1, FIELDS)
    batches = ({"ids": part, "y": (part[:, 0] % 2).astype(np.float32)} for part in (*ids, *ids))
    size = ids.size * record_bytes
    print(
        f"{ids.size:,} rows with their Adagrad state: {size / 2**20:.0f} MiB, behind a host cache of a tenth"
    )
    print(f"{'step':>6}{'rows loaded':>13}{'on disk, MiB':>14}{'own memory, MiB':>17}")
    with tempfile.TemporaryDirectory() as folder:
        table = jaxshard.Table(DIM, cache_rows=2 * ids_a_step, store=folder, host_cache=size // 10)
        run = jaxshard.parallelize(step, donate_argnums=0)
        for done, _ in enumerate(losses_in_jax(run, table, run.prefetch(batches)), 1):
            if done % max(steps // 5, 1) == 0:
                disk = sum(file.stat().st_size for file in Path(folder).rglob("*.mdb")) / 2**20
                print(f"{done:6}{table.statistics.rows_loaded:13,}{disk:14.0f}{own_memory():17.0f}")
        table.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["speed", "memory"], nargs="?", default="speed")
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--batch", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=30, help="timed steps, after half as many to warm up")
    options = parser.parse_args()
    {"speed": speed, "memory": memory}[options.what](options)
