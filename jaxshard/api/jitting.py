"""Turns a compilation into a jitted function, in which each result gets the buffer of its own argument."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxshard.api.tracing import Traced
from jaxshard.backend import to_jax
from jaxshard.driver.pipeline import Compilation


def function(traced: Traced, compilation: Compilation) -> Callable[..., list[Any]]:
    """The split program, from flat arrays to flat results."""
    mapped, avals = to_jax(compilation.schedule, compilation.mesh), traced.closed.out_avals

    def run(*arrays: Any) -> list[Any]:
        return [_weakened(x) if aval.weak_type else x for x, aval in zip(mapped(*arrays), avals)]

    run.__name__ = traced.name
    return run


def jitted(traced: Traced, compilation: Compilation) -> Any:
    """Takes placed arrays and donates those that results replace. `places` says where results stand."""
    run, donated = function(traced, compilation), compilation.in_place.values()
    order = np.argsort(places(compilation) or range(len(compilation.out_shardings)))
    pack = lambda results: [results[i] for i in order]
    return jax.jit(
        functools.wraps(run)(lambda *arrays: pack(run(*arrays))),
        in_shardings=tuple(compilation.in_shardings),
        out_shardings=pack(compilation.out_shardings),
        donate_argnums=sorted(donated),
        keep_unused=bool(donated),  # a donated argument that is never read still has a buffer to give
    )


def places(compilation: Compilation) -> list[int] | None:
    """Where each result must stand to get its own argument's buffer; None if all do as they are.

    JAX gives the n-th donated buffer of one shape and dtype to the n-th result of that shape and dtype.
    """
    queues = defaultdict(list)
    for i, buffer in enumerate(compilation.schedule.outputs):
        queues[buffer.shape, buffer.value.dtype, buffer.value.on_host].append(i)
    found = list(range(len(compilation.out_shardings)))
    for queue in queues.values():
        for i, place in zip(sorted(queue, key=lambda i: compilation.in_place.get(i, math.inf)), queue):
            found[i] = place
    return None if found == sorted(found) else found


def _weakened(x: Any) -> Any:
    return lax.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=True, sharding=None)
