"""Stacks identical independent chains of matrix work, so that each device can take whole chains.

An optimizer that orthogonalizes every weight matrix has such chains. Split one by one, each of their
products needs a collective; stacked, they need one exchange before and one after.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxshard.builder import Builder
from jaxshard.control import expected_trips
from jaxshard.program import Op, Program, Value
from jaxshard.rules.rule import RULES
from jaxshard.trace import inline

_HEAVY = {"dot_general", "cholesky", "eigh", "lu", "qr", "svd", "triangular_solve"}
_LEAST_WEIGHT = 3  # products in a chain; a factorization counts as this many

Lanes = tuple[Op, ...]  # the same operation of each chain


def stack_chains(program: Program) -> Program:
    producers = {value: op for op in program.ops for value in op.outputs}
    readers: dict[Value, list[Op | None]] = defaultdict(list, {value: [None] for value in program.outputs})
    for op in program.ops:
        for value in op.inputs:
            readers[value].append(op)
    position = {op: i for i, op in enumerate(program.ops)}
    claimed: set[Op] = set()
    stacks = []
    for ends in _independent_twins(program, readers):
        if claimed.isdisjoint(ends):
            stack = sorted(_grown(ends, producers, readers, claimed), key=lambda lanes: position[lanes[0]])
            if sum(_weight(lanes[0]) for lanes in stack) >= _LEAST_WEIGHT:
                stacks.append(_without_preamble(stack))
                claimed.update(op for lanes in stacks[-1] for op in lanes)
    return _rebuilt(program, stacks, claimed) if stacks else program


def _weight(op: Op) -> int:
    if op.regions:
        return expected_trips(op) * sum(_weight(inner) for region in op.regions for inner in region.ops)
    return 0 if op.name not in _HEAVY else 1 if op.name == "dot_general" else _LEAST_WEIGHT


def _independent_twins(program: Program, readers: dict[Value, list[Op | None]]) -> Iterator[Lanes]:
    """Heavy operations with as many others after them cannot depend on each other. The last come first."""
    depth: dict[Op | None, int] = {None: 0}
    twins = defaultdict(list)
    for op in reversed(program.ops):
        is_heavy = op.name in _HEAVY or (bool(op.regions) and _weight(op) > 0)
        depth[op] = max([depth[r] for value in op.outputs for r in readers[value]], default=0) + is_heavy
        if is_heavy and (form := _form(op)):
            twins[depth[op], form].append(op)
    for key in sorted(twins, key=lambda key: key[0]):
        group = twins[key][::-1]
        while len(group) > 1:  # in powers of two, which most meshes divide
            count = 1 << len(group).bit_length() - 1
            yield tuple(group[:count])
            del group[:count]


def _form(op: Op) -> Hashable:
    """Equal for operations that do the same to their operands; None for one that `vmap` might change."""
    operands = [
        (v.shape, v.dtype, v.constant is not None and v.ndim == 0 and v.constant.tobytes()) for v in op.inputs
    ]
    if (
        op.has_effects
        or not (op.regions or op.name in RULES)
        or not all(isinstance(o[1], np.dtype) for o in operands)
    ):
        return None
    regions = []
    for region in op.regions:
        numbers: dict[Value, Hashable] = {}
        for value in (*region.inputs, *(value for inner in region.ops for value in inner.outputs)):
            numbers[value] = len(numbers)
        name = lambda v: numbers[v] if v.constant is None else v.constant.tobytes()  # noqa: B023
        regions.append(
            (*[(_form(inner), *map(name, inner.inputs)) for inner in region.ops], *map(name, region.outputs))
        )
        if any(form is None for form, *_ in regions[-1][: len(region.ops)]):  # type: ignore[misc]
            return None
    return op.name, op.apply, *op.params.items(), *operands, *regions


def _grown(
    ends: Lanes, producers: dict[Value, Op], readers: dict[Value, list[Op | None]], claimed: set[Op]
) -> list[Lanes]:
    """Extends the chains backwards over operations that are alike, and that only their own chain reads."""
    stack, waiting = [ends], [ends]
    members: dict[Op | None, tuple[int, Lanes]] = {op: (lane, ends) for lane, op in enumerate(ends)}

    def uses(lane: int, op: Op) -> Any:
        found = []
        for result, value in enumerate(op.outputs):
            for reader in readers[value]:
                if reader is None or reader not in members or members[reader][0] != lane:
                    return None
                found += [(result, members[reader][1], i) for i, v in enumerate(reader.inputs) if v is value]
        return set(found)

    while waiting:
        for operands in zip(*(op.inputs for op in waiting.pop())):
            lanes: Any = tuple(producers.get(value) for value in operands)
            if (
                None in lanes
                or lanes[0] in members
                or len(set(lanes)) < len(lanes)
                or not claimed.isdisjoint(lanes)
            ):
                continue
            first = uses(0, lanes[0]), _form(lanes[0])
            if all(first) and all((uses(lane, op), _form(op)) == first for lane, op in enumerate(lanes)):
                members.update({op: (lane, lanes) for lane, op in enumerate(lanes)})
                stack.append(lanes)
                waiting.append(lanes)
    return stack


def _without_preamble(stack: list[Lanes]) -> list[Lanes]:
    """The light operations before the first heavy one are as well off where they are."""
    kept, made = [], set[Value]()
    for lanes in stack:
        if _weight(lanes[0]) or not made.isdisjoint(lanes[0].inputs):
            kept.append(lanes)
            made.update(lanes[0].outputs)
    return kept


def _merged(stack: list[Lanes]) -> Op:
    """One operation for all the chains, with their operands and their results in one list each."""
    made = {value for lanes in stack for value in lanes[0].outputs}
    slots: dict[tuple[Value, ...], Value] = {}  # an operand of each chain -> its stand-in
    ops = []
    for lanes in stack:
        operands = zip(*(op.inputs for op in lanes))
        is_known = lambda each: each[0] in made or (each[0].constant is not None and len(set(each)) == 1)
        inputs = [
            e[0] if is_known(e) else slots.setdefault(e, Value(e[0].shape, e[0].dtype)) for e in operands
        ]
        ops.append(dataclasses.replace(lanes[0], inputs=tuple(inputs)))
    chain = Program(tuple(slots.values()), tuple(ops), stack[-1][0].outputs)
    columns = [each[:1] if len(set(each)) == 1 else each for each in slots]

    def apply(*arrays: Any) -> list[Any]:
        given = iter(arrays)
        operands = [
            jnp.stack([next(given) for _ in column]) if len(column) > 1 else next(given) for column in columns
        ]
        in_axes = [0 if len(column) > 1 else None for column in columns]
        results = jax.vmap(chain, in_axes, axis_size=len(stack[0]))(*operands)
        return [row for rows in zip(*map(jnp.unstack, results)) for row in rows]

    results = tuple(value for op in stack[-1] for value in op.outputs)
    return Op(
        "chains",
        {},
        tuple(value for column in columns for value in column),
        results,
        apply,
        stack[-1][0].source,
    )


def _rebuilt(program: Program, stacks: Sequence[list[Lanes]], claimed: set[Op]) -> Program:
    """Keeps the order, except that whatever reads a stack's results waits for its last chain."""
    merged = {stack[-1][-1]: _merged(stack) for stack in stacks}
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
