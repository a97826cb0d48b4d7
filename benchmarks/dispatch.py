"""The cost of a cached call on placed arguments, beside `jax.jit`'s for the same layouts.

Run `python benchmarks/dispatch.py`. The arrays are tiny, so the time is almost all dispatch.
"""

import argparse
import statistics
import time

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

import jaxshard


def step(state, scale=1):
    return {name: leaf * scale + 1 for name, leaf in state.items()}


def microseconds(call, state, calls):
    start = time.perf_counter()
    for _ in range(calls):
        state = jax.block_until_ready(call(state))
    return 1e6 * (time.perf_counter() - start) / calls


def measure(leaves, keywords, rounds):
    """The medians for jit and for parallelize, taken in turns so that drift hits both alike."""
    split = jaxshard.parallelize(step, in_shardings=P("x"), static_argnames="scale")
    (state,) = split.place({f"leaf{i}": np.zeros((jax.device_count(), 4), np.float32) for i in range(leaves)})
    jitted = jax.jit(step, out_shardings=split.plan(state).out_shardings, static_argnames="scale")
    calls = [lambda state, fn=fn: fn(state, **keywords) for fn in (jitted, split)]
    times = [[microseconds(call, state, max(400 // leaves, 10)) for call in calls] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*times[1:])]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--leaves", type=int, nargs="+", default=[2, 200])
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--cpu-devices", type=int, default=8)
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", options.cpu_devices)

    print(f"JAX {jax.__version__}, {jax.device_count()} x {jax.devices()[0].device_kind}\n")
    print("| Leaves | Call | `jax.jit` (µs) | `parallelize` (µs) | Ratio |\n|---|---|---|---|---|")
    for leaves in options.leaves:
        for name, keywords in (("positional", {}), ("with a static keyword", {"scale": 1})):
            jitted, split = measure(leaves, keywords, options.rounds)
            print(f"| {leaves} | {name} | {jitted:.0f} | {split:.0f} | {split / jitted:.2f} |", flush=True)


if __name__ == "__main__":
    main()
