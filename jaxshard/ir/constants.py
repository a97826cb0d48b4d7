"""Computes on the host what is known before a program runs, with the results that XLA would give.

XLA itself does the work. Common operations on integers take a short cut through NumPy, which agrees with it
to the bit there, compiles nothing, and does not queue behind a running step.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxshard.ir.program import Op, Value
from jaxshard.ir.traits import Trait

_FILL_DEPTH = 8  # operations between a constant and an array that it fills
_MOST_CASES = 64  # of operands whose zeros may have either sign


def _broadcast(x: np.ndarray, *, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any) -> Any:
    sizes = dict(zip(broadcast_dimensions, x.shape))
    return np.broadcast_to(x.reshape([sizes.get(d, 1) for d in range(len(shape))]), shape)


def _slice(x: np.ndarray, *, start_indices: Any, limit_indices: Any, strides: Any) -> Any:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _select(which: np.ndarray, *cases: np.ndarray) -> Any:
    return (
        np.where(which, cases[-1], cases[0]) if which.dtype == bool else np.choose(which, cases, mode="clip")
    )


def _reshape(x: np.ndarray, *, new_sizes: Sequence[int], dimensions: Sequence[int] | None, **_: Any) -> Any:
    return np.reshape(x.transpose(dimensions) if dimensions else x, new_sizes)


ON_INTEGERS: dict[str, Callable[..., Any]] = {
    **{"add": np.add, "sub": np.subtract, "max": np.maximum, "min": np.minimum},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater},
    **{"ge": np.greater_equal, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    "mul": lambda x, y, out_dtype=None: np.multiply(x, y, dtype=out_dtype, casting="unsafe"),
    **{"neg": np.negative, "abs": np.abs, "sign": np.sign, "not": np.invert},
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "div": lambda x, y: np.where(y == 0, ~np.zeros_like(x), (x - np.fmod(x, y)) // y),
    "rem": lambda x, y: np.where(y == 0, x, np.fmod(x, y)),
    "convert_element_type": lambda x, *, new_dtype, **_: x.astype(new_dtype),
    "select_n": _select,
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "reshape": _reshape,
    "rev": lambda x, *, dimensions: np.flip(x, dimensions),
    "slice": _slice,
    "stack": lambda *parts, axis: np.stack(parts, axis),
    "squeeze": lambda x, *, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, *, permutation: x.transpose(permutation),
}


def is_integral(value: Value) -> bool:
    return isinstance(value.dtype, np.dtype) and value.dtype.kind in "iub"


def needs_no_xla(op: Op) -> bool:
    return op.name in ON_INTEGERS and all(map(is_integral, op.inputs + op.outputs))


def evaluate(op: Op, operands: Sequence[Any]) -> Sequence[Any]:
    if needs_no_xla(op):
        with np.errstate(all="ignore"):
            return [np.asarray(ON_INTEGERS[op.name](*map(np.asarray, operands), **op.params))]
    # `ensure_compile_time_eval` would also run parts of a region as it is traced, in an untaken branch too.
    with jax.core.eval_context(), jax.set_mesh(None):
        return op.apply(*op.regions, *operands, **op.params)


def fill_of(value: Value, producers: Mapping[Value, Op], depth: int = _FILL_DEPTH) -> np.ndarray | None:
    """The number in every element of `value`, if it is known. A zero may have either sign."""
    if (known := value.constant) is not None:
        is_uniform = known.size and known.flat[0] == known.flat[-1] and (known == known.flat[0]).all()
        return np.asarray(known.flat[0]) if is_uniform else None
    op = producers.get(value)
    if op is None or not depth or not op.traits & (Trait.ELEMENTWISE | Trait.REARRANGES):
        return None
    operands = (fill_of(operand, producers, depth - 1) for operand in op.inputs)
    fills: list[Any] = list(itertools.takewhile(lambda fill: fill is not None, operands))
    return result_fill(op, fills) if len(fills) == len(op.inputs) else None


def result_fill(op: Op, fills: Sequence[np.ndarray], or_nan: Collection[int] = ()) -> np.ndarray | None:
    """The number in every element of the result, given that of each operand.

    The operands in `or_nan` may hold NaN instead. The result then may too, but it may hold nothing else.
    """
    result = op.outputs[0]
    if op.has(Trait.REARRANGES):
        return fills[0]
    if not op.has(Trait.ELEMENTWISE) or len(op.outputs) > 1 or not isinstance(result.dtype, np.dtype):
        return None
    is_float = jnp.issubdtype(result.dtype, jnp.inexact)
    if is_float and op.has(Trait.KEEPS_ZEROS) and any(map(is_zero, fills)) and all(map(np.isfinite, fills)):
        return np.zeros((), result.dtype)
    options = [_with_both_zeros(fill) for fill in fills]
    for i in or_nan:
        options[i].append(np.asarray(np.nan, fills[i].dtype))
    cases = list(itertools.islice(itertools.product(*options), _MOST_CASES + 1))
    if len(cases) > _MOST_CASES:
        return None
    first, *others = (np.asarray(evaluate(op, case)[0]) for case in cases)
    agrees = functools.partial(np.array_equal, first, equal_nan=is_float)
    return first if all(agrees(other) or (or_nan and other != other) for other in others) else None


def _with_both_zeros(fill: np.ndarray) -> list[np.ndarray]:
    if jnp.issubdtype(fill.dtype, jnp.complexfloating):
        parts = itertools.product(_with_both_zeros(fill.real), _with_both_zeros(fill.imag))
        return [np.asarray(complex(*pair), fill.dtype) for pair in parts]
    return [fill, np.asarray(-fill)] if fill == 0 and jnp.issubdtype(fill.dtype, jnp.floating) else [fill]


def is_zero(fill: np.ndarray | None) -> bool:
    return fill is not None and bool(fill == 0)
