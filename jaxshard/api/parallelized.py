"""The function that `parallelize` gives."""

import functools
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from jaxshard.api import checking, meshes, nesting, placing
from jaxshard.api.arguments import Binder, Structure, Tree
from jaxshard.api.executable import Executable, on_own_mesh
from jaxshard.api.options import Options
from jaxshard.api.pausing import without_cycle_collection
from jaxshard.api.planner import Planner, arrivals_of, settings
from jaxshard.api.processes import compare_with_others
from jaxshard.api.tracing import Traced
from jaxshard.errors import ShardingError
from jaxshard.plan import Plan


class _Call(NamedTuple):
    """What a call with known kinds of arguments has left to do."""

    run: Callable[..., Sequence[Any]]
    shardings: list[Any]
    to_move: list[int]
    to_copy: list[int]
    results: Tree
    donated: list[tuple[int, str]]  # the position and path of each donated `jax.Array`

    def __call__(self, arrays: list[Any]) -> Any:
        for i, path in self.donated:  # JAX's own error names no argument, and JAX 0.10 can crash instead
            if arrays[i].is_deleted():
                raise RuntimeError(
                    f"{path} has been deleted. If an earlier call consumed it, pass its result."
                )
        if self.to_move:
            moved = placing.moved(
                [arrays[i] for i in self.to_move], [self.shardings[i] for i in self.to_move]
            )
            for i, array in zip(self.to_move, moved):
                arrays[i] = array
        for i in self.to_copy:
            arrays[i] = placing.copied(arrays[i], self.shardings[i])
        return self.results.fill(self.run(*arrays))


