"""The driver that every rewrite shares."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from jaxshard.builder import Builder
from jaxshard.program import Op, Program, Value

# Gives the values that replace the operation's results, or None to keep the operation.
Rewrite = Callable[[Builder, Op], Sequence[Value] | None]


def rewrite(program: Program, replacement: Rewrite) -> Program:
    """Offers each operation to `replacement`, regions first. Gives `program` itself if nothing changed."""
    builder, changed = Builder(), False
    renamed: dict[Value, Value] = {}
    for op in program.ops:
        inputs = tuple([renamed.get(value, value) for value in op.inputs])
        regions = tuple([rewrite(region, replacement) for region in op.regions])
        if inputs != op.inputs or regions != op.regions:
            op, changed = dataclasses.replace(op, inputs=inputs, regions=regions), True
        results = replacement(builder, op)
        changed |= results is not None
        if results is None:
            results = builder.add(op)
        if results is not op.outputs:
            renamed.update(zip(op.outputs, results, strict=True))
            changed = True
    if not changed:
        return program
    return builder.finish(program.inputs, [renamed.get(value, value) for value in program.outputs])


def in_regions(program: Program, change: Callable[[Program], Program]) -> Program:
    """Applies `change` to every region, innermost first, and then to `program`."""
    ops = list(program.ops)
    for i, op in enumerate(ops):
        if op.regions and (regions := tuple(in_regions(inner, change) for inner in op.regions)) != op.regions:
            ops[i] = dataclasses.replace(op, regions=regions)
    return change(program if tuple(ops) == program.ops else dataclasses.replace(program, ops=tuple(ops)))


def where_named(name: str, replacement: Rewrite) -> Callable[[Program], Program]:
    """A pass that offers `replacement` the operations with this name, and is quick if there are none."""
    offer = lambda builder, op: replacement(builder, op) if op.name == name else None
    return lambda program: (
        rewrite(program, offer) if any(op.name == name for op in program.walk()) else program
    )
