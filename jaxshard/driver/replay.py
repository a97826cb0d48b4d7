"""Runs a given plan with no search.

A plan's *recipe* holds the search's decisions as plain data, with a digest of the program that they are
for. The schedule is built from them again. A plan that was made for anything else is refused.
"""

import dataclasses
import hashlib
from collections.abc import Iterator
from typing import Any

from jaxshard.driver.pipeline import Compilation, scheduled, with_rewrites
from jaxshard.driver.task import Task
from jaxshard.errors import ShardingError
from jaxshard.ir.layout import Layout
from jaxshard.ir.program import Program, Value
from jaxshard.plan import Plan
from jaxshard.rewrites import ALTERNATIVES
from jaxshard.rules.catalog import Catalog
from jaxshard.search.problem import Decisions, Problem


def recipe_of(compilation: Compilation) -> dict[str, Any]:
    program, decisions = compilation.program, compilation.decisions
    numbers: dict[Layout, int] = {}
    cases: dict[tuple[Layout, ...], int] = {}
    number = lambda layout: numbers.setdefault(layout, len(numbers))
    ops = [cases.setdefault(decisions.ops[op], len(cases)) for op in program.walk()]
    return {
        "program": fingerprint(program),
        "alternatives": list(compilation.rewrites),
        "exchange_groups": compilation.problem.exchange_groups,
        "frugal": decisions.regathers,
        "inputs": list(map(number, decisions.inputs)),
        "outputs": list(map(number, decisions.outputs)),
        "ops": ops,
        "cases": [list(map(number, layouts)) for layouts in cases],
        "kept": [
            [i, number(decisions.kept[v])] for i, v in enumerate(_values(program)) if v in decisions.kept
        ],
        "layouts": [[list(map(list, layout.dims)), list(layout.pending)] for layout in numbers],
    }


def replayed(task: Task, plan: Plan, mesh: Any) -> Compilation:
    _refuse_other_call(task, plan, mesh)
    problem = dataclasses.replace(task.problem(mesh, {}), exchange_groups=plan.recipe.get("exchange_groups"))
    found = _rebuilt(plan, task.program, problem)
    for paths, pinned, buffers in (
        (task.result_paths, problem.boundary.outputs, found.schedule.outputs),
        (task.paths, problem.boundary.inputs, found.schedule.inputs),
    ):
        for i, layout in pinned.items():
            if buffers[i].layout != layout:
                raise _refusal(f"{paths[i]} is pinned to {layout.spec}, but the plan has {buffers[i]}")
    found.mesh = mesh
    return found


def _refuse_other_call(task: Task, plan: Plan, mesh: Any) -> None:
    if list(mesh.shape.items()) != list(plan.mesh.shape.items()):
        raise _refusal(
            f"The plan is for the mesh {dict(plan.mesh.shape)}, but this call's is {dict(mesh.shape)}"
        )
    if len(task.paths) != len(plan.arguments):
        raise _refusal(f"The plan takes {len(plan.arguments)} arrays, but this call has {len(task.paths)}")
    for path, value, leaf in zip(task.paths, task.program.inputs, plan.arguments):
        if value.shape != leaf.shape or Layout(leaf.dims).describe(value) != leaf.layout:
            raise _refusal(f"The plan takes {leaf.path} as {leaf.layout}, but {path} is {value}")
    groups, wanted = plan.recipe.get("exchange_groups"), task.options.exchange_groups
    if wanted not in (None, groups):
        raise _refusal(f"The plan was made with exchange_groups={groups}, not {wanted}")


def _rebuilt(plan: Plan, program: Program, problem: Problem) -> Compilation:
    names = tuple(plan.recipe.get("alternatives", ()))
    is_known = ALTERNATIVES.keys() >= set(names)
    if not is_known or fingerprint(program := with_rewrites(program, names)) != plan.recipe.get("program"):
        raise ShardingError(
            "The plan was made for another program: the function has changed, or this version of JAX or "
            "jaxshard traces it to other operations. Drop `plan=` to search again."
        )
    try:
        decisions = _decisions(plan.recipe, program)
        return scheduled(program, names, problem, decisions, Catalog(problem.machine), plan.gap)
    except ShardingError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        raise _refusal(f"The plan's layouts are not ones that this program allows ({error!r})") from error


def _refusal(cause: str) -> ShardingError:
    return ShardingError(f"{cause}. Call it as the plan was made, or drop `plan=` to search again.")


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
