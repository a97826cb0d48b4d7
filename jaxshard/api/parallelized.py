"""The function that `parallelize` gives."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh

from jaxshard.api import checking, meshes, placing
from jaxshard.api.arguments import Binder, Structure, Tree, struct_of
from jaxshard.api.executable import Executable
from jaxshard.api.options import Options
from jaxshard.api.planner import Planned, Planner
from jaxshard.api.tracing import Traced, auto_axes, trace_call
from jaxshard.api.transforms import transformable
from jaxshard.errors import ShardingError
from jaxshard.plan import Plan

# The settings that change what a function traces to.
_SETTINGS = (jax.enable_x64, jax.default_matmul_precision, jax.threefry_partitionable, jax.default_prng_impl)


def _settings() -> tuple[Any, ...]:
    return tuple([setting.value for setting in _SETTINGS])


def _outline(leaf: Any) -> Hashable:
    """All that decides how a call treats one leaf."""
    if isinstance(leaf, jax.core.Tracer):
        return None
    if isinstance(leaf, jax.Array):
        return leaf.aval, leaf.sharding
    return (leaf.shape, leaf.dtype) if isinstance(leaf, np.ndarray) else type(leaf)


class _Call(NamedTuple):
    """What a call with known kinds of arguments has left to do."""

    run: Callable[..., list[Any]]
    moves: list[tuple[int, Any]]
    results: Tree

    def __call__(self, arrays: list[Any]) -> Any:
        for i, sharding in self.moves:
            arrays[i] = placing.moved(arrays[i], sharding)
        return self.results.fill(self.run(*arrays))


class Parallelized:
    """A single-device function that runs split. Plans are cached by shapes and static arguments."""

    def __init__(self, fn: Callable[..., Any], binder: Binder, options: Options) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._bind, self._options = fn, binder, options
        self._name = getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__)
        self._planners: dict[Hashable, Planner] = {}
        self._executables: dict[Planned, Executable] = {}
        self._calls: dict[Hashable, _Call] = {}
        self._latest: tuple[Any, _Call] | None = None

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Comparing with the latest call is much cheaper than hashing, since most parts are the same objects.
        context, glance = (_settings(), jax.sharding.get_abstract_mesh()), None
        if not kwargs and not self._bind.static:
            leaves, treedef = jax.tree.flatten(args)
            with contextlib.suppress(AttributeError):  # only arrays on devices have both
                glance = context, treedef, [x.sharding for x in leaves], [x.aval for x in leaves]
                if self._latest is not None and self._latest[0] == glance:
                    return self._latest[1](leaves)
        return self._call(*self._bind(args, kwargs), context, glance)

    def _call(self, arrays: list[Any], structure: Structure, context: Any, glance: Any) -> Any:
        outlines = tuple(map(_outline, arrays))
        key = context, structure, outlines, None if context[1].empty else meshes.context_mesh()
        if (call := self._calls.get(key)) is None:
            mesh, traced, planner = self._trace(arrays, structure)
            if planner is None or None in outlines or isinstance(key[-1], AbstractMesh):
                return self._call_inside_trace(arrays, structure, mesh, traced, planner)
            call = self._calls[key] = self._prepare(planner.planned(mesh, _arrivals(arrays)), arrays)
        if glance is not None:
            self._latest = glance, call
        return call(arrays)

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """The plan for these arguments, which may be `ShapeDtypeStruct`s. Nothing is compiled."""
        return self._planned(*self._bind(args, kwargs)).plan

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """The split program, with the function's own arguments and results."""
        planned = self._planned(*self._bind(args, kwargs))
        with _on(planned.mesh):
            return self._executable(planned).lower()

    def place(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Copies of the arguments, on the devices as the plan wants them.

        Keywords that have a position come back in it; any others come last, as a dict.
        """
        arrays, structure = self._bind(args, kwargs)
        shardings = _with_devices(self._planned(arrays, structure)).in_shardings
        placed, keywords = structure.arguments(structure.tree.fill(map(placing.copied, arrays, shardings)))
        return (*placed, keywords) if keywords else tuple(placed)

    def check(self, *args: Any, tolerance: float | None = None, **kwargs: Any) -> None:
        """Runs the function split and on one device, on copies, and raises if a result differs.

        Floats may differ by `tolerance` times the largest value of their leaf; the default suits the dtype.
        """
        if tolerance is not None and "tolerance" in self._bind.signature.parameters:
            kwargs, tolerance = {**kwargs, "tolerance": tolerance}, None
        arrays, structure = self._bind(args, kwargs)
        planned = _with_devices(self._planned(arrays, structure))
        copies = list(map(placing.copied, arrays, planned.in_shardings))
        got = self._prepare(planned, copies).run(*copies)
        traced = planned.planner.traced
        with jax.set_mesh(None):
            want = checking.run_alone(traced.closed, arrays)
        checking.compare(got, want, traced.result_paths(), tolerance)

    def _trace(self, arrays: Sequence[Any], structure: Structure) -> tuple[Any, Traced, Planner | None]:
        """There is no planner if the function closes over values of an enclosing transformation."""
        structs, plan = tuple(map(struct_of, arrays)), self._options.plan
        mesh = meshes.known_mesh(
            self._options.mesh, self._options.pins, _arrivals(arrays) if plan is None else []
        )
        context = mesh if mesh is not None or plan is None else plan.mesh
        # Arguments that an earlier call split bring its mesh, which must not cause another trace.
        key = _settings(), structure, structs
        for named in (None, context and auto_axes(context)):
            planner = self._planners.get((key, named))
            if planner and (named or context is None or any(p.mesh == mesh for p in planner.plans)):
                return mesh, planner.traced, planner
        traced = trace_call(self._fn, structure, structs, context)
        if traced.outer_tracers:
            return mesh, traced, None
        planner = self._planners[key, named] = Planner(self._name, self._options, structure, traced)
        return mesh, traced, planner

    def _planned(self, arrays: Sequence[Any], structure: Structure) -> Planned:
        mesh, _, planner = self._trace(arrays, structure)
        if planner is None:
            raise ShardingError(
                f"{self._name} closes over traced values, so it has no plan yet. Pass them as arguments."
            )
        return planner.planned(mesh, _arrivals(arrays))

    def _executable(self, planned: Planned) -> Executable:
        executable = (self._executables.get(planned) or Executable(planned)).verified()
        self._executables[executable.planned] = executable
        return executable

    def _prepare(self, planned: Planned, arrays: Sequence[Any]) -> _Call:
        mesh = _with_devices(planned).mesh
        with _on(mesh):
            run = self._executable(planned).flat
        if meshes.context_mesh() not in (None, mesh):
            run = functools.partial(_run_on, mesh, run)
        moves = [(i, s) for i, s in enumerate(planned.in_shardings) if not placing.is_in_place(arrays[i], s)]
        return _Call(run, moves, planned.planner.traced.results)

    def _call_inside_trace(
        self, arrays: list[Any], structure: Structure, mesh: Any, traced: Traced, planner: Planner | None
    ) -> Any:
        options = dataclasses.replace(
            self._options, mesh=mesh, in_shardings=None, out_shardings=None, plan=None
        )
        derived = lambda fn: Parallelized(fn, Binder(fn, ((), ()), ((), ())), options)
        closed, outer = traced.closed, traced.outer_tracers

        def alone(*values: Any) -> list[Any]:
            given = iter(values[: len(outer)])
            consts = [next(given) if isinstance(c, jax.core.Tracer) else c for c in closed.consts]
            return jax.core.eval_jaxpr(closed.jaxpr, consts, *values[len(outer) :])

        if planner is None:
            return traced.results.fill(derived(alone)(*outer, *arrays))
        planned = planner.planned(mesh, _arrivals(arrays))
        run = self._executables.setdefault(planned, Executable(planned)).function()

        def split(*values: Any) -> list[Any]:
            if AxisType.Explicit in planned.mesh.axis_types:
                return run(*jax.reshard(list(values), [s.spec for s in planned.in_shardings]))
            return run(*values)

        return traced.results.fill(transformable(alone, split, derived)(*arrays))


def _arrivals(arrays: Sequence[Any]) -> list[Any]:
    return [None if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None) for x in arrays]


def _with_devices(planned: Planned) -> Planned:
    if not isinstance(planned.mesh, Mesh):
        raise ShardingError(
            f"The mesh {dict(planned.mesh.shape)} has no devices, so it can only plan and lower. To run, pass a Mesh."
        )
    return planned


def _on(mesh: Any) -> contextlib.AbstractContextManager[Any]:
    """Sets aside a context mesh other than the plan's."""
    return contextlib.nullcontext() if meshes.context_mesh() in (None, mesh) else jax.set_mesh(None)


def _run_on(mesh: Any, run: Callable[..., list[Any]], *arrays: Any) -> list[Any]:
    with _on(mesh):
        return run(*arrays)
