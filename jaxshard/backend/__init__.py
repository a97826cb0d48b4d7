"""From a schedule to JAX code, and what each of XLA's back ends needs on the way."""

from collections.abc import Callable
from typing import Any

from jax.sharding import Mesh

from jaxshard.backend.cpu.bags import bags_in_blocks
from jaxshard.backend.cpu.emit import CpuEmitter
from jaxshard.backend.emit import Emitter
from jaxshard.backend.stacks import stacks_in_place
from jaxshard.backend.sweeps import paired_sweeps
from jaxshard.schedule.donation import written_in_place
from jaxshard.schedule.steps import Schedule
from jaxshard.search.problem import Problem


def tuned_for_xla(schedule: Schedule, problem: Problem) -> Schedule:
    """With its loops in the forms in which XLA copies least. The plan is read off the result."""
    schedule = stacks_in_place(schedule, written_in_place(schedule, problem.boundary).values())
    schedule = schedule.everywhere(paired_sweeps)
    if problem.platform == "cpu":
        schedule = schedule.everywhere(lambda region: bags_in_blocks(region, problem.machine))
    return schedule


def to_jax(schedule: Schedule, mesh: Any) -> Callable[..., tuple[Any, ...]]:
    """The `shard_map` that runs it."""
    return (CpuEmitter if platform_of(mesh) == "cpu" else Emitter)(mesh)(schedule)


def platform_of(mesh: Any) -> str:
    return mesh.devices.flat[0].platform if isinstance(mesh, Mesh) else ""
