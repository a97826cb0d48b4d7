"""Gives a loop that runs while any row is active a test for each row, so that devices need not agree.

Solvers are written so. A flag for each row is carried, and goes down when the row fails the loop's test. From
then on the body keeps that row's old values. A device whose flags are all down would only repeat itself, and
may stop. Only the first trip needs all rows, since the flags may start up whatever the test says.
"""

import copy
from collections.abc import Iterator, Mapping

import numpy as np

from jaxshard.ir.builder import Builder
from jaxshard.ir.program import Op, Program, Value
from jaxshard.ir.regions import While
from jaxshard.ir.tracing import inline
from jaxshard.ir.traits import Trait


def loops_by_rows(program: Program) -> Program:
    if not any(isinstance(op.apply, While) for op in program.ops):
        return program
    read = {*program.outputs, *(value for op in program.ops for value in op.inputs)}
    ops = [*((isinstance(op.apply, While) and _by_rows(op, read)) or [op]) for op in program.ops]
    return copy.replace(program, ops=tuple(ops))


def _by_rows(op: Op, read: set[Value]) -> list[Op] | None:
    """The test before the first trip, and the new loop."""
    (test, body), loop = op.regions, _Loop(op)
    if len(loop.tested_rows) != 1 or test.outputs[0].ndim or op.has_effects:
        return None
    # A carry that nothing reads after the loop, such as a count of trips, may end differently on each device.
    changing = [i for i, old in enumerate(loop.olds) if op.outputs[i] in read and body.outputs[i] is not old]
    flag = next((i for i in range(len(loop.olds)) if loop.is_flag(i, changing)), None)
    if flag is None:
        return None
    before, inside = Builder(), Builder()
    (starts,) = inline(before, op.source, test, *op.inputs)
    inside.ops += test.ops
    answer, has_started = test.inputs[op.control.consts + flag], Value((), starts.dtype)
    for other in (has_started, *loop.tested_scalars):
        (answer,) = inline(inside, op.source, lambda rows, whole: rows & whole, answer, other)
    test = inside.finish((has_started, *test.inputs), [answer])
    body = copy.replace(body, inputs=(Value((), starts.dtype), *body.inputs))
    control = copy.replace(op.control, consts=op.control.consts + 1, by_rows=tuple({flag, *changing}))
    return [*before.ops, copy.replace(op, apply=control, inputs=(starts, *op.inputs), regions=(test, body))]


class _Loop:
    def __init__(self, op: Op) -> None:
        (test, body), first = op.regions, op.control.consts
        self.olds, self.news = body.inputs[first:], body.outputs
        self.producers = {value: inner for inner in (*test.ops, *body.ops) for value in inner.outputs}
        self.operands = {
            new: old for region in op.regions for new, old in zip(region.inputs[:first], op.inputs)
        }
        self.carries = {value: i for i, value in enumerate(test.inputs[first:])}
        terms = [term for term in self._conjuncts(test.outputs[0]) if not self._made_by(term, "and")]
        anys = {term: made.inputs[0] for term in terms if (made := self._made_by(term, "reduce_or"))}
        self.tested_rows = [rows for rows in anys.values() if rows.ndim]
        self.tested_scalars = [term for term in terms if term not in anys or not anys[term].ndim]

    def is_flag(self, i: int, changing: list[int]) -> bool:
        """Whether carry `i` stays down, goes down when its row fails the test, and freezes the `changing`."""
        flags, (tested,), terms = self.olds[i], self.tested_rows, list(self._conjuncts(self.news[i]))
        if flags.struct != tested.struct or flags not in terms:
            return False
        fresh = {j: new for j in range(len(self.olds)) if (new := self._unless_frozen(j, flags))}
        fresh[i] = self.news[i]
        return fresh.keys() >= set(changing) and any(self._is_same(tested, term, fresh) for term in terms)

    def _unless_frozen(self, i: int, flags: Value) -> Value | None:
        """What carry `i` becomes in the active rows, if it stays as it is in the others."""
        select = self._made_by(self.news[i], "select_n")
        if select is None or select.inputs[1] is not self.olds[i]:
            return None
        which = select.inputs[0]
        while (spread := self._made_by(which, "broadcast_in_dim")) and which.shape[
            : flags.ndim
        ] == flags.shape:
            if spread.params["broadcast_dimensions"][: flags.ndim] != tuple(range(flags.ndim)):
                return None
            which = spread.inputs[0]
        return select.inputs[2] if which is flags else None

    def _is_same(self, tested: Value, value: Value, fresh: Mapping[int, Value]) -> bool:
        """Whether the body's `value` is what the next test will find for `tested`, in the active rows."""
        if tested in self.carries:
            return fresh.get(self.carries[tested]) is value
        ours, theirs = self.producers.get(tested), self.producers.get(value)
        if ours is None or theirs is None:
            a, b = (self.operands.get(each, each) for each in (tested, value))
            return a is b or (a.constant is not None and np.array_equal(a.constant, b.constant))  # type: ignore[arg-type]
        is_alike = (ours.apply, ours.params, tested.shape) == (theirs.apply, theirs.params, value.shape)
        pairs = zip(ours.inputs, theirs.inputs)
        return is_alike and ours.has(Trait.ELEMENTWISE) and all(self._is_same(*pair, fresh) for pair in pairs)

    def _conjuncts(self, value: Value) -> Iterator[Value]:
        """What holds wherever `value` does."""
        yield value
        if both := self._made_by(value, "and"):
            yield from (*self._conjuncts(operand) for operand in both.inputs)

    def _made_by(self, value: Value, name: str) -> Op | None:
        return op if (op := self.producers.get(value)) and op.name == name else None
