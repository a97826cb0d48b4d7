"""Applies a given plan to a task with no search, and refuses one that was made for something else."""

import dataclasses
from typing import Any

from jaxshard.api.planned import Planned
from jaxshard.api.task import Task
from jaxshard.errors import ShardingError
from jaxshard.ir.layout import Layout
from jaxshard.plan import Plan, recipe

_WAY_OUT = "drop `plan=` to search again."


def replayed(task: Task, plan: Plan, mesh: Any) -> Planned:
    if list(mesh.shape.items()) != list(plan.mesh.shape.items()):
        raise ShardingError(
            f"The plan is for the mesh {dict(plan.mesh.shape)}, but this call's is {dict(mesh.shape)}. "
            f"Use that mesh, or {_WAY_OUT}"
        )
    _refuse_other_arguments(task, plan)
    groups, wanted = plan.recipe.get("exchange_groups"), task.options.exchange_groups
    if wanted not in (None, groups):
        raise ShardingError(
            f"The plan was made with exchange_groups={groups}, not {wanted}. Drop that option, or {_WAY_OUT}"
        )
    problem = dataclasses.replace(task.problem(mesh, {}), exchange_groups=groups)
    compilation = recipe.replay(plan.recipe, task.program, problem, plan.gap)
    for paths, pinned, buffers in (
        (task.result_paths, problem.boundary.outputs, compilation.schedule.outputs),
        (task.paths, problem.boundary.inputs, compilation.schedule.inputs),
    ):
        for i, layout in pinned.items():
            if buffers[i].layout != layout:
                raise ShardingError(
                    f"{paths[i]} is pinned to {layout.spec}, but the plan has {buffers[i]}. "
                    f"Drop the pin, or {_WAY_OUT}"
                )
    return Planned(task, mesh, compilation)


def _refuse_other_arguments(task: Task, plan: Plan) -> None:
    if len(task.paths) != len(plan.arguments):
        raise ShardingError(
            f"The plan takes {len(plan.arguments)} arrays, but this call has {len(task.paths)}. "
            f"Pass the arguments that it was made for, or {_WAY_OUT}"
        )
    for path, value, leaf in zip(task.paths, task.program.inputs, plan.arguments):
        if value.shape != leaf.shape or Layout(leaf.dims).describe(value) != leaf.layout:
            raise ShardingError(
                f"The plan takes {leaf.path} as {leaf.layout}, but {path} is {value}. "
                f"Pass the shapes and dtypes that it was made for, or {_WAY_OUT}"
            )
