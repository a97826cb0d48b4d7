"""Applies row-sparse updates to a program, inside its loops and branches too."""

import dataclasses
from collections import defaultdict
from dataclasses import dataclass

from jaxshard.ir.lineage import successors
from jaxshard.ir.program import Op, Program, Value
from jaxshard.rewrites.sparse.emit import Emitter
from jaxshard.rewrites.sparse.lookups import as_lookup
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
    reached = [j for j, result in enumerate(program.outputs) if result in analysis.facts]
    pairs = sorted((i, j) for j, i in successors(program, range(len(program.inputs)), reached).items())
    return rewritten, tuple(_report(program.inputs[i], program.outputs[j], analysis) for i, j in pairs)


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
    control, regions = op.control, list(op.regions[: op.control.tests])
    bases: defaultdict[Value, set[Value | None]] = defaultdict(set)
    obstacles: dict[Value, Obstacle] = {}
    for body in control.bodies(op.regions):
        operand = dict(zip(body.inputs, control.entering(op.inputs)))
        carried = dict(zip(body.inputs[control.consts :], body.outputs[: control.carries]))
        region, inner = _rewrite(body)
        regions.append(region)
        unstacked = op.outputs if control.length is None else op.outputs[: control.carries]
        for output, result in zip(unstacked, body.outputs):
            root = inner.root(result)
            is_in_place = not control.carries or carried.get(root) is result
            bases[output].add(operand.get(root) if is_in_place else None)
            if result in inner.facts:
                within = None if root in operand else inner.facts[result].obstacle
                obstacles[output] = within or (op, "gives a whole table")
    for output, obstacle in obstacles.items():
        base = bases[output].pop() if len(bases[output]) == 1 else None
        outer.facts[output] = Untouched((), base=base, obstacle=obstacle)
    return op if tuple(regions) == op.regions else dataclasses.replace(op, regions=tuple(regions))
