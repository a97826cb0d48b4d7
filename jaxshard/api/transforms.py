"""Lets `grad`, `jvp` and `vmap` be applied to a parallelized function.

Each transforms the single-device function, and the result is parallelized in turn. Differentiating the split
program instead would lose custom derivatives, which tracing has inlined.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxshard import jax_internals
from jaxshard.errors import ShardingError
from jaxshard.ir.offloading import is_on_host

type Flat = Callable[..., Sequence[Any]]


class _Linear:
    """A function of `count` residuals and then of tangents, in which it is linear.

    `pull(residuals, cotangents)` is its transpose. A cotangent that is known to be zero is None and stays
    out of the sums, since zero times inf would be NaN.
    """

    def __init__(self, push: Flat, pull: Flat, count: int, results: Sequence[Any], parallelize: Any) -> None:
        self.push, self.pull, self.count, self.parallelize = push, pull, count, parallelize
        self.results = [jax.core.ShapedArray(r.shape, r.dtype, memory_space=r.memory_space) for r in results]
        self.split_push, self.split_pull = parallelize(push), parallelize(pull)
        self.batched = functools.cache(self._batched)

    @staticmethod
    def of(jaxpr: Any, count: int, parallelize: Any) -> _Linear:
        def push(*arrays: Any) -> list[Any]:
            if _has_custom_vjp(jaxpr):
                raise ShardingError(
                    "The parallelized function has a custom_vjp, which has no forward-mode derivative. "
                    "Use grad or vjp, or give it a custom_jvp."
                )
            return jax.core.eval_jaxpr(jaxpr, arrays[:count], *arrays[count:])

        def pull(residuals: Sequence[Any], cotangents: Sequence[Any]) -> Any:
            reached = [cotangent is not None for cotangent in cotangents]
            structs = [_struct(var.aval) for var in jaxpr.invars]
            linear = lambda *xs: _chosen(jax.core.eval_jaxpr(jaxpr, residuals, *xs), reached)
            return jax.linear_transpose(linear, *structs)(_chosen(cotangents, reached))

        return _Linear(push, pull, count, [var.aval for var in jaxpr.outvars], parallelize)

    def __call__(self, *arrays: Any) -> Sequence[Any]:
        return _linear_p.bind(*arrays, function=self)

    def _batched(self, dims: tuple[int | None, ...], size: int) -> _Linear:
        def pull(residuals: Sequence[Any], cotangents: Sequence[Any]) -> Any:
            found = jax.vmap(self.pull, (dims[: self.count], 0))(tuple(residuals), cotangents)
            return [
                x.sum(0) if d is None else jnp.moveaxis(x, 0, d) for x, d in zip(found, dims[self.count :])
            ]

        results = [core.unmapped_aval(size, 0, result) for result in self.results]
        return _Linear(jax.vmap(self.push, dims), pull, self.count, results, self.parallelize)


def transformable(split: Flat, alone: Flat, parallelize: Callable[[Flat], Flat]) -> Flat:
    """`split`, with the derivative and the batching of `alone`, which computes the same on one device."""
    batchable = custom_vmap(lambda *arrays: list(split(*arrays)))
    vmapped = functools.cache(lambda dims, size: parallelize(jax.vmap(alone, dims, axis_size=size)))

    @batchable.def_vmap
    def batched(size: int, is_batched: Sequence[bool], *arrays: Any) -> tuple[Any, Any]:
        results = vmapped(tuple(0 if flag else None for flag in is_batched), size)(*arrays)
        return list(results), [True] * len(results)

    @functools.cache
    def linearized(varied: tuple[bool, ...]) -> Flat:
        """Gives the results, and their derivative as a pytree that holds what the backward pass needs."""

        def forward(*arrays: Any) -> Any:
            points = _chosen(arrays, varied)
            results, derivative = jax.linearize(lambda *xs: alone(*_merged(arrays, varied, xs)), *points)
            closed = jax.make_jaxpr(lambda *xs: _chosen(derivative(*xs), _are_real(results)))(*points)
            linear = _Linear.of(closed.jaxpr, len(closed.consts), parallelize)
            return results, jax.tree_util.Partial(linear, *map(jnp.asarray, closed.consts))

        return parallelize(forward)

    def derivative(arrays: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        varied = tuple(type(t) is not SymbolicZero and real for t, real in zip(tangents, _are_real(arrays)))
        results, linear = linearized(varied)(*arrays)
        zeros = [np.zeros(result.shape, jax.dtypes.float0) for result in results]
        return list(results), _merged(zeros, _are_real(results), linear(*_chosen(tangents, varied)))

    differentiable = jax.custom_jvp(lambda *arrays: batchable(*arrays))
    differentiable.defjvp(derivative, symbolic_zeros=True)
    return differentiable


# A call of a linear function, planned only if it is run: reverse mode runs its transpose instead.
_linear_p = core.Primitive("parallelized_linear")
_linear_p.multiple_results = True


def _run(*arrays: Any, function: _Linear) -> Sequence[Any]:
    return function.split_push(*arrays)


def _batch(arrays: Sequence[Any], dims: Sequence[Any], *, function: _Linear) -> tuple[Any, Any]:
    size = next(x.shape[dim] for x, dim in zip(arrays, dims) if dim is not None)
    return function.batched(tuple(dims), size)(*arrays), [0] * len(function.results)


def _differentiate(arrays: Sequence[Any], tangents: Sequence[Any], *, function: _Linear) -> Any:
    varied = [type(tangent) is not ad.Zero for tangent in tangents]
    call = lambda *xs: function.split_push(*_merged(arrays, varied, xs))
    return jax.jvp(call, _chosen(arrays, varied), _chosen(tangents, varied))


def _transpose(cotangents: Sequence[Any], *arrays: Any, function: _Linear) -> list[Any]:
    given = [None if type(cotangent) is ad.Zero else cotangent for cotangent in cotangents]
    if all(cotangent is None for cotangent in given):
        return [None] * len(arrays)
    found = [None] * function.count + list(function.split_pull(arrays[: function.count], given))
    return [cotangent if ad.is_undefined_primal(x) else None for x, cotangent in zip(arrays, found)]


_linear_p.def_impl(_run)
_linear_p.def_abstract_eval(lambda *_, function: function.results)
mlir.register_lowering(_linear_p, mlir.lower_fun(_run))
batching.primitive_batchers[_linear_p] = _batch
ad.primitive_jvps[_linear_p] = _differentiate
ad.primitive_transposes[_linear_p] = _transpose


def _struct(aval: Any) -> jax.ShapeDtypeStruct:
    return jax_internals.struct(aval.shape, aval.dtype, is_on_host(aval))


def _has_custom_vjp(jaxpr: Any) -> bool:
    is_custom = any(eqn.primitive.name == "custom_lin" for eqn in jaxpr.eqns)
    return is_custom or any(map(_has_custom_vjp, core.subjaxprs(jaxpr)))


def _are_real(arrays: Sequence[Any]) -> list[bool]:
    return [jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact) for x in arrays]


def _chosen(items: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    return [item for item, flag in zip(items, flags) if flag]


def _merged(items: Sequence[Any], flags: Sequence[bool], replacements: Sequence[Any]) -> list[Any]:
    remaining = iter(replacements)
    return [next(remaining) if flag else item for item, flag in zip(items, flags)]
