"""Finds the plan for a call. It traces once for each set of shapes, and plans once for each layout."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from jaxshard.api import meshes, searching
from jaxshard.api.arguments import Structure, structs_of
from jaxshard.api.executable import Executable
from jaxshard.api.options import Options
from jaxshard.api.pausing import without_cycle_collection
from jaxshard.api.planned import Planned
from jaxshard.api.progress import Report, progress
from jaxshard.api.replaying import replayed
from jaxshard.api.task import Task
from jaxshard.api.tracing import Traced, name_of_function, trace_call

# The settings that change what a function traces to.
_SETTINGS = (jax.enable_x64, jax.default_matmul_precision, jax.threefry_partitionable, jax.default_prng_impl)


def settings() -> list[Any]:
    return [setting.value for setting in _SETTINGS]


def arrivals_of(arrays: Sequence[Any]) -> list[Any]:
    """The sharding of each argument that has one."""
    return [None if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None) for x in arrays]


class Planner:
    def __init__(self, fn: Callable[..., Any], options: Options) -> None:
        self.fn, self.options = fn, options
        self.name = name_of_function(fn)
        self._tasks: dict[Hashable, Task] = {}
        self._executables: dict[Task, list[Executable]] = {}

    @without_cycle_collection()
    def executable(self, arrays: Sequence[Any], structure: Structure) -> Executable | Traced:
        """A function that closes over values of an enclosing transformation has a trace, but no plan."""
        options, arrivals = self.options, arrivals_of(arrays)
        demanded = meshes.demanded_mesh(
            options.mesh, options.pins, arrivals, options.plan and options.plan.mesh
        )
        mesh = demanded or meshes.mesh_of_arguments(arrivals) or meshes.mesh_of_tracers(arrays)
        with progress(self.name) as report:
            task = self._task(arrays, structure, mesh, is_demanded=demanded is not None)
            if isinstance(task, Traced):
                return task
            mesh = demanded or _mesh_of_inner_pins(task, mesh) or (mesh and meshes.with_auto_axes(mesh))
            known = [e for e in self._executables[task] if self._serves(e.planned, mesh, arrivals)]
            if exact := [e for e in known if mesh in (None, e.planned.mesh)]:
                return exact[0]
            if known:  # on the same mesh with other axis types, or without its devices
                planned = dataclasses.replace(known[0].planned, mesh=mesh)
            else:
                planned = self._plan(task, mesh, arrivals, report)
        task.refuse_if_unfit(planned.compilation)
        self._executables[task].append(executable := Executable(planned))
        return executable

    def _task(
        self, arrays: Sequence[Any], structure: Structure, mesh: Any, is_demanded: bool
    ) -> Task | Traced:
        structs = structs_of(arrays, structure)
        key, axes = (*settings(), structure, structs), mesh and tuple(mesh.shape.items())
        # Results bring the mesh that the search chose to the next call, which must not be traced again.
        searched = self._tasks.get((key, None))
        if searched and any(_is_on(e.planned, mesh) for e in self._executables[searched]):
            return searched
        if (key, axes) not in self._tasks:
            traced = trace_call(self.fn, structure, structs, mesh, is_demanded)
            if traced.outer_tracers:
                return traced
            task = self._tasks[key, axes] = Task(self.name, self.options, structure, traced)
            self._executables[task] = []
        return self._tasks[key, axes]

    def _serves(self, planned: Planned, mesh: Any, arrivals: Sequence[Any]) -> bool:
        return _is_on(planned, mesh) and (self.options.plan is not None or planned.suits(arrivals))

    def _plan(self, task: Task, mesh: Any, arrivals: Sequence[Any], report: Report) -> Planned:
        if self.options.plan is not None:
            return replayed(task, self.options.plan, mesh)
        if mesh is None:
            return searching.on_best_mesh(task, arrivals, report)
        return searching.on_mesh(task, mesh, arrivals, report)


def _is_on(planned: Planned, mesh: Any) -> bool:
    return mesh is None or meshes.same_places(planned.mesh, mesh)


def _mesh_of_inner_pins(task: Task, of_arguments: Any) -> Any:
    for pin in task.inner_pins:
        if isinstance(getattr(pin, "mesh", None), Mesh):
            return meshes.with_auto_axes(pin.mesh)
    axis = task.traced.axis
    if axis is None or (of_arguments and of_arguments.axis_names == (axis,)):
        return None
    return meshes.over_all_devices((jax.device_count(),), [axis])
