"""Operations that treat each element alone."""

from collections.abc import Callable, Collection
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxshard.ir.program import Op, Value
from jaxshard.ir.traits import NO_TRAITS, Trait
from jaxshard.rules.rule import Rule, Work, builtin, dims

_EACH = Trait.PLAIN | Trait.ELEMENTWISE
_SMOOTH = _EACH | Trait.NO_BRANCH_CUT
_INTEGRAL = _SMOOTH | Trait.ANY_WIDTH
_CHEAP, _TRANSCENDENTAL, _ITERATIVE = 1, 20, 500  # FLOPs for each element


def elementwise(op: Op, linear: Collection[int] = (), flops_each: int = _CHEAP) -> Rule:
    factors = [dims(value) for value in op.inputs], [dims(value) for value in op.outputs]
    return Rule(factors, linear=linear, flops=flops_each * op.outputs[0].size, work=Work.FUSED)


def _family(names: str, traits: Trait | Callable[[Op], Trait], flops_each: int = _CHEAP) -> None:
    builtin(*names.split(), traits=traits)(lambda op, **_: elementwise(op, flops_each=flops_each))


def _smooth_if_real(op: Op) -> Trait:
    return _EACH if _is_complex(op.inputs[0]) else _SMOOTH


_family("clamp eq ne ge gt le lt max min not or xor rem sign", _INTEGRAL)
_family("shift_left shift_right_arithmetic shift_right_logical", _INTEGRAL)
_family("and", _INTEGRAL | Trait.KEEPS_ZEROS)
_family("abs", _INTEGRAL | Trait.KEEPS_ZEROS | Trait.EVEN)
_family("square", _SMOOTH | Trait.KEEPS_ZEROS | Trait.EVEN)
_family("ceil floor round reduce_precision is_finite complex xla_metadata_value", _SMOOTH)
_family("fma fmuladd one_minus_square polynomial clz mulhi population_count", _SMOOTH)
_family("eq_to le_to lt_to nextafter rsqrt", _EACH)
_family("sqrt", lambda op: _smooth_if_real(op) | Trait.KEEPS_ZEROS)
_family("cos cosh cospi sin sinh sinpi tan tanh tanpi logistic", _SMOOTH, _TRANSCENDENTAL)
_family("exp exp2 exp2m1 expm1 erf erf_inv erfc bessel_i0e bessel_i1e", _SMOOTH, _TRANSCENDENTAL)
_family("acos acosh acospi asin asinh asinpi atan atanh atanpi", _smooth_if_real, _TRANSCENDENTAL)
_family("cbrt log log1p log2 log2p1", _smooth_if_real, _TRANSCENDENTAL)
_family("atan2 atan2pi pow digamma lgamma", _EACH, _TRANSCENDENTAL)
_family("threefry2x32 threefry4x32 philox2x32 philox4x32", _EACH, _TRANSCENDENTAL)
_family("igamma igamma_grad_a igammac random_gamma_grad", _EACH, _ITERATIVE)
_family("polygamma regularized_incomplete_beta zeta", _EACH, _ITERATIVE)


def _power_traits(op: Op) -> Trait:
    exponent = op.params["y"]
    has_cut = exponent < 0 and exponent % 2 and not _is_complex(op.inputs[0])
    return (_EACH if has_cut else _INTEGRAL) | (Trait.KEEPS_ZEROS if exponent > 0 else NO_TRAITS)


_family("integer_pow", _power_traits)


@builtin("add", "add_any", traits=_INTEGRAL | Trait.ACCUMULATES | Trait.COMMUTES)
@builtin("sub", traits=_INTEGRAL | Trait.ACCUMULATES)
@builtin("neg", "real", "imag", "conj", traits=_INTEGRAL | Trait.KEEPS_ZEROS | Trait.ODD)
def _linear(op: Op, **_: Any) -> Rule:
    return elementwise(op, linear=range(len(op.inputs)))


@builtin("select_n", traits=_INTEGRAL | Trait.COPIES)
def _select(op: Op) -> Rule:
    return elementwise(op, linear=range(1, len(op.inputs)))


def _quotient_traits(op: Op) -> Trait:
    """A real divisor of zero gives its sign to the infinity."""
    return Trait.ODD | Trait.ANY_WIDTH | (_SMOOTH if _is_complex(op.inputs[1]) else _EACH)


@builtin("mul", traits=_INTEGRAL | Trait.KEEPS_ZEROS | Trait.ODD | Trait.COMMUTES)
@builtin("div", traits=_quotient_traits)
def _scale(op: Op, **_: Any) -> Rule:
    """Only a known factor lets parts through: an infinite one would turn parts of mixed sign into NaN."""
    x, y = op.inputs
    if not _is_inexact(x) or x.dtype != op.outputs[0].dtype:
        return elementwise(op)
    return elementwise(op, [0] if _is_ordinary(y) else [1] if op.name == "mul" and _is_ordinary(x) else [])


def _cast_traits(op: Op) -> Trait:
    traits = _INTEGRAL | Trait.KEEPS_ZEROS
    traits |= Trait.ODD if _is_inexact(op.outputs[0]) else NO_TRAITS
    return traits | Trait.COPIES if _widens(op) else traits


@builtin("convert_element_type", traits=_cast_traits)
def _convert(op: Op, **_: Any) -> Rule:
    """A sum is finished before a cast narrows it: parts that cancel would each be rounded."""
    return elementwise(op, [0] if _widens(op) else [])


@builtin("bitcast_convert_type", traits=Trait.PLAIN)
def _bitcast(op: Op, **_: Any) -> Rule:
    shared = min(op.inputs[0].ndim, op.outputs[0].ndim)
    return Rule(([dims(op.inputs[0], [shared])], [dims(op.outputs[0], [shared])]), work=Work.VIEW)


def _widens(cast: Op) -> bool:
    """Whether it turns floats into floats that hold them exactly."""
    if not (_is_inexact(cast.inputs[0]) and _is_inexact(cast.outputs[0])):
        return False
    before, after = jnp.finfo(cast.inputs[0].dtype), jnp.finfo(cast.outputs[0].dtype)
    return after.nmant >= before.nmant and after.nexp >= before.nexp


def _is_inexact(value: Value) -> bool:
    return jnp.issubdtype(value.dtype, jnp.inexact)


def _is_complex(value: Value) -> bool:
    return jnp.issubdtype(value.dtype, jnp.complexfloating)


def _is_ordinary(value: Value) -> bool:
    return value.constant is not None and bool((np.isfinite(value.constant) & (value.constant != 0)).all())
