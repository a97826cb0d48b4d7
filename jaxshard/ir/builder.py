"""Collects operations into a program, sharing repeated ones and folding small constants."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from jaxshard.ir.program import Op, Program, Value

SMALL_CONSTANT = 16  # elements: enough for the index vector of a static update


def _broadcast(x: np.ndarray, *, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any) -> Any:
    sizes = dict(zip(broadcast_dimensions, x.shape))
    return np.broadcast_to(x.reshape([sizes.get(d, 1) for d in range(len(shape))]), shape)


# Integer results only: NumPy and XLA agree on those to the bit.
FOLDS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "lt": np.less,
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "convert_element_type": lambda x, **_: x,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
}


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
        if op.name in FOLDS and _can_fold(op):
            with np.errstate(over="ignore"):
                folded = FOLDS[op.name](*(v.constant for v in op.inputs), **op.params)
            return (self.constant(np.asarray(folded).astype(op.outputs[0].dtype)),)
        # Two barriers with the same operands exist to keep two computations apart.
        if not (op.has_effects or op.regions or op.name == "optimization_barrier"):
            results = self._seen.setdefault((op.name, op.apply, op.inputs, *op.params.items()), op.outputs)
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
        """The scalar in every element of `value`, if it is known to hold just one."""
        while op := self.made_by(value, "broadcast_in_dim", "reshape", "transpose", "squeeze"):
            value = op.inputs[0]
        known = value.constant
        if known is None or not 0 < known.size <= SMALL_CONSTANT or (known != known.flat[0]).any():
            return None
        return np.asarray(known.flat[0])

    def finish(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> Program:
        """The program, without the operations that nothing needs."""
        needed, kept = set(outputs), []
        for op in reversed(self.ops):
            if op.has_effects or not needed.isdisjoint(op.outputs):
                needed.update(op.inputs)
                kept.append(op)
        return Program(tuple(inputs), tuple(reversed(kept)), tuple(outputs))


def _can_fold(op: Op) -> bool:
    return (
        all(v.constant is not None and v.dtype.kind in "iub" for v in op.inputs)
        and op.outputs[0].dtype.kind in "iub"
        and op.outputs[0].size <= SMALL_CONSTANT
    )
