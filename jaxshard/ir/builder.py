"""Collects operations into a program, sharing repeated ones and folding small constants."""

from collections.abc import Hashable, Sequence

import numpy as np

from jaxshard.ir.constants import ON_INTEGERS, evaluate, fill_of, needs_no_xla
from jaxshard.ir.program import Op, Program, Value, needed_for
from jaxshard.ir.traits import Trait

SMALL_CONSTANT = 16  # elements: enough for the index vector of a static update


class Builder:
    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.producers: dict[Value, Op] = {}
        self._seen: dict[Hashable, tuple[Value, ...]] = {}
        self._constants: dict[Hashable, Value] = {}

    def constant(self, array: np.ndarray) -> Value:
        key = (array.shape, array.dtype, array.tobytes() if array.size <= SMALL_CONSTANT else id(array))
        if key not in self._constants:
            self._constants[key] = Value(array.shape, array.dtype, array)
        return self._constants[key]

    def add(self, op: Op) -> tuple[Value, ...]:
        """The values that stand for the results of `op`."""
        if _is_foldable(op):
            return (self.constant(evaluate(op, [value.constant for value in op.inputs])[0]),)
        if not op.regions and op.has(Trait.PURE):
            key = op.name, op.apply, op.inputs, op.source.annotations or None, *op.params.items()
            results = self._seen.setdefault(key, op.outputs)
            if results is not op.outputs:
                return results
        self.ops.append(op)
        for value in op.outputs:
            self.producers[value] = op
        return op.outputs

    def made_by(self, value: Value, *names: str) -> Op | None:
        """The operation that gives `value`, if it has one of these names."""
        op = self.producers.get(value)
        return op if op is not None and op.name in names else None

    def fill_of(self, value: Value) -> np.ndarray | None:
        return fill_of(value, self.producers)

    def finish(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> Program:
        """The program, without the operations that nothing needs."""
        return Program(tuple(inputs), tuple(needed_for(self.ops, outputs)), tuple(outputs))


def _is_foldable(op: Op) -> bool:
    is_known = op.name in ON_INTEGERS and all([value.constant is not None for value in op.inputs])
    return is_known and needs_no_xla(op) and op.outputs[0].size <= SMALL_CONSTANT
