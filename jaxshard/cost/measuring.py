"""Measures the attached devices: a matrix product, a pass over memory, and sums over each mesh axis."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxshard.cost.traffic import RECEIVED
from jaxshard.errors import ShardingError
from jaxshard.ir.layout import Grid

_RUNS = 3
_ROUNDS = 4  # in one program, so that the cost of a launch is spread over several
# The side of the square that each device works on. Smaller ones would not saturate an accelerator.
_SIDES = {"cpu": 512}
_ACCELERATOR_SIDE = 8192


def mesh_to_measure(mesh: Any) -> Mesh:
    """`mesh` with Auto axes, or a line of all devices."""
    if not isinstance(mesh, Mesh | None):
        raise ShardingError(f"Hardware.measure runs on devices, and {mesh!r} has none. Give a Mesh, or None.")
    return Mesh(jax.devices(), ("x",)) if mesh is None else Mesh(mesh.devices, mesh.axis_names)


def measure_figures(mesh: Mesh, memory: int | None) -> dict[str, Any]:
    """The fields of a `Hardware`. Every process must call this, and all get process 0's figures."""
    device, grid = mesh.local_devices[0], Grid.of(mesh)
    side = _SIDES.get(device.platform, _ACCELERATOR_SIDE)
    dtype = jnp.float32 if device.platform == "cpu" else jnp.bfloat16
    large, tiny = (jax.ShapeDtypeStruct(shape, dtype) for shape in ((4 * side, side), (1, 1)))
    size = large.size * large.dtype.itemsize

    with jax.set_mesh(None):
        figures = [
            2 * large.size * side / _seconds(lambda x: x @ x[:side], large, mesh),
            2 * size / _seconds(lambda x: x + 1, large, mesh),
        ]
        for axis, count in zip(grid.names, grid.sizes):
            latency, total = (_seconds(lambda x, a=axis: lax.psum(x, a), s, mesh) for s in (tiny, large))  # type: ignore[misc]
            figures += [size * RECEIVED["psum"](count) / max(total - latency, total / 10), latency]
        shared = multihost_utils.broadcast_one_to_all(np.array([*figures, memory or 0], np.float32))
    flops, memory_bandwidth, *links, first_memory = np.asarray(shared).tolist()

    def by_axis(values: list[float], with_no_links: float) -> Any:
        return dict(zip(grid.names, values)) if len(values) > 1 else next(iter(values), with_no_links)

    return {
        "flops": flops,
        "memory_bandwidth": memory_bandwidth,
        "link_bandwidth": by_axis(links[::2], memory_bandwidth),
        "link_latency": by_axis(links[1::2], 0.0),
        "memory": int(first_memory) or None,
    }


def _seconds(work: Callable[[Any], Any], shard: jax.ShapeDtypeStruct, mesh: Mesh) -> float:
    """The best time of `work`, with every device doing it at once. All processes launch the same runs."""
    spec = PartitionSpec(mesh.axis_names)
    rounds = lambda x: lax.fori_loop(0, _ROUNDS, lambda _, x: work(x), x)
    run = jax.jit(
        jax.shard_map(rounds, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False), donate_argnums=0
    )
    rows, columns = shard.shape
    x = jnp.zeros((rows * mesh.size, columns), shard.dtype, device=NamedSharding(mesh, spec))
    times = []
    for _ in range(_RUNS + 1):  # the first compiles
        start = time.perf_counter()
        x = run(x).block_until_ready()
        times.append(time.perf_counter() - start)
    return min(times[1:]) / _ROUNDS
