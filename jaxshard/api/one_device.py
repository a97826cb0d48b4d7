"""Runs a traced function on one device, as it is or with the rounding that a split might give it.

A split adds terms in another order. And where an accelerator rounds a product's operands to bfloat16 or TF32,
the split may compute the same values some other way, with no such rounding. Both are imitated by noise
that depends only on the values and the run's number, so every call and every process sees the same.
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
    @jax.jit
    def run(consts: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
        typed = map(_as_traced, arrays, closed.in_avals)
        return jax.core.eval_jaxpr(_rewritten(closed, change), consts, *typed)

    return lambda *arrays: run(*jax.tree.map(off_mesh, (closed.consts, arrays)))


def with_other_rounding(closed: Any, arrays: Sequence[Any]) -> Iterator[list[Any]]:
    """The results of one run after another."""
    count, sums = 0, itertools.count()
    # A callback brings each sum its seed, since an argument would have to pass through every loop and call.
    seed_of = lambda number: np.random.SeedSequence([count, number]).generate_state(1)[0]
    run = on_one_device(closed, lambda eqn: _shaken_if_a_sum(eqn, functools.partial(seed_of, next(sums))))
    arrays = list(map(off_mesh, arrays))
    while True:
        count += 1
        yield jax.block_until_ready(run(*(_nudged(array, count) for array in arrays)))


def _as_traced(array: Any, aval: Any) -> Any:
    """With the Explicit axes of its type, on which the operations that read it rely."""
    return jax.sharding.reshard(array, aval.sharding) if any(aval.sharding.spec) else array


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


def _shaken_if_a_sum(eqn: Any, get_seed: Callable[[], Any]) -> Any:
    """An equation with no results only prints, and is left out."""
    is_sum = eqn.primitive in _SUMS or ("precision" in eqn.params and len(eqn.outvars) == 1)
    if is_sum and jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.inexact):
        return eqn.replace(primitive=_shaken_p, params={"original": eqn, "get_seed": get_seed})
    return eqn if eqn.outvars else None


def _run_shaken(*operands: Any, original: Any, get_seed: Callable[[], Any]) -> Any:
    seed = jax.pure_callback(get_seed, jax.ShapeDtypeStruct((), np.uint32))
    operands = tuple(_shaken(x, seed + 2 + i) for i, x in enumerate(operands))
    run = functools.partial(original.primitive.bind, *operands, **original.params)
    if "precision" not in original.params:
        return _shaken(run(), seed)
    usual, exact = run(), run(precision=(lax.Precision.HIGHEST,) * 2)
    error = jnp.nan_to_num(jnp.abs(usual - exact), posinf=0).mean()  # zero where products are not rounded
    either = lax.select(_noise(error, seed) < 0, exact, usual)
    return _shaken(either + _ERRORS * _noise(usual, seed + 1) * error.astype(usual.dtype), seed)


def _shaken(x: Any, seed: jax.Array) -> Any:
    """Each entry by its own amount, which breaks ties. Whole numbers add up exactly, so they stay."""
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return x
    reach = float(jnp.finfo(x.dtype).eps) * (_ROUNDINGS if x.dtype.itemsize >= 4 else 1)
    return jnp.where(x == jnp.round(x), x, x + x * (reach * _noise(x, seed)))


def _noise(x: Any, seed: jax.Array) -> Any:
    """From -1 to 1, by a hash of each entry's place and value, so that a loop's trips differ too."""
    bits = lax.bitcast_convert_type(jnp.real(x).astype(np.float32), np.uint32)
    mixed = lax.iota(np.uint32, x.size).reshape(x.shape)
    for word in (seed, bits, seed):
        mixed = ((mixed ^ (mixed >> 16)) + word) * np.uint32(0x9E3779B1)
    return (mixed.astype(np.float32) / 2.0**31 - 1).astype(x.dtype)


_shaken_p = core.Primitive("shaken")
_shaken_p.def_abstract_eval(lambda *_, original, get_seed: original.outvars[0].aval)
mlir.register_lowering(_shaken_p, mlir.lower_fun(_run_shaken, multiple_results=False))
