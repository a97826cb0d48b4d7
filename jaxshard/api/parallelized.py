"""`parallelize`, and the function that it gives."""

import functools
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, overload

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh

from jaxshard.api import meshes, nesting
from jaxshard.api.arguments import Binder, Structure, refuse_structs
from jaxshard.api.cache import Cache
from jaxshard.api.executable import Executable
from jaxshard.api.kinds import KINDS, Runner
from jaxshard.api.tracing import IS_TRACING, Traced
from jaxshard.cost.hardware import Hardware
from jaxshard.driver.options import Options
from jaxshard.errors import ShardingError
from jaxshard.jax_internals import trace_context
from jaxshard.plan import Plan


@overload
def parallelize(fn: Callable[..., Any], **options: Any) -> Parallelized: ...
@overload
def parallelize(fn: None = None, **options: Any) -> Callable[[Callable[..., Any]], Parallelized]: ...
def parallelize(  # type: ignore[misc]
    fn: Callable[..., Any] | None = None,
    mesh: Mesh | AbstractMesh | None = None,
    *,
    in_shardings: Any = None,
    out_shardings: Any = None,
    donate_argnums: int | Sequence[int] = (),
    donate_argnames: str | Sequence[str] = (),
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
    memory_limit: float | str | None = None,
    hardware: Hardware | str | None = None,
    exchange_groups: int | None = None,
    plan: Any = None,
    strict: bool = False,
) -> Any:
    """Splits a single-device function over the devices. Without `fn`, gives a decorator.

    Args:
        mesh: default: that of `jax.set_mesh`, the pins or the arguments, else the best over all devices.
        in_shardings, out_shardings: pins, as pytree prefixes of PartitionSpec or NamedSharding; None is free.
        donate_argnums, donate_argnames, static_argnums, static_argnames: as for `jax.jit`.
        memory_limit: bytes, or a size such as "16GiB", on each device. Default: the hardware's memory.
        hardware: a `Hardware`, or a name such as "h100" or "tpu-v5e". Default: from the devices.
        exchange_groups: pairwise exchange around experts. None decides by cost, 1 never, G forces G groups.
        plan: a `Plan` or its file, to use with no search.
        strict: raise where an operation has no rule and would run on whole operands.
    """
    options = Options(
        mesh, in_shardings, out_shardings, memory_limit, hardware, exchange_groups, plan, strict
    )

    def decorate(fn: Callable[..., Any]) -> Parallelized:
        if not callable(fn):
            raise ShardingError(f"parallelize takes a function first, not {fn!r}. Give options by keyword.")
        static, donated = (static_argnums, static_argnames), (donate_argnums, donate_argnames)
        return Parallelized(fn, options, static, donated, [kind(fn, options) for kind in KINDS])

    return decorate if fn is None else decorate(fn)


class Parallelized:
    """A single-device function that runs split. `static` and `donated` each hold numbers, then names."""

    def __init__(
        self, fn: Any, options: Options, static: Any = ((), ()), donated: Any = ((), ()), kinds: Any = ()
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._bind, self._cache = Binder(fn, static, donated), Cache(fn, options, kinds)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arrays, structure = self._bind(args, kwargs)
        if IS_TRACING.value and self._cache.options.plan is None:
            return nesting.call_inlined(self._cache.fn, self._cache.options, arrays, structure)
        context = trace_context(), (mesh := meshes.context_mesh())
        try:
            signature = context, structure, [x.sharding for x in arrays], [x.aval for x in arrays]
        except AttributeError:  # only arrays on devices have both
            signature = None
        # Comparing with the latest call is much cheaper than hashing, since most parts are the same objects.
        if (latest := self._cache.latest) is not None and latest[0] == signature:
            return latest[1](arrays)
        outlines = tuple(map(_outline, arrays))
        if (call := self._cache.calls.get(key := (context, structure, outlines))) is None:
            refuse_structs(arrays, structure)
            found = self._cache.runner(arrays, structure)
            if isinstance(found, Traced):
                return nesting.call_closure(found, self._cache.options, arrays, Parallelized)
            if isinstance(found, Executable) and (None in outlines or isinstance(mesh, AbstractMesh)):
                return found.traced.results.fill(self._call_inside_trace(arrays, structure, found))
            call = self._cache.calls[key] = found.call_for(arrays)
        if signature is not None:
            self._cache.latest = signature, call
        return call(arrays)

    def prefetch[Batch](self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yields the batches. A call that is given one of them fetches the next one's rows while it runs."""
        for kind in self._cache.kinds:
            batches = kind.prefetch(batches)
        return iter(batches)

    def clear_cache(self) -> None:
        """Forgets every trace, plan and compiled program, as `jax.clear_caches` does for all functions."""
        self._cache.cache_clear()

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """The plan for these arguments, which may be `ShapeDtypeStruct`s. Nothing is compiled."""
        arrays, structure = self._bind(args, kwargs)
        return self._runner(arrays, structure).plan(arrays)

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """The split program, with the function's own arguments and results."""
        return self._runner(*self._bind(args, kwargs)).lower()

    def place(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Copies of the arguments, on the devices as the plan wants them.

        Keywords that have a position come back in it; any others come last, as a dict. Tables come back as
        they are, and the arrays that their ids come from stay where they are.
        """
        arrays, structure = self._bind(args, kwargs)
        copies = self._runner(arrays, structure).place(arrays)
        placed, keywords = structure.arguments(structure.tree.fill(copies))
        return (*placed, keywords) if keywords else tuple(placed)

    def check(self, *args: Any, tolerance: float | None = None, **kwargs: Any) -> None:
        """Runs the function split and on one device, on copies, and raises if a result differs.

        Floats may differ by `tolerance` times the largest value of their leaf. The default suits their
        types, and allows for what the function itself makes of rounding.
        """
        if tolerance is not None and "tolerance" in self._bind.signature.parameters:
            kwargs, tolerance = {**kwargs, "tolerance": tolerance}, None
        arrays, structure = self._bind(args, kwargs)
        self._runner(arrays, structure).check(arrays, tolerance)

    def _runner(self, arrays: Sequence[Any], structure: Structure) -> Runner:
        if isinstance(found := self._cache.runner(arrays, structure), Traced):
            raise ShardingError(
                f"{found.name} closes over traced values, so it has no plan yet. Pass them as arguments."
            )
        return found

    def _call_inside_trace(self, arrays: list[Any], structure: Structure, found: Executable) -> Any:
        mesh = meshes.context_mesh() or meshes.mesh_of_tracers(arrays)
        if mesh is None or AxisType.Explicit not in mesh.axis_types:
            return self._cache.nested(found, Parallelized)(*arrays)
        again = lambda *xs: self._cache.nested(self._runner(xs, structure), Parallelized)(*xs)
        return nesting.with_explicit_results(again, mesh, found.compilation.out_shardings)(*arrays)


class _Method(functools.partial):  # type: ignore[type-arg]
    """A parallelized method, whose `plan`, `lower` and `check` get the instance too."""

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.func, name)
        if name == "place":
            return lambda *args, **kwargs: found(*self.args, *args, **kwargs)[1:]
        return types.MethodType(found, *self.args) if name in ("plan", "lower", "check") else found


def _outline(leaf: Any) -> Any:
    """All that decides how a call treats one leaf."""
    if isinstance(leaf, jax.core.Tracer):
        return None
    if isinstance(leaf, np.ndarray):
        return leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False)
    return (leaf.aval, leaf.sharding) if hasattr(leaf, "sharding") and hasattr(leaf, "aval") else type(leaf)
