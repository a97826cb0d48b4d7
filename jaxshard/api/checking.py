"""Compares results with one device's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.extend import core

from jaxshard.api.tracing import Traced
from jaxshard.errors import ShardingError
from jaxshard.program import Program, Value

_EPSILON_POWER = 0.45  # the default tolerance is a little under half of a float's digits
_NOISES = 4  # a result may differ by this many times what nudging the arguments moves it


def to_host(array: Any) -> Any:
    """A NumPy copy; of typed keys, their bits."""
    if isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        array = multihost_utils.process_allgather(array, tiled=True)
    return np.array(array)


def check(
    got: Sequence[Any], traced: Traced, program: Program, arrays: Sequence[Any], tolerance: float | None
) -> None:
    """Raises unless `got` is what the function gives for `arrays` on one device."""
    run, paths = _alone(traced.closed), traced.result_paths()
    arrays = list(map(_on_one_device, arrays))
    want = run(arrays)
    if tolerance is not None:
        return compare(got, want, paths, tolerance)
    nudged = functools.cache(lambda: run(list(map(_nudged, arrays))))
    for i, epsilon in enumerate(_epsilons(program)):
        compare_leaf = functools.partial(_compare, got[i], want[i], paths[i], epsilon**_EPSILON_POWER)
        try:
            compare_leaf()
        except ShardingError:  # a gradient that is zero but for rounding, say, and what Adam makes of it
            if any(op.has_effects or op.name == "pure_callback" for op in program.walk()):
                raise  # another run might differ for other reasons than rounding
            compare_leaf(nudged()[i])


def _epsilons(program: Program) -> list[float]:
    """For each result, the epsilon of the narrowest float that it is computed from."""
    own = lambda v: float(jnp.finfo(v.dtype).eps) if jnp.issubdtype(v.dtype, jnp.inexact) else 0.0
    found: dict[Value, float] = {}
    for op in program.ops:
        inside = [value for region in op.regions for inner in region.walk() for value in inner.outputs]
        worst = max([found.get(v) or own(v) for v in (*op.inputs, *op.outputs, *inside)], default=0.0)
        found.update({value: worst for value in op.outputs if own(value)})
    return [found.get(value) or own(value) for value in program.outputs]


def _nudged(array: Any) -> Any:
    """A few roundings away. Ties stay ties, and round numbers, which may be flags or counts, stay too."""
    if not isinstance(array, np.ndarray) or array.dtype not in (np.float32, np.float64):
        return array
    epsilon = np.finfo(jax.dtypes.canonicalize_dtype(array.dtype)).eps
    return np.where(array.astype(jnp.bfloat16) == array, array, array * array.dtype.type(1 - 4 * epsilon))


def _alone(closed: Any) -> Callable[[Sequence[Any]], list[Any]]:
    """The traced function on one device, where its pins mean nothing."""
    run = jax.jit(lambda consts, xs: jax.core.eval_jaxpr(_without_pins(closed.jaxpr), consts, *xs))
    return functools.partial(run, list(map(_on_one_device, closed.consts)))


def _without_pins(part: Any) -> Any:
    """A jaxpr, or a parameter that may be one, with its sharding constraints as copies."""
    if isinstance(part, core.Jaxpr):
        eqns = [
            eqn.replace(primitive=lax.copy_p, params={})
            if eqn.primitive.name == "sharding_constraint"
            else eqn.replace(params={key: _in_each(value) for key, value in eqn.params.items()})
            for eqn in part.eqns
        ]
        return part.replace(eqns=eqns)
    return part.replace(jaxpr=_without_pins(part.jaxpr)) if isinstance(part, core.ClosedJaxpr) else part


def _in_each(parameter: Any) -> Any:
    return (
        jax.tree.map(_without_pins, parameter) if any(core.jaxprs_in_params({"": parameter})) else parameter
    )


def _on_one_device(array: Any) -> Any:
    if not isinstance(array, jax.Array):
        return array
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(to_host(array), impl=jax.random.key_impl(array))
    return to_host(array)


def compare(got: Sequence[Any], want: Sequence[Any], paths: Sequence[str], tolerance: float) -> None:
    """Floats may differ by `tolerance` times the leaf's largest finite value. All else must be equal."""
    for split, alone, path in zip(got, want, paths, strict=True):
        _compare(split, alone, path, tolerance)


def _compare(split: Any, alone: Any, path: str, tolerance: float, nudged: Any = None) -> None:
    split, alone, allowed = to_host(split), to_host(alone), 0.0
    if jnp.issubdtype(alone.dtype, jnp.inexact):
        wide = np.result_type(np.float32, alone.dtype if alone.dtype.kind in "fc" else "f")
        split, alone = split.astype(wide), alone.astype(wide)
        finite = np.isfinite(alone)
        allowed = tolerance * np.abs(alone[finite]).max(initial=0)
        if nudged is not None:
            moved = np.abs(to_host(nudged)[finite].astype(wide) - alone[finite])
            allowed += _NOISES * moved.max(initial=0, where=np.isfinite(moved))
    try:
        if allowed:
            chex.assert_trees_all_close(split, alone, rtol=0, atol=allowed)
        else:
            chex.assert_trees_all_equal(split, alone)
    except AssertionError as error:
        raise ShardingError(
            f"{path} differs from one device's by more than {allowed:.3g}. If the function magnifies "
            f"rounding, pass a larger `tolerance`. {error}"
        ) from None
