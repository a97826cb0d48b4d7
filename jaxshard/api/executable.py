"""A plan as a jitted function, with its memory limit checked against XLA's own figure."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from jaxshard.api.planner import Planned
from jaxshard.emit import emit
from jaxshard.errors import ShardingError
from jaxshard.plan import recipe

_REPLANS = 4
_CLEARLY_FITS = 0.25  # of the limit: predictions below this are not checked before the first call


class Executable:
    def __init__(self, planned: Planned) -> None:
        self.planned = planned
        self.is_verified = False

    @functools.cached_property
    def flat(self) -> Any:
        """Takes and gives lists of arrays."""
        planned = self.planned
        return jax.jit(
            self.function(),
            in_shardings=tuple(planned.in_shardings),
            out_shardings=planned.out_shardings,
            donate_argnums=sorted(planned.planner.donated),
        )

    def function(self) -> Callable[..., list[Any]]:
        planned = self.planned
        mapped, avals = (
            emit(planned.compilation.schedule, planned.mesh),
            planned.planner.traced.closed.out_avals,
        )

        def run(*arrays: Any) -> list[Any]:
            return [_weakened(x) if aval.weak_type else x for x, aval in zip(mapped(*arrays), avals)]

        run.__name__ = planned.planner.name
        return run

    def structs(self) -> list[jax.ShapeDtypeStruct]:
        avals = self.planned.planner.traced.closed.in_avals
        return [
            jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)
            for aval, sharding in zip(avals, self.planned.in_shardings)
        ]

    def lower(self) -> jax.stages.Lowered:
        """With the function's own arguments and results."""
        planned, run = self.planned, self.function()
        structure, results = planned.planner.structure, planned.planner.traced.results
        count = len(structure.names)

        @functools.wraps(run, ("__name__",), ())
        def structured(*args: Any, **kwargs: Any) -> Any:
            return results.fill(run(*jax.tree.leaves((args, kwargs))), keep_others=False)

        del structured.__wrapped__
        dynamic = structure.tree.fill(self.structs(), keep_others=False)
        shardings = structure.tree.fill(planned.in_shardings, keep_others=False)
        jitted = jax.jit(
            structured,
            **({} if structure.has_keywords else {"in_shardings": shardings}),
            out_shardings=results.fill(planned.out_shardings, keep_others=False),
            donate_argnums=[key for key in structure.donated if isinstance(key, int)],
            donate_argnames=[key for key in structure.donated if isinstance(key, str)],
        )
        traced = jitted.trace(*dynamic[:count], **(dynamic[-1] if structure.has_keywords else {}))
        return traced.lower(lowering_platforms=_platforms(planned))

    def verified(self) -> Executable:
        """This executable or, if XLA needs more memory for it than the limit, one from a tighter plan."""
        planned, planner = self.planned, self.planned.planner
        limit = planner.options.memory_limit or planned.hardware.memory
        if self.is_verified or not isinstance(planned.mesh, Mesh):
            return self
        _compare_across_processes(planned)
        current, least = self, float("inf")
        if limit is not None and planned.compilation.usage.peak > _CLEARLY_FITS * limit:
            for attempt in range(_REPLANS + 1):
                actual = compiled_peak(current.flat.lower(*current.structs()).compile())
                if actual <= limit:
                    break
                least, compilation = min(least, actual), current.planned.compilation
                if attempt == _REPLANS or planner.options.plan is not None or compilation.excess:
                    planner.plans[planner.plans.index(current.planned)] = planned
                    raise planner.over_the_limit(compilation, least, limit)
                tighter = compilation.usage.peak * min(limit / actual, 0.95 ** (attempt + 1))
                current = Executable(planner.tightened(current.planned, tighter))
        current.is_verified = True
        return current


def compiled_peak(compiled: Any) -> int:
    """Arguments, results and temporaries on one device, with donated buffers counted once."""
    sizes = compiled.memory_analysis()
    return (
        sizes.argument_size_in_bytes
        + sizes.output_size_in_bytes
        + sizes.temp_size_in_bytes
        - sizes.alias_size_in_bytes
    )


def _weakened(x: Any) -> Any:
    return lax.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=True, sharding=None)


def _platforms(planned: Planned) -> tuple[str, ...] | None:
    """An abstract mesh has no platform, so a named chip decides."""
    if isinstance(planned.mesh, Mesh):
        return None
    chip = planned.planner.options.hardware
    if not isinstance(chip, str):
        return (jax.default_backend().replace("gpu", "cuda"),)
    return ("tpu" if chip.lower().startswith("tpu") else "cpu" if chip.lower() == "cpu" else "cuda",)


def _compare_across_processes(planned: Planned) -> None:
    """Processes with different plans would wait for each other for ever, or mix up their data."""
    if jax.process_count() == 1 or planned.mesh.size < jax.device_count():
        return
    launches: Sequence[Any] = [
        step.transfers for step in planned.compilation.schedule.every_step() if step.transfers
    ]
    digest = hashlib.sha256(repr((recipe.record(planned.compilation), launches)).encode()).digest()
    digests = multihost_utils.process_allgather(np.frombuffer(digest, np.uint8))
    if others := np.flatnonzero((digests != digests[0]).any(1)).tolist():
        raise ShardingError(
            f"Processes {others} planned {planned.planner.name} differently from process 0. Give every process "
            "the same function, shapes, options and hardware, or the same saved plan."
        )
