"""Compares results with one device's."""

import functools
import itertools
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
from jaxshard.ir.program import Program, Value

_EPSILON_POWER = 0.45  # the default tolerance is a little under half of a float's digits
# A gradient may be zero but for rounding, and Adam then steps either way. So an entry may differ by a few
# times the most that it moves in so many runs on nudged arguments.
_NOISES, _NUDGES = 4, 32
_MOVES = {"broadcast_in_dim", "concatenate", "gather", "reshape", "squeeze", "transpose"}
_MOVES |= {"dynamic_slice", "slice"}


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
    shares = [epsilon**_EPSILON_POWER for epsilon in _epsilons(program)]
    noise: dict[int, Any] = dict.fromkeys(range(len(want)), 0.0)  # of the results that still differ
    # With a callback, another run might differ for other reasons than rounding.
    is_pure = not any(op.has_effects or op.name == "pure_callback" for op in program.walk())
    for nudges in itertools.count(1):
        errors = {i: _mismatch(got[i], want[i], paths[i], shares[i], moved) for i, moved in noise.items()}
        if not (differing := [i for i, error in errors.items() if error]):
            return
        if nudges > _NUDGES or not is_pure or not all(shares[i] for i in differing):
            raise ShardingError(errors[differing[0]])
        again = run([_nudged(array, nudges) for array in arrays])
        with np.errstate(invalid="ignore"):
            noise = {i: np.fmax(noise[i], np.abs(_widened(again[i]) - _widened(want[i]))) for i in differing}


def _epsilons(program: Program) -> list[float]:
    """For each float result, the epsilon of the narrowest float that is computed on the way; else 0."""
    own = lambda v: float(jnp.finfo(v.dtype).eps) if jnp.issubdtype(v.dtype, jnp.inexact) else 0.0
    found: dict[Value, float] = {}
    for op in program.ops:
        steps = [inner for region in op.regions for inner in region.walk()] if op.regions else [op]
        rounded = [own(value) for step in steps if step.name not in _MOVES for value in step.outputs]
        worst = max([0.0, *rounded, *(found.get(value, 0.0) for value in op.inputs)])
        found.update({value: worst for value in op.outputs if own(value)})
    return [max(found.get(value, 0.0), own(value)) for value in program.outputs]


def _nudged(array: Any, count: int) -> Any:
    """A few roundings away. Ties stay ties, and round numbers, which may be flags or counts, stay too."""
    if not isinstance(array, np.ndarray) or array.dtype not in (np.float32, np.float64):
        return array
    epsilon = np.finfo(jax.dtypes.canonicalize_dtype(array.dtype)).eps
    return np.where(array.astype(jnp.bfloat16) == array, array, array * array.dtype.type(1 - count * epsilon))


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
        if error := _mismatch(split, alone, path, tolerance):
            raise ShardingError(error)


def _mismatch(split: Any, alone: Any, path: str, tolerance: float, noise: Any = 0.0) -> str | None:
    """`noise` is how far rounding alone has moved each entry."""
    split, alone, allowed = _widened(split), _widened(alone), 0.0
    if alone.dtype.kind in "fc":
        allowed = tolerance * np.abs(alone[np.isfinite(alone)]).max(initial=0)
        with np.errstate(invalid="ignore"):
            split = np.where(np.abs(split - alone) < allowed + _NOISES * noise, alone, split)
    try:
        if allowed:
            chex.assert_trees_all_close(split, alone, rtol=0, atol=allowed)
        else:
            chex.assert_trees_all_equal(split, alone)
    except AssertionError as error:
        return (
            f"{path} differs from one device's by more than {allowed:.3g}. If the function magnifies "
            f"rounding, pass a larger `tolerance`. {error}"
        )
    return None


def _widened(array: Any) -> np.ndarray:
    """On the host, and as at least float32 if it is a float."""
    array = to_host(array)
    is_narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.itemsize < 4
    return array.astype(np.float32) if is_narrow else array