class Parallelized:
    """A single-device function that runs split. Plans are cached by shapes and static arguments."""

    def __init__(self, fn: Callable[..., Any], binder: Binder, options: Options) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._bind, self._options = fn, binder, options
        self._planner = Planner(fn, options)
        self._name = self._planner.name
        self._calls: dict[Hashable, _Call] = {}
        self._nested = functools.cache(functools.partial(nesting.nested, parallelize=_of_arrays))
        self._latest: tuple[Any, _Call] | None = None

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arrays, structure = self._bind(args, kwargs)
        context = (*settings(), meshes.context_mesh())
        try:
            glance = context, structure, [x.sharding for x in arrays], [x.aval for x in arrays]
        except AttributeError:  # only arrays on devices have both
            glance = None
        # Comparing with the latest call is much cheaper than hashing, since most parts are the same objects.
        if (latest := self._latest) is not None and latest[0] == glance:
            return latest[1](arrays)
        return self._call(arrays, structure, context, glance)

    def _call(self, arrays: list[Any], structure: Structure, context: Any, glance: Any) -> Any:
        outlines = tuple(map(_outline, arrays))
        if (call := self._calls.get((context, structure, outlines))) is None:
            _refuse_structs(arrays, structure)
            found = self._planner.executable(arrays, structure)
            is_traced = None in outlines or isinstance(meshes.context_mesh(), AbstractMesh)
            if is_traced or isinstance(found, Traced):
                return self._call_inside_trace(arrays, structure, found)
            call = self._calls[context, structure, outlines] = _prepared(found, arrays)
        if glance is not None:
            self._latest = glance, call
        return call(arrays)

    @without_cycle_collection()
    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """The plan for these arguments, which may be `ShapeDtypeStruct`s. Nothing is compiled."""
        arrays, structure = self._bind(args, kwargs)
        return self._executable(arrays, structure).planned.plan_for(arrivals_of(arrays))

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """The split program, with the function's own arguments and results."""
        return self._executable(*self._bind(args, kwargs)).lower()

    def place(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Copies of the arguments, on the devices as the plan wants them.

        Keywords that have a position come back in it; any others come last, as a dict. Tables come back as
        they are, and the arrays that their ids come from stay where they are.
        """
        arrays, structure = self._bind(args, kwargs)
        placed, keywords = structure.arguments(structure.tree.fill(self._copies(arrays, structure)))
        return (*placed, keywords) if keywords else tuple(placed)

    def check(self, *args: Any, tolerance: float | None = None, **kwargs: Any) -> None:
        """Runs the function split and on one device, on copies, and raises if a result differs.

        Floats may differ by `tolerance` times the largest value of their leaf. The default suits their
        types, and allows for what the function itself makes of rounding.
        """
        if tolerance is not None and "tolerance" in self._bind.signature.parameters:
            kwargs, tolerance = {**kwargs, "tolerance": tolerance}, None
        self._check(*self._bind(args, kwargs), tolerance)

    def _check(self, arrays: list[Any], structure: Structure, tolerance: float | None) -> None:
        copies, executable = self._copies(arrays, structure), self._executable(arrays, structure)
        got, task = _prepared(executable, copies).run(*copies), executable.planned.task
        with jax.set_mesh(None):
            checking.check(got, task.traced, task.program, arrays, tolerance)

    def _executable(self, arrays: Sequence[Any], structure: Structure) -> Executable:
        found = self._planner.executable(arrays, structure)
        if isinstance(found, Traced):
            raise ShardingError(
                f"{self._name} closes over traced values, so it has no plan yet. Pass them as arguments."
            )
        return found

    def _copies(self, arrays: Sequence[Any], structure: Structure) -> list[Any]:
        _refuse_structs(arrays, structure)
        executable = self._executable(arrays, structure)
        _refuse_abstract(executable.planned.mesh)
        return list(map(placing.copied, arrays, executable.fitted.in_shardings))

    def _call_inside_trace(self, arrays: list[Any], structure: Structure, found: Executable | Traced) -> Any:
        if isinstance(found, Traced):
            results = nesting.call_closure(self._name, self._options, structure, found, arrays, _of_arrays)
            return found.results.fill(results)
        planned = found.planned
        if (mesh := nesting.explicit_mesh(arrays)) is None:
            return planned.task.traced.results.fill(self._nested(found)(*arrays))
        again = lambda *xs: self._nested(self._executable(xs, structure))(*xs)
        typed = nesting.with_explicit_results(again, mesh, planned.out_shardings)
        return planned.task.traced.results.fill(typed(*arrays))


class _Method(functools.partial):  # type: ignore[type-arg]
    """A parallelized method, whose `plan`, `lower` and `check` get the instance too."""

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.func, name)
        if name == "place":
            return lambda *args, **kwargs: found(*self.args, *args, **kwargs)[1:]
        return types.MethodType(found, *self.args) if name in ("plan", "lower", "check") else found


def _of_arrays(fn: Callable[..., Any], options: Options) -> Parallelized:
    return Parallelized(fn, Binder(fn, ((), ()), ((), ())), options)


def _prepared(executable: Executable, arrays: Sequence[Any]) -> _Call:
    mesh = executable.planned.mesh
    _refuse_abstract(mesh)
    run = executable.flat if meshes.context_mesh() in (None, mesh) else on_own_mesh(executable.flat, mesh)
    planned = executable.planned  # the memory check may just have replaced it
    compare_with_others(planned, arrays)
    shardings, donated = planned.in_shardings, planned.task.donated
    astray = [i for i, wanted in enumerate(shardings) if not placing.is_in_place(arrays[i], wanted)]
    # A moved array may share one device's buffer with another argument. Donating that would fail on that
    # device alone, and leave the others waiting for it.
    to_copy = {i for i in astray if i in donated and isinstance(arrays[i], jax.Array)}
    to_move = [i for i in astray if i not in to_copy]
    on_devices = [(i, planned.task.paths[i]) for i in sorted(donated) if isinstance(arrays[i], jax.Array)]
    return _Call(run, shardings, to_move, sorted(to_copy), planned.task.traced.results, on_devices)


def _outline(leaf: Any) -> Any:
    """All that decides how a call treats one leaf."""
    if isinstance(leaf, jax.core.Tracer):
        return None
    if isinstance(leaf, np.ndarray):
        return leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False)
    return (leaf.aval, leaf.sharding) if hasattr(leaf, "sharding") and hasattr(leaf, "aval") else type(leaf)


def _refuse_structs(arrays: Sequence[Any], structure: Structure) -> None:
    for i, array in enumerate(arrays):
        if isinstance(array, jax.ShapeDtypeStruct):
            raise ShardingError(
                f"{structure.paths()[i]} is a ShapeDtypeStruct, which has no values. Only `plan` and `lower` "
                "take those; pass an array here."
            )


def _refuse_abstract(mesh: Any) -> None:
    if not isinstance(mesh, Mesh):
        raise ShardingError(
            f"The mesh {dict(mesh.shape)} has no devices here ({jax.device_count()} are attached), so it can "
            "only plan and lower. To run, pass a Mesh."
        )
