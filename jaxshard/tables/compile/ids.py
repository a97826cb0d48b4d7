"""Runs on the host the slice of a step that computes ids, in 64 bits where the arguments have them."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxshard.errors import ShardingError
from jaxshard.ir.builder import FOLDS
from jaxshard.ir.program import Op, Value
from jaxshard.rewrites.sparse.rowwise import fill_of
from jaxshard.tables.runtime.handle import HASH_HEIGHT


def _slice(x: np.ndarray, *, start_indices: Any, limit_indices: Any, strides: Any) -> Any:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _ufunc(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands, **_: function(*operands)


# The common operations on integers go through NumPy, where they do not queue behind a running step.
_UFUNCS: dict[str, Any] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "max": np.maximum, "min": np.minimum},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater},
    **{"ge": np.greater_equal, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
}
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    **{name: _ufunc(function) for name, function in _UFUNCS.items()},
    "rem": lambda x, y: np.where(y == 0, x, np.fmod(x, y)),
    "select_n": lambda which, *cases: (
        np.where(which, cases[-1], cases[0]) if len(cases) < 3 else np.choose(which, cases, mode="clip")
    ),
    **{name: FOLDS[name] for name in ("broadcast_in_dim", "concatenate")},
    "reshape": lambda x, *, new_sizes, dimensions, **_: np.reshape(
        x.transpose(dimensions) if dimensions else x, new_sizes
    ),
    "slice": _slice,
    "squeeze": lambda x, *, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, *, permutation: x.transpose(permutation),
}
_MOVES = {"broadcast_in_dim", "concatenate", "convert_element_type", "reshape", "select_n", "squeeze"}
# These mean the same for integers of any width.
WIDENABLE = {
    *_IN_NUMPY,
    *("abs", "clamp", "convert_element_type", "div", "neg", "not", "sign", "integer_pow"),
    *("shift_left", "shift_right_arithmetic", "shift_right_logical", "cumsum", "cummax", "cummin"),
    *("dynamic_slice", "gather", "pad", "rev", "sort", "split", "stack", "tile", "unstack"),
    *("reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_sum"),
}


def is_integral(value: Value) -> bool:
    return isinstance(value.dtype, np.dtype) and value.dtype.kind in "iub"


def needed_for(ops: Sequence[Op], wanted: Iterable[Value]) -> tuple[list[Op], set[Value]]:
    """The operations that give the wanted values, and all the values that they involve."""
    needed, kept = set(wanted), []
    for op in reversed(ops):
        if not needed.isdisjoint(op.outputs):
            needed.update(op.inputs)
            kept.append(op)
    return kept[::-1], needed


def exact_values(ops: Sequence[Op], wide: Collection[Value], early: Collection[Value]) -> set[Value]:
    """The wide arguments, and the integers and masks made from them that the host had better compute.

    `early` are the arguments that the host may read.
    """
    exact, cheap = set(wide), set(filter(is_integral, early))
    for op in ops:
        has_operands = all(value in cheap or value.constant is not None for value in op.inputs)
        if has_operands and op.name in (*WIDENABLE, "iota") and all(map(is_integral, op.outputs)):
            cheap.update(op.outputs)
            sizes = [value.size for value in op.inputs if value in exact and value.dtype != bool]
            if sizes and (op.outputs[0].size <= sum(sizes) or op.name == "pad"):
                exact.update(op.outputs)
    return exact


def narrowed(array: np.ndarray, value: Value, user: Op | None) -> np.ndarray:
    narrow = array.astype(value.dtype, copy=False)
    if narrow is not array and (is_lost := narrow != array).any():
        use = f"{user.source}: {user.name} uses" if user else "The step returns"
        raise ShardingError(
            f"{use} the id {array[is_lost][0]}, which {value.dtype} cannot hold. Such ids may be looked up, "
            "compared and used in integer arithmetic. Reduce them first, as in ids % 1000, or enable x64."
        )
    return narrow


class HostSlice:
    def __init__(self, ops: Sequence[Op], indices: Iterable[Value], others: Iterable[Value]) -> None:
        indices = list(indices)
        self._ops, self.involved = needed_for(ops, [*indices, *others])
        producers = {value: op for op in self._ops for value in op.outputs}
        with_constant = lambda name, constant: {
            op
            for op in self._ops
            if op.name == name and is_integral(op.outputs[0]) and fill_of(op.inputs[1], producers) == constant
        }
        # On the way to a lookup, JAX counts negative ids from the end, and caps unsigned ones to fit them
        # into int32. In a hash table both are ids like any other.
        wraps, caps = with_constant("add", HASH_HEIGHT), with_constant("min", 2**31 - 1)
        moves = [op for op in self._ops if op.name in _MOVES or op in wraps or op in caps]
        self._index_casts = set(needed_for(moves, indices)[0])
        self._skipped = wraps | {op for op in caps & self._index_casts if op.outputs[0].dtype.kind == "u"}

    def run(self, arguments: Mapping[Value, Any]) -> Callable[[Value], np.ndarray]:
        known = dict(arguments)
        read = lambda value: known[value] if value.constant is None else value.constant
        with np.errstate(all="ignore"):
            for op in self._ops:
                known.update(zip(op.outputs, self._apply(op, list(map(read, op.inputs)))))
        return lambda value: np.asarray(read(value))

    def _apply(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        if op in self._skipped:
            return operands[:1]
        wide = {
            v.dtype: x.dtype for v, x in zip(op.inputs, operands) if is_integral(v) and x.dtype != v.dtype
        }
        if all(map(is_integral, (*op.inputs, *op.outputs))):
            if op.name == "convert_element_type":
                stays_wide = op.outputs[0].dtype == np.int32 and (wide or op in self._index_casts)
                return [np.asarray(operands[0]).astype(np.int64 if stays_wide else op.outputs[0].dtype)]
            if op.name in _IN_NUMPY:
                return [_IN_NUMPY[op.name](*map(np.asarray, operands), **op.params)]
        run = functools.partial(op.apply, *op.regions, **op.params)
        with jax.set_mesh(None):
            if wide and op.name in WIDENABLE:
                with jax.enable_x64(True):
                    widened = [
                        x.astype(wide[v.dtype]) if v.dtype in wide else x for v, x in zip(op.inputs, operands)
                    ]
                    return list(map(np.asarray, run(*widened)))
            return run(
                *(
                    narrowed(np.asarray(x), v, op) if v.dtype in wide else x
                    for v, x in zip(op.inputs, operands)
                )
            )
