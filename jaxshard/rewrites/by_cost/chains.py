"""Stacks identical independent chains of matrix work, so that each device can take whole chains.

An optimizer that orthogonalizes every weight matrix has such chains. Split one by one, each of their
products needs a collective; stacked, they need one exchange before and one after.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxshard.ir.builder import Builder
from jaxshard.ir.program import Op, Program, Value
from jaxshard.ir.source import Annotations
from jaxshard.ir.tracing import inline
from jaxshard.ir.traits import Trait

_LEAST_WEIGHT = 3  # products in a chain; a factorization counts as this many

type Lanes = tuple[Op, ...]  # the same operation of each chain


def stack_chains(program: Program) -> Program:
    finder = _Finder(program)
    stacks = [stack for ends in finder.independent_twins() if (stack := finder.claim(ends))]
    if not stacks:
        return program
    return _rebuilt(program, {stack[-1][-1]: finder.merged(stack) for stack in stacks}, finder.claimed)


class _Finder:
    def __init__(self, program: Program) -> None:
        self.position = {op: i for i, op in enumerate(program.ops)}
        self.producers = {value: op for op in program.ops for value in op.outputs}
        self.results = set(program.outputs)
        self.readers: dict[Value, list[Op]] = defaultdict(list)
        self.depth: dict[Op, int] = {}  # the most heavy operations on a path from here, this one included
        self.claimed: set[Op] = set()
        for op in reversed(program.ops):
            after = [self.depth[reader] for value in op.outputs for reader in self.readers[value]]
            self.depth[op] = max(after, default=0) + bool(_weight(op))
            for value in op.inputs:
                self.readers[value].append(op)

    def independent_twins(self) -> Iterator[Lanes]:
        """Heavy operations of one depth cannot depend on each other. The last in the program come first."""
        twins = defaultdict(list)
        for op in self.position:
            if _weight(op) and (form := _form(op)):
                twins[self.depth[op], form].append(op)
        for key in sorted(twins, key=lambda key: key[0]):
            group = twins[key]
            while len(group) > 1:  # in powers of two, which most meshes divide
                count = 1 << len(group).bit_length() - 1
                yield tuple(group[:count])
                del group[:count]

    def claim(self, ends: Lanes) -> list[Lanes]:
        """The chains that end in these operations, in order; nothing if they are too light."""
        if not self.claimed.isdisjoint(ends):
            return []
        stack, made = [], set[Value]()
        for lanes in sorted(self._grown(ends), key=lambda lanes: self.position[lanes[0]]):
            # Light operations before the first heavy one stay out, but a transpose would travel as a copy.
            if _weight(lanes[0]) or lanes[0].name == "transpose" or not made.isdisjoint(lanes[0].inputs):
                stack.append(lanes)
                made.update(lanes[0].outputs)
        if sum(_weight(lanes[0]) for lanes in stack) < _LEAST_WEIGHT:
            return []
        self.claimed.update(op for lanes in stack for op in lanes)
        return stack

    def _grown(self, ends: Lanes) -> list[Lanes]:
        """Extends the chains backwards, over operations that are alike and that feed no other chain."""
        stack, waiting = [ends], [ends]
        members = {op: (lane, ends) for lane, op in enumerate(ends)}

        def uses(lane: int, op: Op) -> set[Any] | None:
            found = set()
            for result, value in enumerate(op.outputs):
                if value in self.results:
                    return None
                for reader in self.readers[value]:
                    if reader in members and members[reader][0] == lane:
                        found |= {
                            (result, members[reader][1], i) for i, v in enumerate(reader.inputs) if v is value
                        }
                    elif self.depth[reader] >= self.depth[ends[0]]:
                        return None
            return found

        while waiting:
            for operands in zip(*(op.inputs for op in waiting.pop())):
                lanes: Any = tuple(map(self.producers.get, operands))
                if None in lanes or lanes[0] in members or not self.claimed.isdisjoint(lanes):
                    continue
                if lanes[0].source.annotations != ends[0].source.annotations:  # a stack has only one set
                    continue
                first = uses(0, lanes[0]), _form(lanes[0])
                if all(first) and all((uses(lane, op), _form(op)) == first for lane, op in enumerate(lanes)):
                    members.update({op: (lane, lanes) for lane, op in enumerate(lanes)})
                    stack.append(lanes)
                    waiting.append(lanes)
        return stack

    def merged(self, stack: list[Lanes]) -> Op:
        """One operation for all the chains. A *column* holds the same value of each chain."""
        inside = {op for lanes in stack for op in lanes}
        stand_ins: dict[tuple[Value, ...], Value] = {}

        def operand(column: tuple[Value, ...]) -> Value:
            first = column[0]
            if self.producers.get(first) in inside or (first.constant is not None and len(set(column)) == 1):
                return first
            return stand_ins.setdefault(column, Value(first.shape, first.dtype))

        columns = lambda lanes, side: zip(*(getattr(op, side) for op in lanes))
        ops = [
            dataclasses.replace(lanes[0], inputs=tuple(map(operand, columns(lanes, "inputs"))))
            for lanes in stack
        ]
        leaves = lambda value: value in self.results or not inside.issuperset(self.readers[value])
        results = [
            column for lanes in stack for column in columns(lanes, "outputs") if any(map(leaves, column))
        ]
        chain = Program(tuple(stand_ins.values()), tuple(ops), tuple(column[0] for column in results))
        operands = [column[:1] if len(set(column)) == 1 else column for column in stand_ins]

        def apply(*arrays: Any) -> list[Any]:
            given = iter(arrays)
            stacked = [jnp.stack([next(given) for _ in c]) if len(c) > 1 else next(given) for c in operands]
            mapped = jax.vmap(chain, [0 if len(c) > 1 else None for c in operands], axis_size=len(stack[0]))
            return [row for result in mapped(*stacked) for row in jnp.unstack(result)]

        return Op("chains", {}, sum(operands, ()), sum(results, ()), apply, stack[-1][0].source)


def _weight(op: Op) -> int:
    if op.regions:
        return op.control.trips * sum(_weight(inner) for region in op.regions for inner in region.ops)
    return _LEAST_WEIGHT if op.has(Trait.FACTORIZES) else int(op.name == "dot_general")


def _form(op: Op) -> Hashable:
    """Equal for operations that do the same to their operands; None for one that `vmap` might change."""
    has_keys = not all(isinstance(value.dtype, np.dtype) for value in op.inputs)
    if has_keys or not op.has(Trait.BATCHABLE):
        return None
    annotations = op.source.annotations
    regions = [_region_form(region, annotations) for region in op.regions]
    operands = [(value.shape, value.dtype) for value in op.inputs]
    form = (op.name, op.apply, annotations, *op.params.items(), *operands, *regions)
    return None if None in regions else form


def _region_form(region: Program, annotations: Annotations) -> Hashable:
    if any(op.source.annotations != annotations for op in region.ops):
        return None
    values = (*region.inputs, *(value for op in region.ops for value in op.outputs))
    numbers = {value: i for i, value in enumerate(values)}
    names = lambda read: tuple(numbers[v] if v.constant is None else v.constant.tobytes() for v in read)
    forms = [_form(op) for op in region.ops]
    return (
        None if None in forms else (*forms, *(names(op.inputs) for op in region.ops), names(region.outputs))
    )


def _rebuilt(program: Program, merged: dict[Op, Op], claimed: set[Op]) -> Program:
    """Keeps the order, except that whatever reads a stack's results waits for its last chain."""
    builder, known = Builder(), {value: value for value in program.inputs}
    blocked: dict[Value, list[Op]] = defaultdict(list)
    for original in program.ops:
        ready = [merged[original]] if original in merged else [] if original in claimed else [original]
        for op in ready:
            missing = next((v for v in op.inputs if v.constant is None and v not in known), None)
            if missing is not None:
                blocked[missing].append(op)
                continue
            inputs = tuple(known.get(value, value) for value in op.inputs)
            if op.name == "chains":
                results: Sequence[Value] = inline(builder, op.source, op.apply, *inputs)
            else:
                results = builder.add(dataclasses.replace(op, inputs=inputs))
            known.update(zip(op.outputs, results, strict=True))
            ready += [later for value in op.outputs for later in blocked.pop(value, ())]
    return builder.finish(program.inputs, [known.get(value, value) for value in program.outputs])
