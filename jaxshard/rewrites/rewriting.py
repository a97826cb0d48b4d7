"""Walks a program, and replaces the operations that a rewrite changes."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

from jaxshard.ir.builder import Builder
from jaxshard.ir.program import Op, Program, Value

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


def where_named(names: Collection[str], replacement: Rewrite) -> Callable[[Program], Program]:
    """A pass that offers `replacement` the operations with these names, and is quick if there are none."""
    offer = lambda builder, op: replacement(builder, op) if op.name in names else None
    return lambda program: (
        rewrite(program, offer) if any(op.name in names for op in program.walk()) else program
    )


def merge_siblings(
    program: Program, is_sibling: Callable[[Op], bool], merged: Callable[[list[Op]], Op]
) -> Program:
    """Makes one operation of the siblings that read one array, in the place of the first."""
    groups = defaultdict(list)
    for op in filter(is_sibling, program.ops):
        groups[op.inputs].append(op)
    replaced: dict[Op, Op | None] = {}
    for group in (group for group in groups.values() if len(group) > 1):
        replaced |= {**dict.fromkeys(group), group[0]: merged(group)}
    return with_replaced(program, replaced)


def with_replaced(program: Program, replaced: Mapping[Op, Op | None]) -> Program:
    """Operations that map to None are dropped."""
    if not replaced:
        return program
    return dataclasses.replace(program, ops=tuple(filter(None, (replaced.get(op, op) for op in program.ops))))
