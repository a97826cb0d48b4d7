"""Callbacks and prints: they see whole operands, and fire on one device."""

import functools
from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback

from jaxshard.collectives.exact import as_bits
from jaxshard.errors import ShardingError
from jaxshard.ir.program import Op
from jaxshard.ir.tracing import Bind
from jaxshard.ir.traits import Trait
from jaxshard.rules.rule import Rule, all_whole, builtin, dims
from jaxshard.rules.site import Site


def _once(site: Site, call: Any, results: Sequence[Any], *operands: Any) -> list[Any]:
    """Runs `call` on the first device, and gives all devices its results."""
    axes = site.grid.names
    nothing = lambda *_: [jnp.zeros(result.shape, result.dtype) for result in results]
    found = lax.cond(lax.axis_index(axes) == 0, lambda *xs: list(call(*xs)), nothing, *operands)
    return [as_bits(functools.partial(lax.psum, axis_name=axes), part) for part in found]


def _refuse_order(op: Op, site: Site) -> None:
    effect = op.params.get("effect")
    if site.grid.names and (op.params.get("ordered") or "Ordered" in type(effect).__name__):
        raise ShardingError(
            f"{op.source}: JAX cannot keep the order of {op.name} across several devices. "
            "Drop ordered=True, or return the values and use them outside."
        )


def unknown_effect(op: Op) -> Rule:
    """On every device it would be repeated. On the first alone, a failure would leave the others waiting."""

    def run(site: Site, *operands: Any) -> Sequence[Any]:
        if site.grid.names:
            raise ShardingError(
                f"{op.source}: {op.name} has a side effect, which each device would repeat. Use "
                "jax.experimental.io_callback, or give it a jaxshard.rule if repeating it is right."
            )
        return site.bind(*operands)

    return all_whole(op, run=run, always_exchanges=True)


@builtin("rng_uniform")
def _on_one_device(op: Op, **_: Any) -> Rule:
    def run(site: Site, *operands: Any) -> Sequence[Any]:
        return _once(site, site.bind, op.outputs, *operands) if site.grid.names else site.bind(*operands)

    return all_whole(op, run=run, always_exchanges=True)


@builtin("pure_callback", "io_callback", "debug_callback", "debug_print")
def _callback(op: Op, **params: Any) -> Rule:
    """If the callback raises, all devices must: the others would wait for the first one for ever."""
    if only_raises(op):
        return _raising(op)
    host_call = jax.pure_callback if op.name == "pure_callback" else io_callback
    callback = params.get("callback") or functools.partial(cast(Bind, op.apply).primitive.impl, **params)
    results = [*(value.struct for value in op.outputs), jax.ShapeDtypeStruct((), np.int32)]
    failure: list[Exception] = [RuntimeError(f"{op.source}: the callback failed in process 0")]

    def guarded(*arrays: Any) -> list[Any]:
        try:
            found = [np.asarray(array) for array in callback(*arrays)]
            found = [array.astype(jax.dtypes.canonicalize_dtype(array.dtype)) for array in found]
            if [(a.shape, a.dtype) for a in found] != [(v.shape, v.dtype) for v in op.outputs]:
                raise ValueError(f"{op.source}: the callback must return {list(op.outputs)}")
        except Exception as error:
            failure[0] = error
            return [np.ones(result.shape, result.dtype) for result in results]
        return [*found, np.int32(0)]

    def fail() -> None:
        raise failure[0]

    def run(site: Site, *operands: Any) -> Sequence[Any]:
        _refuse_order(op, site)
        if not site.grid.names:
            return site.bind(*operands)
        *found, failed = _once(site, lambda *xs: host_call(guarded, results, *xs), results, *operands)
        return lax.cond(failed, lambda: host_call(fail, results[:-1]), lambda: found)

    return all_whole(op, run=run, always_exchanges=True)


def only_raises(op: Op) -> bool:
    """Whether it is the callback of one of Equinox's run-time errors."""
    function = getattr(op.params.get("callback"), "callback_func", None)
    return getattr(function, "__module__", "") == "equinox._errors"


def _raising(op: Op) -> Rule:
    """Its results are never seen, so each device can fail on its own shard."""

    def run(site: Site, *shards: Any) -> Sequence[Any]:
        shapes = map(site.local_shape, range(len(shards), len(site.layouts)))
        avals = tuple(aval.update(shape=shape) for aval, shape in zip(op.params["result_avals"], shapes))
        return site.bind(*shards, result_avals=avals)

    factors = [dims(value) for value in op.inputs], [dims(value) for value in op.outputs]
    return Rule(factors, exchanged=range(max(value.ndim for value in op.outputs)), run=run)


@builtin("platform_index", "empty2", traits=Trait.PLAIN)
@builtin("inspect_sharding", "dce_sink")
def _small_or_scalar(op: Op, **_: Any) -> Rule:
    return all_whole(op)
