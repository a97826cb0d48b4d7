"""Times jaxshard beside `jax.jit` recipes and one device, and prints the table of docs/figures.md.

python benchmarks/speed.py [NAME...]
"""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from workloads import DEVICES, WORKLOADS, Workload

import jaxshard
from jaxshard.api.checking import mismatch

ROUNDS = 9


def runner(step: Callable[..., Any], state: Any, data: Any) -> Callable[[], Any]:
    held = [state]

    def run() -> Any:
        held[0], _ = results = jax.block_until_ready(step(held[0], data))
        return results

    return run


def contenders(work: Workload, mesh: Mesh, split: Any) -> dict[str, Callable[[], Any]]:
    arguments = lambda: jax.tree.map(np.array, (work.state, work.data))
    found = {"one device": runner(jax.jit(work.step, donate_argnums=0), *jax.device_put(arguments()))}
    for name, specs in work.recipes.items():
        shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
        step = jax.jit(
            work.step, in_shardings=shardings, out_shardings=(shardings[0], None), donate_argnums=0
        )
        found[name] = runner(step, *jax.device_put(arguments(), shardings))
    return {**found, "jaxshard": runner(split, *split.place(work.state, work.data))}


def timed(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def measure(name: str, mesh: Mesh) -> float:
    """Prints one row, and gives the gain over the best recipe."""
    work = WORKLOADS[name]()
    split = jaxshard.parallelize(work.step, donate_argnums=0)
    runs = contenders(work, mesh, split)
    first = {key: jax.tree.leaves(jax.tree.map(np.array, run())) for key, run in runs.items()}
    for ours, alone in zip(first["jaxshard"], first["one device"], strict=True):
        if error := mismatch(ours, alone, name, 1e-3):
            raise SystemExit(error)
    rounds = [
        {key: timed(run) for key, run in runs.items()} for _ in range(ROUNDS)
    ]  # in turn, so drift hits all
    ms = {key: 1e3 * statistics.median(times[key] for times in rounds) for key in runs}
    best, predicted = min(work.recipes, key=ms.__getitem__), 1e3 * split.plan(work.state, work.data).seconds
    gain = ms[best] / ms["jaxshard"]
    print(
        f"| {name} | {ms['one device']:.0f} | {ms[best]:.0f} ({best}) "
        f"| {ms['jaxshard']:.1f} | {predicted:.1f} | {gain:.2f} |",
        flush=True,
    )
    return gain


def main() -> None:
    jax.config.update("jax_num_cpu_devices", DEVICES)
    mesh = Mesh(np.array(jax.devices()[:DEVICES]), ("x",))
    print(f"JAX {jax.__version__}, {mesh.size} x {jax.devices()[0].device_kind}\n")
    print("| Program | One device, ms | Best jit recipe, ms | jaxshard, ms | Predicted, ms | Gain |")
    print("|---|---|---|---|---|---|")
    gains = [measure(name, mesh) for name in sys.argv[1:] or WORKLOADS]
    print(f"\nGeometric mean of the gains: {statistics.geometric_mean(gains):.2f}")


if __name__ == "__main__":
    main()
