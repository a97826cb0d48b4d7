"""What a parallelized function remembers between calls.

It is traced again whenever `jax.jit` would be: for other shapes, static values or settings of JAX, and after
`jax.clear_caches`. Each trace is planned once for each mesh and set of arriving layouts.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.extend.backend import register_backend_cache

from jaxshard.api import meshes, nesting, pins
from jaxshard.api.arguments import Structure, arrivals_of, structs_of
from jaxshard.api.executable import Executable
from jaxshard.api.kinds import ArgumentKind, Runner
from jaxshard.api.tracing import Traced, name_of_function, trace_call
from jaxshard.driver.meshes import same_places, with_auto_axes
from jaxshard.driver.options import Options
from jaxshard.driver.progress import progress
from jaxshard.driver.searching import compile_task
from jaxshard.driver.task import Task
from jaxshard.jax_internals import trace_context


class Cache:
    def __init__(self, fn: Callable[..., Any], options: Options, kinds: Sequence[ArgumentKind]) -> None:
        self.fn, self.options, self.kinds = fn, options, kinds
        self.cache_clear()
        register_backend_cache(self, "jaxshard.parallelize")

    def cache_clear(self) -> None:
        self.latest: tuple[Any, Callable[[list[Any]], Any]] | None = None
        self.calls: dict[Hashable, Callable[[list[Any]], Any]] = {}
        self.nested: Callable[..., Any] = functools.cache(nesting.nested)
        self._traces: dict[Hashable, tuple[Traced, Task]] = {}
        self._executables: dict[Hashable, list[Executable]] = {}
        self._going_by_types: set[Hashable] = set()
        for kind in self.kinds:
            kind.cache_clear()

    def runner(self, arrays: Sequence[Any], structure: Structure) -> Runner | Traced:
        """A function that closes over values of an enclosing transformation has a trace, but no plan."""
        if special := next(filter(None, (kind.runner(arrays, structure) for kind in self.kinds)), None):
            return special
        structs = pins.in_pinned_memory(structs_of(arrays, structure), self.options, structure)
        arrivals = arrivals_of(arrays)
        with jax.sharding.use_abstract_mesh(meshes.NO_MESH):  # the function sees the plan's mesh instead
            untyped = trace_context(), structure, structs
        key = untyped, untyped in self._going_by_types and _explicit_axes(arrays)
        known = self._executables.setdefault(key, [])
        # State stays on the mesh of the step that gave it, even if it came back whole.
        home = next((with_auto_axes(each.mesh) for each in known if each.holds_state(arrivals)), None)
        mesh, is_demanded = meshes.asked_for(self.options, arrivals, home)
        mesh = mesh or meshes.mesh_of_tracers(arrays)
        with progress(name_of_function(self.fn)) as report:
            if (key, _axes(mesh)) not in self._traces:
                traced = trace_call(self.fn, structure, structs, mesh, is_demanded, arrays)
                if traced.outer_tracers:
                    return traced
                if traced.goes_by_types and untyped not in self._going_by_types:
                    self._going_by_types.add(untyped)
                    key = untyped, _explicit_axes(arrays)
                    known = self._executables.setdefault(key, [])
                self._traces[key, _axes(mesh)] = traced, traced.task(self.options)
            traced, task = self._traces[key, _axes(mesh)]
            if not is_demanded:
                mesh = meshes.of_inner_pins(task.program, traced.axis, mesh)
            is_on_mesh = lambda each: same_places(each.mesh, mesh) if mesh else each.task is task
            suited = [each for each in known if is_on_mesh(each) and each.suits(arrivals)]
            if exact := [each for each in suited if mesh in (None, each.mesh)]:
                return exact[0]
            if suited:  # on the same mesh with other axis types, or without its devices
                found = replace(suited[0], compilation=replace(suited[0].compilation, mesh=mesh))
            else:
                compilation = compile_task(task, mesh, arrivals, report)
                arrived = {} if self.options.plan else task.arriving(compilation.mesh, arrivals)
                found = Executable(traced, task, compilation, frozenset(arrived))
        known.append(found)
        self._traces.setdefault((key, _axes(found.mesh)), (traced, task))  # results bring this mesh back
        return found


def _explicit_axes(arrays: Sequence[Any]) -> Hashable:
    return jax.sharding.get_abstract_mesh().explicit_axes, *(jax.typeof(x).sharding.spec for x in arrays)


def _axes(mesh: Any) -> Hashable:
    return mesh and tuple(mesh.shape.items())
