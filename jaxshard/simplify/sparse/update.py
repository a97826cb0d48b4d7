"""The pass itself, over a program and its loops and branches."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from jaxshard.program import Op, Program, Value
from jaxshard.simplify.sparse.emit import Emitter
from jaxshard.simplify.sparse.lookups import as_lookup
from jaxshard.simplify.sparse.rowwise import is_rowwise
from jaxshard.simplify.sparse.successors import ancestors, find_successors
from jaxshard.simplify.sparse.untouched import Analysis, Obstacle, Untouched, joined


@dataclass(frozen=True)
class RowUpdate:
    """How an input that the gradient of a lookup reaches is updated."""

    table: Value
    by_rows: bool
    obstacle: str  # the line and operation that keep it dense


def update_by_rows(
    program: Program,
    lazy: frozenset[Value] = frozenset(),
    required: frozenset[Value] = frozenset(),
    successors: Mapping[Value, Value] | None = None,
) -> tuple[Program, tuple[RowUpdate, ...]]:
    """An equal program that touches only the looked-up rows of each table where it can, and its report.

    `required` inputs go by rows even where the ids are so many that dense would be faster. So do `lazy`
    inputs, whose other rows stay as they are even if `program` would change them. `successors` gives the
    result that replaces an input, which is otherwise inferred.
    """
    if not _has_lookup(program):
        return program, ()
    known = successors or {}
    heights = frozenset(table.shape[0] for table in lazy | required if table.ndim)
    rewritten, analysis = _rewrite(program, lazy, heights, known)
    found = find_successors(program, analysis, known)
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


def _rewrite(
    program: Program, lazy: frozenset[Value], heights: frozenset[int], successors: Mapping[Value, Value]
) -> tuple[Program, Analysis]:
    analysis, ops = Analysis(heights), []
    for op in program.ops:
        analysis.visit(op)
        ops.append(_rewrite_regions(op, lazy, analysis) if op.regions else op)
    if lazy:
        for table, result in find_successors(program, analysis, successors).items():
            if table in lazy:
                _keep_other_rows(table, result, analysis)
    emitter = Emitter(analysis)
    for op in ops:
        emitter.visit(op)
    if not emitter.renamed and tuple(ops) == program.ops:
        return program, analysis
    return emitter.builder.finish(program.inputs, [*map(emitter.dense, program.outputs)]), analysis


def _keep_other_rows(table: Value, result: Value, analysis: Analysis) -> None:
    """Declares `result` equal to `table` outside the rows looked up, if all of those are known."""
    if analysis.root(result) is table or not is_rowwise(analysis.producers[result]):
        return
    reached = [value for value, _ in ancestors(result, analysis) if value in analysis.facts]
    if all(value in analysis.lookups or is_rowwise(analysis.producers[value]) for value in reached):
        lookups = joined(analysis.facts[value].lookups for value in reached)
        if lookups:
            analysis.facts[result] = Untouched(lookups, base=table)


def _rewrite_regions(op: Op, lazy: frozenset[Value], outer: Analysis) -> Op:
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
        inner_lazy = frozenset(value for value in carried or body.inputs if operand[value] in lazy)
        region, inner = _rewrite(body, inner_lazy, outer.forced_heights, carried)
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
