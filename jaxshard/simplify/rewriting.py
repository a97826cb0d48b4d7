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
        if results is None:
            results = builder.add(op)
        if results is not op.outputs:
            renamed.update(zip(op.outputs, results, strict=True))
            changed = True
    if not changed:
        return program
    return builder.finish(program.inputs, [renamed.get(value, value) for value in program.outputs])
