"""The function that `parallelize` gives."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh

from jaxshard.api import meshes, nesting
from jaxshard.api.arguments import Binder, Structure, refuse_structs
from jaxshard.api.cache import Cache
from jaxshard.api.executable import Executable
from jaxshard.api.tracing import Traced, name_of_function
from jaxshard.driver.options import Options
from jaxshard.errors import ShardingError
from jaxshard.jax_internals import trace_context
from jaxshard.plan import Plan


class Parallelized:
    """A single-device function that runs split. Plans are cached by shapes and static arguments."""

    def __init__(self, fn: Callable[..., Any], binder: Binder, options: Options) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._bind, self._options = fn, binder, options
        self._name, self._cache = name_of_function(fn), Cache(fn, options)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arrays, structure = self._bind(args, kwargs)
        context = trace_context(), meshes.context_mesh()
        try:
            signature = context, structure, [x.sharding for x in arrays], [x.aval for x in arrays]
        except AttributeError:  # only arrays on devices have both
            signature = None
        # Comparing with the latest call is much cheaper than hashing, since most parts are the same objects.
        if (latest := self._cache.latest) is not None and latest[0] == signature:
            return latest[1](arrays)
        return self._call(arrays, structure, context, signature)

    def _call(self, arrays: list[Any], structure: Structure, context: Any, signature: Any) -> Any:
        outlines = tuple(map(_outline, arrays))
        if (call := self._cache.calls.get(key := (context, structure, outlines))) is None:
            refuse_structs(arrays, structure)
            found = self._cache.executable(arrays, structure)
            if isinstance(found, Traced):
                return found.results.fill(nesting.call_closure(found, self._options, arrays, _of_arrays))
            if None in outlines or isinstance(meshes.context_mesh(), AbstractMesh):
                return found.traced.results.fill(self._call_inside_trace(arrays, structure, found))
            call = self._cache.calls[key] = found.call_for(arrays)
        if signature is not None:
            self._cache.latest = signature, call
        return call(arrays)

    def clear_cache(self) -> None:
        """Forgets every trace, plan and compiled program, as `jax.clear_caches` does for all functions."""
        self._cache.cache_clear()

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """The plan for these arguments, which may be `ShapeDtypeStruct`s. Nothing is compiled."""
        arrays, structure = self._bind(args, kwargs)
        return self._executable(arrays, structure).plan(arrays)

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
        self._executable(arrays, structure).check(arrays, tolerance)

    def _executable(self, arrays: Sequence[Any], structure: Structure) -> Executable:
        found = self._cache.executable(arrays, structure)
        if isinstance(found, Traced):
            raise ShardingError(
                f"{self._name} closes over traced values, so it has no plan yet. Pass them as arguments."
            )
        return found

    def _copies(self, arrays: Sequence[Any], structure: Structure) -> list[Any]:
        return self._executable(arrays, structure).place(arrays)

    def _call_inside_trace(self, arrays: list[Any], structure: Structure, found: Executable) -> Any:
        nested = lambda found: self._cache.nested(found, _of_arrays)
        if (mesh := nesting.explicit_mesh(arrays)) is None:
            return nested(found)(*arrays)
        again = lambda *xs: nested(self._executable(xs, structure))(*xs)
        return nesting.with_explicit_results(again, mesh, found.compilation.out_shardings)(*arrays)


class _Method(functools.partial):  # type: ignore[type-arg]
    """A parallelized method, whose `plan`, `lower` and `check` get the instance too."""

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.func, name)
        if name == "place":
            return lambda *args, **kwargs: found(*self.args, *args, **kwargs)[1:]
        return types.MethodType(found, *self.args) if name in ("plan", "lower", "check") else found


def _of_arrays(fn: Callable[..., Any], options: Options) -> Parallelized:
    return Parallelized(fn, Binder(fn, ((), ()), ((), ())), options)


def _outline(leaf: Any) -> Any:
    """All that decides how a call treats one leaf."""
    if isinstance(leaf, jax.core.Tracer):
        return None
    if isinstance(leaf, np.ndarray):
        return leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False)
    return (leaf.aval, leaf.sharding) if hasattr(leaf, "sharding") and hasattr(leaf, "aval") else type(leaf)
