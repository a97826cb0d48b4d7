"""Times the planning of a large model, and the wait for a first step beside `jax.jit`'s.

python benchmarks/planning.py
"""

import resource
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from workloads import DEVICES, WORKLOADS, gpt2_model

import jaxshard


def cold(work: Callable[[], Any]) -> tuple[float, Any]:
    jax.clear_caches()
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def plan_for_pod(layers: int, shape: tuple[int, ...], memory_limit: str) -> None:
    config = gpt2_model.Config(width=4096, layers=layers, heads=32, tokens=51200, context=1024)
    params, optimizer = gpt2_model.shapes(config), optax.adamw(1e-4)
    args = (params, jax.eval_shape(optimizer.init, params)), jax.ShapeDtypeStruct((256, 1025), np.int32)
    step, mesh = (
        gpt2_model.training_step(optimizer, config.heads),
        AbstractMesh(shape, tuple("xyz"[: len(shape)])),
    )
    tracing, _ = cold(lambda: jax.make_jaxpr(step)(*args))
    split = jaxshard.parallelize(step, mesh, hardware="tpu-v5p", memory_limit=memory_limit, donate_argnums=0)
    total, plan = cold(lambda: split.plan(*args))
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(
        f"| {layers} | {len(plan.recipe['ops']):,} | {' x '.join(map(str, shape))} | {memory_limit} "
        f"| {tracing:.1f} | {total - tracing:.1f} | {plan.gap:.1%} | {memory:.2f} |",
        flush=True,
    )


def first_step(name: str, mesh: Mesh) -> None:
    work = WORKLOADS[name]()
    waits = []
    for specs in work.recipes.values():
        shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
        waits.append(
            wait_for(jax.jit(work.step, in_shardings=shardings, out_shardings=(shardings[0], None)), work)
        )
    peer, ours = float(np.median(waits)), wait_for(jaxshard.parallelize(work.step), work)
    print(f"| {name} | {peer:.2f} | {ours:.2f} | {ours / peer:.2f} |", flush=True)


def wait_for(step: Any, work: Any) -> float:
    return cold(lambda: jax.block_until_ready(step(work.state, work.data)))[0]


def main() -> None:
    jax.config.update("jax_num_cpu_devices", DEVICES)
    print("| Layers | Operations | Mesh | Limit | Tracing, s | Planning, s | Above the bound | Memory, GB |")
    print("|---|---|---|---|---|---|---|---|")
    plan_for_pod(10, (256,), "1TB")
    for limit in ("1TB", "96GB"):
        for shape in ((256,), (64, 4), (16, 4, 4)):
            plan_for_pod(96, shape, limit)
    print("\n| Program | jit's first step (median recipe), s | jaxshard's, s | Ratio |\n|---|---|---|---|")
    for name in WORKLOADS:
        first_step(name, Mesh(np.array(jax.devices()[:DEVICES]), ("x",)))


if __name__ == "__main__":
    main()
