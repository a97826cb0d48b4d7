"""Runs a traced function on one device, as it is or with the rounding that a split might give it.

A split adds terms in another order. And where an accelerator rounds a product's operands to bfloat16 or TF32,
the split may compute the same values some other way, with no such rounding. Both are imitated at random.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import mlir

from jaxshard.api.placing import off_mesh

_SUMS = {
    lax.reduce_sum_p,
    lax.reduce_prod_p,
    lax.reduce_window_sum_p,
    lax.cumsum_p,
    lax.scatter_add_p,
    lax.fft_p,
}
_ROUNDINGS = 64  # by which another order may move a float32 sum. Narrower floats are summed in float32
_ERRORS = 4.0  # how many times its mean rounding error an entry of a product may move


def on_one_device(closed: Any, change: Callable[[Any], Any] = lambda eqn: eqn) -> Callable[..., list[Any]]:
    run = jax.jit(lambda consts, xs: jax.core.eval_jaxpr(_rewritten(closed, change), consts, *xs))
    return lambda *arrays: run(*jax.tree.map(off_mesh, (closed.consts, arrays)))


def with_other_rounding(closed: Any, arrays: Sequence[Any]) -> Iterator[list[Any]]:
    """The results of one run after another."""
    run, arrays = on_one_device(closed, _shaken_if_a_sum), list(map(off_mesh, arrays))
    for count in itertools.count(1):
        yield run(*(_nudged(array, count) for array in arrays))


def _rewritten(jaxpr: Any, change: Callable[[Any], Any]) -> Any:
    """With `change` applied at every depth. Pins, which mean nothing on one device, become copies."""
    eqns = []
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "sharding_constraint":
            eqn = eqn.replace(primitive=lax.copy_p, params={})
        inner = {key: value for key, value in eqn.params.items() if any(core.jaxprs_in_params({key: value}))}
        inner = jax.tree.map(functools.partial(_rewritten, change=change), inner)
        eqns.append(change(eqn.replace(params=eqn.params | inner)))
    return jaxpr.replace(eqns=list(filter(None, eqns)))


def _nudged(array: Any, count: int) -> Any:
    """A few roundings away. Ties stay ties, and round numbers, which may be flags or counts, stay too."""
    if not isinstance(array, np.ndarray) or array.dtype not in (np.float32, np.float64):
        return array
    epsilon = np.finfo(jax.dtypes.canonicalize_dtype(array.dtype)).eps
    return np.where(array.astype(jnp.bfloat16) == array, array, array * array.dtype.type(1 - count * epsilon))


def _shaken_if_a_sum(eqn: Any) -> Any:
    """An equation with no results only prints, and is left out."""
    is_sum = eqn.primitive in _SUMS or ("precision" in eqn.params and len(eqn.outvars) == 1)
    if is_sum and jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.inexact):
        return eqn.replace(primitive=_shaken_p, params={"original": eqn})
    return eqn if eqn.outvars else None


def _run_shaken(*operands: Any, original: Any) -> Any:
    run = functools.partial(original.primitive.bind, *map(_shaken, operands), **original.params)
    if "precision" not in original.params:
        return _shaken(run())
    usual, exact = run(), run(precision=(lax.Precision.HIGHEST,) * 2)
    error = jnp.nan_to_num(jnp.abs(usual - exact), posinf=0).mean()  # zero where products are not rounded
    either = lax.select(lax.rng_uniform(0.0, 1.0, ()) < 0.5, exact, usual)
    amounts = lax.rng_uniform(-_ERRORS, _ERRORS, usual.shape).astype(usual.dtype)
    return _shaken(either + amounts * error.astype(usual.dtype))


def _shaken(x: Any) -> Any:
    """Each entry by its own amount, which breaks ties. Whole numbers add up exactly, so they stay."""
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return x
    reach = float(jnp.finfo(x.dtype).eps) * (_ROUNDINGS if x.dtype.itemsize >= 4 else 1)
    return jnp.where(x == jnp.round(x), x, x + x * lax.rng_uniform(-reach, reach, x.shape).astype(x.dtype))


_shaken_p = core.Primitive("shaken")
_shaken_p.def_abstract_eval(lambda *_, original: original.outvars[0].aval)
mlir.register_lowering(_shaken_p, mlir.lower_fun(_run_shaken, multiple_results=False))
