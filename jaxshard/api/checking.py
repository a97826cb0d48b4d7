"""Compares results with one device's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.extend import core

from jaxshard.errors import ShardingError


def to_host(array: Any) -> Any:
    """A NumPy copy; of typed keys, their bits."""
    if isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        array = multihost_utils.process_allgather(array, tiled=True)
    return np.array(array)


def run_alone(closed: Any, arrays: Sequence[Any]) -> list[Any]:
    """Runs the traced function on one device, where its pins mean nothing."""
    run = lambda consts, *xs: jax.core.eval_jaxpr(_without_pins(closed.jaxpr), consts, *xs)
    return jax.jit(run)(list(map(_on_one_device, closed.consts)), *map(_on_one_device, arrays))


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


def compare(got: Sequence[Any], want: Sequence[Any], paths: Sequence[str], tolerance: float | None) -> None:
    """Floats may differ by `tolerance` times the leaf's largest finite value. All else must be equal."""
    for path, split, alone in zip(paths, map(to_host, got), map(to_host, want), strict=True):
        allowed = 0.0
        if jnp.issubdtype(alone.dtype, jnp.inexact):
            share = float(jnp.finfo(alone.dtype).eps) ** 0.45 if tolerance is None else tolerance
            split, alone = (
                a.astype(np.result_type(np.float32, a.dtype if a.dtype.kind in "fc" else "f"))
                for a in (split, alone)
            )
            allowed = share * np.abs(alone[np.isfinite(alone)]).max(initial=0)
        try:
            if allowed:
                chex.assert_trees_all_close(split, alone, rtol=0, atol=allowed)
            else:
                chex.assert_trees_all_equal(split, alone)
        except AssertionError as error:
            raise ShardingError(
                f"{path} differs from one device's by more than {allowed:.3g}. If the function magnifies "
                f"rounding, as Adam's first step does, pass a larger `tolerance`. {error}"
            ) from None
