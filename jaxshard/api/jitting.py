"""Turns a compilation into a jitted function, in which each result gets the buffer of its own argument."""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from jaxshard import jax_internals
from jaxshard.api.tracing import Traced
from jaxshard.backend import to_jax
from jaxshard.driver.pipeline import Compilation


def function(traced: Traced, compilation: Compilation) -> Callable[..., list[Any]]:
    """The split program, from flat arrays to flat results."""
    mapped, avals = to_jax(compilation.schedule, compilation.mesh), traced.closed.out_avals

    def run(*args: Any, **kwargs: Any) -> list[Any]:
        results = mapped(*jax.tree.leaves((args, kwargs)))
        return [_weakened(x) if aval.weak_type else x for x, aval in zip(results, avals)]

    run.__name__ = traced.name
    return run


def flat(traced: Traced, compilation: Compilation) -> Any:
    """Takes placed arrays and donates those that results replace. `in_order` sorts its results."""
    pins, donated = tuple(compilation.in_shardings), sorted(compilation.in_place.values())
    return _jit(traced, compilation, None, in_shardings=pins, donate_argnums=donated)


def in_order(run: Callable[..., Sequence[Any]], compilation: Compilation) -> Callable[..., Sequence[Any]]:
    places = _places(compilation)
    return run if places is None else lambda *arrays: operator.itemgetter(*places)(run(*arrays))


def lowered(traced: Traced, compilation: Compilation, platforms: tuple[str] | None) -> jax.stages.Lowered:
    """With the function's own arguments and results."""
    structure, places = traced.structure, _places(compilation)
    args = list(structure.tree.fill(structs(traced, compilation), keep_others=False))
    kwargs = args.pop() if structure.has_keywords else {}
    # jit takes no keywords beside `in_shardings`. The structs' own shardings then serve.
    pins = (
        {} if kwargs else {"in_shardings": structure.tree.fill(compilation.in_shardings, keep_others=False)}
    )
    assemble = functools.partial(traced.results.fill, keep_others=False)
    jitted = _jit(
        traced,
        compilation,
        None if places else assemble,
        donate_argnums=[key for key in structure.donated if isinstance(key, int)],
        donate_argnames=[key for key in structure.donated if isinstance(key, str)],
        **pins,
    )
    program = jitted.trace(*args, **kwargs).lower(lowering_platforms=platforms)
    if places:
        jax_internals.assemble_results(program, lambda results: assemble([results[i] for i in places]))
    return program


def structs(traced: Traced, compilation: Compilation) -> list[jax.ShapeDtypeStruct]:
    return [
        jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)
        for aval, sharding in zip(traced.closed.in_avals, compilation.in_shardings)
    ]


def _jit(
    traced: Traced, compilation: Compilation, assemble: Callable[..., Any] | None, **options: Any
) -> Any:
    """Without `assemble`, the results come as a list in the order of `_places`."""
    run, places = function(traced, compilation), _places(compilation) or range(len(compilation.out_shardings))
    order = sorted(range(len(places)), key=places.__getitem__)
    pack = assemble or (lambda results: [results[i] for i in order])
    packed = functools.wraps(run)(lambda *args, **kwargs: pack(run(*args, **kwargs)))
    keep_unused = bool(compilation.in_place)  # a donated argument that is never read has a buffer to give
    return jax.jit(packed, out_shardings=pack(compilation.out_shardings), keep_unused=keep_unused, **options)


def _places(compilation: Compilation) -> list[int] | None:
    """Where each result must stand to get its own argument's buffer; None if all do as they are.

    JAX gives the n-th donated buffer of one shape and dtype to the n-th result of that shape and dtype.
    """
    queues = defaultdict(list)
    for i, buffer in enumerate(compilation.schedule.outputs):
        queues[buffer.shape, buffer.value.dtype].append(i)
    places = list(range(len(compilation.out_shardings)))
    for queue in queues.values():
        for i, place in zip(sorted(queue, key=lambda i: compilation.in_place.get(i, math.inf)), queue):
            places[i] = place
    return None if places == sorted(places) else places


def _weakened(x: Any) -> Any:
    return lax.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=True, sharding=None)
