"""Pairs each table with the result that replaces it."""

from collections import deque
from collections.abc import Iterator

from jaxshard.ir.program import Program, Value
from jaxshard.rewrites.sparse.rowwise import is_rowwise, row_operands
from jaxshard.rewrites.sparse.untouched import Analysis


def find_successors(program: Program, analysis: Analysis) -> dict[Value, Value]:
    """For each input that a lookup's gradient updates, its result. The nearest pairs win:
    new weights are fewer operations away from the old weights than from the old momentum.
    """
    successors: dict[Value, Value] = {}
    order = {value: position for position, value in enumerate(program.inputs)}
    results = [value for value in dict.fromkeys(program.outputs) if value in analysis.facts]
    candidates = []
    for position, result in enumerate(results):
        root = analysis.root(result)
        for table, distance in [(root, 0)] if root in order else ancestors(result, analysis):
            if table in order and (table.shape, table.dtype) == (result.shape, result.dtype):
                candidates.append((distance, position, order[table]))
    taken = set()
    for _, position, index in sorted(candidates):
        if program.inputs[index] not in successors and results[position] not in taken:
            successors[program.inputs[index]] = results[position]
            taken.add(results[position])
    return successors


def ancestors(result: Value, analysis: Analysis) -> Iterator[tuple[Value, int]]:
    """The values whose rows went into those of `result`, each with the count of operations between."""
    queue, seen = deque([(result, 0)]), {result}
    while queue:
        value, distance = queue.popleft()
        yield value, distance
        op = analysis.producers.get(value)
        if op is None:
            continue
        if is_rowwise(op):
            operands = row_operands(op)
        elif value in analysis.facts:
            operands = [v for v in op.inputs if v.shape == value.shape or v in analysis.facts]
        else:
            continue
        queue.extend((operand, distance + 1) for operand in operands if operand not in seen)
        seen.update(operands)
