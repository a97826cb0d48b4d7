"""Makes sure that the processes of one `jax.distributed` run have the same plan and host arrays."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxshard.api.arguments import HostValue
from jaxshard.driver.pipeline import Compilation
from jaxshard.driver.replay import recipe_of
from jaxshard.driver.task import Task
from jaxshard.errors import ShardingError


def compare_with_others(task: Task, compilation: Compilation, arrays: Sequence[Any]) -> None:
    """Processes with different plans would wait for each other for ever, or mix up their data."""
    if jax.process_count() == 1:
        return
    devices = compilation.mesh.devices.flat if isinstance(compilation.mesh, Mesh) else jax.devices()
    transfers = [step.transfers for step in compilation.schedule.every_step() if step.transfers]
    plan = repr((dict(compilation.mesh.shape), recipe_of(compilation), transfers)).encode()
    on_host = [x if isinstance(x, HostValue) else 0 for x in arrays]
    contents: list[Any] = [plan, *(np.ascontiguousarray(x).reshape(-1).view(np.uint8) for x in on_host)]
    digests = [np.frombuffer(hashlib.sha256(content).digest()[:8], np.uint8) for content in contents]
    devices = sorted(devices, key=lambda device: device.process_index)
    # The number of arguments may differ too, so the plans go first.
    if others := _dissenters(digests[:1], devices).get(0):
        raise ShardingError(
            f"Processes {others} planned {task.name} differently from process {devices[0].process_index}. "
            "Give every process the same function, shapes, options and hardware, or the same saved plan."
        )
    for i, others in _dissenters(digests, devices).items():
        raise ShardingError(
            f"{task.paths[i - 1]} has other values in processes {others} than in process "
            f"{devices[0].process_index}. A host array stands for the whole argument. To give each process "
            "its own rows, use jax.make_array_from_process_local_data."
        )


def _dissenters(digests: Sequence[np.ndarray], devices: Sequence[Any]) -> dict[int, list[int]]:
    """For each digest that differs, the processes that disagree with the first."""
    with ThreadPoolExecutor(1) as thread:  # a new thread is outside the caller's traces and meshes
        rows = thread.submit(_from_each_device, np.stack(digests), devices).result()
    differs, processes = (rows != rows[0]).any(-1), np.array([device.process_index for device in devices])
    return {i: np.unique(processes[column]).tolist() for i, column in enumerate(differs.T) if column.any()}


def _from_each_device(local: np.ndarray, devices: Sequence[Any]) -> np.ndarray:
    mesh = Mesh(np.array(devices), ("all",))
    rows = jax.make_array_from_callback(
        (mesh.size, *local.shape), NamedSharding(mesh, PartitionSpec("all")), lambda _: local[None]
    )
    return np.asarray(jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, PartitionSpec()))(rows))
