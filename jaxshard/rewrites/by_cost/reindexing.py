"""Moves a change of indices, such as a shift or a reversal, from an elementwise result to its operands."""

import dataclasses
from collections.abc import Hashable

from jaxshard.ir.builder import Builder
from jaxshard.ir.program import Value
from jaxshard.ir.source import Source
from jaxshard.ir.traits import Trait

_DEEPEST = 64  # operations, to stay within Python's stack


class Reindexer[Change: Hashable]:
    """Each dimension has a change of its own, or None. A subclass says what the changes mean."""

    def __init__(self, builder: Builder, source: Source) -> None:
        self.builder, self.source = builder, source
        self._known: dict[Hashable, Value] = {}
        self._depth = 0

    def size(self, change: Change) -> int:
        raise NotImplementedError

    def at_leaf(self, value: Value, changes: tuple[Change | None, ...]) -> Value:
        raise NotImplementedError

    def is_leaf(self, value: Value, changes: tuple[Change | None, ...]) -> bool:
        return False

    def shape(self, value: Value, changes: tuple[Change | None, ...]) -> tuple[int, ...]:
        return tuple(size if c is None else self.size(c) for size, c in zip(value.shape, changes))

    def __call__(self, value: Value, changes: tuple[Change | None, ...]) -> Value:
        if all(change is None for change in changes):
            return value
        if (value, changes) not in self._known:
            self._depth += 1
            self._known[value, changes] = self._of_operands(value, changes) or self.at_leaf(value, changes)
            self._depth -= 1
        return self._known[value, changes]

    def _of_operands(self, value: Value, changes: tuple[Change | None, ...]) -> Value | None:
        op = self.builder.producers.get(value)
        if op is None or not (op.name == "broadcast_in_dim" or op.has(Trait.ELEMENTWISE)):
            return None
        if len(op.outputs) > 1 or self._depth > _DEEPEST or self.is_leaf(value, changes):
            return None

        def operand(x: Value) -> Value:
            """A dimension of size 1 is the same everywhere, and stays."""
            dims = op.params.get("broadcast_dimensions", range(x.ndim))
            return self(x, tuple(None if size == 1 else changes[dim] for dim, size in zip(dims, x.shape)))

        inputs, result = tuple(map(operand, op.inputs)), Value(self.shape(value, changes), value.dtype)
        params = {**op.params, "shape": result.shape} if op.name == "broadcast_in_dim" else op.params
        return self.builder.add(dataclasses.replace(op, params=params, inputs=inputs, outputs=(result,)))[0]
