"""A training step on four processes joined by a slow link, under `parallelize` and under `jax.jit`.

Run `python benchmarks/processes.py`, on Linux. It starts itself again in a network namespace of its own
(`unshare`, `ip`, `tc`), and slows the loopback link only there.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxshard

ADDRESS = "127.0.0.1:7600"  # the namespace is new, so every port is free
BLOCKS = 2
# Layouts of a block's two weights, and of the batch.
RECIPES = {
    "jit, data parallel": (P(), P(), P("x")),
    "jit, FSDP": (P("x"), P("x"), P("x")),
    "jit, Megatron": (P(None, "x"), P("x"), P()),
}


def step(params, x):
    def loss(params):
        h = x
        for up, down in params:
            h = h + jax.nn.gelu(h @ up) @ down
        return jnp.mean(h**2)

    value, grads = jax.value_and_grad(loss)(params)
    return jax.tree.map(lambda w, g: w - 0.01 * g, params, grads), value


def measure(run, params, x, steps):
    """The median milliseconds of a step, and the last loss."""
    times = []
    for _ in range(steps + 1):
        start = time.perf_counter()
        params, value = jax.block_until_ready(run(params, x))
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[1:]), float(value)


def take_part(options):
    jax.config.update("jax_num_cpu_devices", 1)
    jax.distributed.initialize(
        ADDRESS,
        options.processes,
        options.rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=ADDRESS,
    )
    say = print if options.rank == 0 else lambda *_, **__: None
    mesh, hardware, width = Mesh(jax.devices(), "x"), jaxshard.Hardware.measure(), options.width
    say(f"JAX {jax.__version__}, {options.processes} processes, loopback at {options.rate}\n{hardware}\n")
    say("| Batch | Contender | Step (ms) |\n|---|---|---|")
    draw = np.random.default_rng(0).standard_normal
    shapes = (width, 4 * width), (4 * width, width)
    params = [tuple(draw(shape, np.float32) / shape[0] ** 0.5 for shape in shapes) for _ in range(BLOCKS)]
    for batch in options.batches:
        args = params, draw((batch, width), np.float32)
        split = jaxshard.parallelize(step, hardware=hardware, donate_argnums=0)
        contenders = {"parallelize": (split, split.place(*args))}
        for name, (up, down, rows) in RECIPES.items():
            shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), ([(up, down)] * BLOCKS, rows))
            put = lambda x, sharding: jax.make_array_from_callback(x.shape, sharding, x.__getitem__)
            jitted = jax.jit(step, out_shardings=(shardings[0], None), donate_argnums=0)
            contenders[name] = jitted, jax.tree.map(put, args, shardings)
        expected = measure(jax.jit(step), *args, options.steps)[1]
        for name, (run, placed) in contenders.items():
            milliseconds, value = measure(run, *placed, options.steps)
            np.testing.assert_allclose(value, expected, rtol=1e-3)
            say(f"| {batch} | {name} | {milliseconds:.0f} |", flush=True)


def start_processes(options):
    if os.readlink("/proc/self/ns/net") == options.outer_network:
        sys.exit("Not in a network namespace of its own, so the link is left as it is.")
    slow = ["tbf", "rate", options.rate, "burst", "256k", "limit", "64m"]
    subprocess.run(["hostname", "localhost"], check=True)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    subprocess.run(["tc", "qdisc", "add", "dev", "lo", "root", *slow], check=True)
    command = [sys.executable, *sys.argv, "--rank"]
    processes = [subprocess.Popen([*command, str(rank)]) for rank in range(options.processes)]
    sys.exit(any([process.wait() for process in processes]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=4)
    parser.add_argument(
        "--rate", default="1gbit", help="of the link that all processes share, as tc writes it"
    )
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--batches", type=int, nargs="+", default=[64, 4096])
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--outer-network", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank is not None:
        take_part(options)
    elif options.outer_network:
        start_processes(options)
    else:
        unshare = ["unshare", "-n", "-u", *(["--map-root-user"] if os.geteuid() else [])]
        outer = os.readlink("/proc/self/ns/net")
        os.execvp("unshare", [*unshare, sys.executable, *sys.argv, "--outer-network", outer])


if __name__ == "__main__":
    main()
