"""Runs on the host the slice of a step that computes ids, in 64 bits where the arguments have them."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxshard.errors import ShardingError
from jaxshard.ir.constants import evaluate, fill_of, is_integral, needs_no_xla
from jaxshard.ir.program import Op, Value, needed_for
from jaxshard.ir.traits import Trait
from jaxshard.tables.runtime.handle import HASH_HEIGHT

_ON_THE_WAY_TO_A_LOOKUP = ("concatenate", "convert_element_type", "select_n")


def involved_in(ops: Sequence[Op], wanted: Collection[Value]) -> set[Value]:
    """The wanted values, and all that they are computed from."""
    return {*wanted, *(value for op in needed_for(ops, wanted, effects=False) for value in op.inputs)}


def exact_values(ops: Sequence[Op], wide: Collection[Value], early: Collection[Value]) -> set[Value]:
    """The wide arguments, and the integers and masks made from them that the host had better compute.

    `early` are the arguments that the host may read.
    """
    exact, cheap = set(wide), set(filter(is_integral, early))
    for op in ops:
        has_operands = all(value in cheap or value.constant is not None for value in op.inputs)
        if has_operands and op.has(Trait.ANY_WIDTH) and all(map(is_integral, op.outputs)):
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
        wanted = [*(indices := list(indices)), *others]
        self._ops, self.involved = needed_for(ops, wanted, effects=False), involved_in(ops, wanted)
        producers = {value: op for op in self._ops for value in op.outputs}
        with_constant = lambda name, constant: {
            op
            for op in self._ops
            if op.name == name and is_integral(op.outputs[0]) and fill_of(op.inputs[1], producers) == constant
        }
        # On the way to a lookup, JAX counts negative ids from the end, and caps unsigned ones to fit them
        # into int32. In a hash table both are ids like any other.
        wraps, caps = with_constant("add", HASH_HEIGHT), with_constant("min", 2**31 - 1)
        is_move = lambda op: op.has(Trait.REARRANGES) or op.name in _ON_THE_WAY_TO_A_LOOKUP
        moves = [op for op in self._ops if is_move(op) or op in wraps or op in caps]
        self._index_casts = set(needed_for(moves, indices))
        self._skipped = wraps | {op for op in caps & self._index_casts if op.outputs[0].dtype.kind == "u"}

    def run(self, arguments: Mapping[Value, Any]) -> Callable[[Value], np.ndarray]:
        known = dict(arguments)
        read = lambda value: known[value] if value.constant is None else value.constant
        for op in self._ops:
            known.update(zip(op.outputs, self._apply(op, list(map(read, op.inputs)))))
        return lambda value: np.asarray(read(value))

    def _apply(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        if op in self._skipped:
            return operands[:1]
        wide = {
            v.dtype: x.dtype for v, x in zip(op.inputs, operands) if is_integral(v) and x.dtype != v.dtype
        }
        if needs_no_xla(op):
            stays_wide = op.params.get("new_dtype") == np.int32 and (wide or op in self._index_casts)
            return [np.asarray(operands[0]).astype(np.int64)] if stays_wide else evaluate(op, operands)
        if wide and op.has(Trait.ANY_WIDTH):
            with jax.enable_x64(True):
                widened = [
                    x.astype(wide[v.dtype]) if v.dtype in wide else x for v, x in zip(op.inputs, operands)
                ]
                return list(map(np.asarray, evaluate(op, widened)))
        pairs = zip(op.inputs, operands)
        return evaluate(op, [narrowed(np.asarray(x), v, op) if v.dtype in wide else x for v, x in pairs])
