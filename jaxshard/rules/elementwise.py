"""Operations that treat each element alone."""

from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxshard.ir.program import Op, Value
from jaxshard.rules.rule import Rule, Work, builtin, dims

_CHEAP = """
abs and ceil clamp clz complex eq eq_to floor fma fmuladd ge gt integer_pow is_finite le le_to lt lt_to
max min mulhi ne nextafter not one_minus_square or polynomial population_count reduce_precision rem round
shift_left shift_right_arithmetic shift_right_logical sign square xor rsqrt sqrt xla_metadata_value
select_if_vmap nonbatchable
"""  # the last two are Equinox's
_TRANSCENDENTAL = """
acos acosh acospi asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e cbrt cos cosh
cospi digamma erf erf_inv erfc exp exp2 exp2m1 expm1 lgamma log log1p log2 log2p1 logistic pow sin sinh
sinpi tan tanh tanpi threefry2x32 threefry4x32 philox2x32 philox4x32
"""
_ITERATIVE = "igamma igamma_grad_a igammac polygamma regularized_incomplete_beta zeta random_gamma_grad"
_LINEAR = "add add_any sub neg real imag conj"
ELEMENTWISE = frozenset(
    f"{_CHEAP} {_TRANSCENDENTAL} {_ITERATIVE} {_LINEAR} select_n mul div convert_element_type".split()
)


def elementwise(op: Op, linear: Collection[int] = (), flops_each: int = 1) -> Rule:
    factors = [dims(value) for value in op.inputs], [dims(value) for value in op.outputs]
    return Rule(factors, linear=linear, flops=flops_each * op.outputs[0].size, work=Work.FUSED)


builtin(*_CHEAP.split())(lambda op, **_: elementwise(op))
builtin(*_TRANSCENDENTAL.split())(lambda op, **_: elementwise(op, flops_each=20))
builtin(*_ITERATIVE.split())(lambda op, **_: elementwise(op, flops_each=500))


@builtin(*_LINEAR.split())
def _linear(op: Op, **_: Any) -> Rule:
    return elementwise(op, linear=range(len(op.inputs)))


@builtin("select_n")
def _select(op: Op) -> Rule:
    return elementwise(op, linear=range(1, len(op.inputs)))


@builtin("mul", "div")
def _scale(op: Op, **_: Any) -> Rule:
    """Only a known factor lets parts through: an infinite one would turn parts of mixed sign into NaN."""
    x, y = op.inputs
    if not _is_inexact(x) or x.dtype != op.outputs[0].dtype:
        return elementwise(op)
    return elementwise(op, [0] if _is_ordinary(y) else [1] if op.name == "mul" and _is_ordinary(x) else [])


@builtin("convert_element_type")
def _convert(op: Op, **_: Any) -> Rule:
    return elementwise(op, [0] if _is_inexact(op.inputs[0]) and _is_inexact(op.outputs[0]) else [])


@builtin("bitcast_convert_type")
def _bitcast(op: Op, **_: Any) -> Rule:
    shared = min(op.inputs[0].ndim, op.outputs[0].ndim)
    return Rule(([dims(op.inputs[0], [shared])], [dims(op.outputs[0], [shared])]), work=Work.VIEW)


def _is_inexact(value: Value) -> bool:
    return jnp.issubdtype(value.dtype, jnp.inexact)


def _is_ordinary(value: Value) -> bool:
    return value.constant is not None and bool((np.isfinite(value.constant) & (value.constant != 0)).all())
