"""The search's decisions as plain data, and their replay with no search."""

import hashlib
from collections.abc import Iterator
from typing import Any

from jaxshard.driver.pipeline import Compilation, scheduled, with_rewrites
from jaxshard.errors import ShardingError
from jaxshard.ir.layout import Layout
from jaxshard.ir.program import Program, Value
from jaxshard.rules.catalog import Catalog
from jaxshard.search.problem import Decisions, Problem


def record(compilation: Compilation) -> dict[str, Any]:
    program, decisions = compilation.program, compilation.decisions
    numbers: dict[Layout, int] = {}
    cases: dict[tuple[Layout, ...], int] = {}
    number = lambda layout: numbers.setdefault(layout, len(numbers))
    ops = [cases.setdefault(decisions.ops[op], len(cases)) for op in program.walk()]
    return {
        "program": fingerprint(program),
        "alternatives": list(compilation.rewrites),
        "exchange_groups": compilation.problem.exchange_groups,
        "frugal": decisions.is_frugal,
        "inputs": list(map(number, decisions.inputs)),
        "outputs": list(map(number, decisions.outputs)),
        "ops": ops,
        "cases": [list(map(number, layouts)) for layouts in cases],
        "kept": [
            [i, number(decisions.kept[v])] for i, v in enumerate(_values(program)) if v in decisions.kept
        ],
        "layouts": [[list(map(list, layout.dims)), list(layout.pending)] for layout in numbers],
    }


def replay(recipe: dict[str, Any], program: Program, problem: Problem, gap: float | None) -> Compilation:
    """`program` is simplified, but has been through no named rewrite."""
    try:
        program = with_rewrites(program, recipe["alternatives"])
        if fingerprint(program) == recipe["program"]:
            names, decisions = tuple(recipe["alternatives"]), _decisions(recipe, program)
            return scheduled(program, names, problem, decisions, Catalog(problem.machine), gap)
    except ShardingError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        raise ShardingError(
            f"The plan's layouts are not ones that this program allows ({error!r}). "
            "Drop `plan=` to search again."
        ) from error
    raise ShardingError(
        "The plan was made for another program: the function has changed, or this version of JAX or jaxshard "
        "traces it to other operations. Drop `plan=` to search again."
    )


def fingerprint(program: Program) -> str:
    """A digest of the operations, their shapes and their wiring, the same in every process.

    Other parameters may differ: any layouts that an operation's rule still offers give right results.
    """
    numbers = {value: i for i, value in enumerate(_values(program))}
    wiring = [
        (op.name, [numbers.get(v) for v in op.inputs], [v.shape for v in op.outputs]) for op in program.walk()
    ]
    return hashlib.sha256(
        repr((program.inputs, wiring, [numbers.get(v) for v in program.outputs])).encode()
    ).hexdigest()


def _decisions(recipe: dict[str, Any], program: Program) -> Decisions:
    layouts = [Layout(tuple(map(tuple, dims)), tuple(pending)) for dims, pending in recipe["layouts"]]
    named = lambda numbers: tuple(layouts[number] for number in numbers)
    cases, values = list(map(named, recipe["cases"])), list(_values(program))
    return Decisions(
        named(recipe["inputs"]),
        named(recipe["outputs"]),
        {op: cases[case] for op, case in zip(program.walk(), recipe["ops"], strict=True)},
        {values[value]: layouts[layout] for value, layout in recipe["kept"]},
        recipe["frugal"],
    )


def _values(program: Program) -> Iterator[Value]:
    yield from program.inputs
    for op in program.ops:
        yield from op.outputs
        for region in op.regions:
            yield from _values(region)
