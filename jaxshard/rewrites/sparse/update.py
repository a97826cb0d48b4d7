"""The pass itself, over a program and its loops and branches."""

import dataclasses
from collections import defaultdict
from dataclasses import dataclass

from jaxshard.ir.program import Op, Program, Value
from jaxshard.rewrites.sparse.emit import Emitter
from jaxshard.rewrites.sparse.lookups import as_lookup
from jaxshard.rewrites.sparse.successors import find_successors
from jaxshard.rewrites.sparse.untouched import Analysis, Obstacle, Untouched


@dataclass(frozen=True)
class RowUpdate:
    """How an input that the gradient of a lookup reaches is updated."""

    table: Value
    by_rows: bool
    obstacle: str  # the line and operation that keep it dense


def update_by_rows(program: Program) -> tuple[Program, tuple[RowUpdate, ...]]:
    """An equal program that touches only the looked-up rows of each table where it can, and its report."""
    if not _has_lookup(program):
        return program, ()
    rewritten, analysis = _rewrite(program)
    found = find_successors(program, analysis)
    return rewritten, tuple(
        _report(table, found[table], analysis) for table in program.inputs if table in found
    )


def _has_lookup(program: Program) -> bool:
    return any(as_lookup(op) or any(map(_has_lookup, op.regions)) for op in program.ops)


def _report(table: Value, result: Value, analysis: Analysis) -> RowUpdate:
    if analysis.root(result) is table:
        return RowUpdate(table, True, "")
    op, reason = analysis.facts[result].obstacle or (analysis.producers[result], "replaces every row")
    place = str(op.source)
    return RowUpdate(table, False, f"{place}: {op.name} {reason}" if place else f"{op.name} {reason}")


def _rewrite(program: Program) -> tuple[Program, Analysis]:
    analysis, ops = Analysis(), []
    for op in program.ops:
        analysis.visit(op)
        ops.append(_rewrite_regions(op, analysis) if op.regions else op)
    emitter = Emitter(analysis)
    for op in ops:
        emitter.visit(op)
    if not emitter.renamed and tuple(ops) == program.ops:
        return program, analysis
    return emitter.builder.finish(program.inputs, [*map(emitter.dense, program.outputs)]), analysis


def _rewrite_regions(op: Op, outer: Analysis) -> Op:
    """Also tells `outer` which results of the loop or branch are its operands updated by rows."""
    if not any(map(_has_lookup, op.regions)):
        return op
    first_body = 1 if op.name == "while" else 0
    regions = list(op.regions[:first_body])
    bases: defaultdict[Value, set[Value | None]] = defaultdict(set)
    obstacles: dict[Value, Obstacle] = {}
    for body in op.regions[first_body:]:
        operand = dict(zip(reversed(body.inputs), reversed(op.inputs)))
        carried = _carried(op, body)
        region, inner = _rewrite(body)
        regions.append(region)
        for output, result in zip(op.outputs[: op.params.get("carries")], body.outputs):
            root = inner.root(result)
            is_in_place = op.name == "cond" or carried.get(root) is result
            bases[output].add(operand.get(root) if is_in_place else None)
            if result in inner.facts:
                within = None if root in operand else inner.facts[result].obstacle
                obstacles[output] = within or (op, "gives a whole table")
    for output, obstacle in obstacles.items():
        base = bases[output].pop() if len(bases[output]) == 1 else None
        outer.facts[output] = Untouched((), base=base, obstacle=obstacle)
    return op if tuple(regions) == op.regions else dataclasses.replace(op, regions=tuple(regions))


def _carried(op: Op, body: Program) -> dict[Value, Value]:
    if op.name == "cond":
        return {}
    return dict(zip(body.inputs[op.params["consts"] :], body.outputs[: op.params.get("carries")]))
