"""Works out which tables a traced step reads, which it updates, and which results replace them."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from jaxshard.api import state
from jaxshard.api.arguments import Structure
from jaxshard.api.tracing import Traced
from jaxshard.errors import ShardingError
from jaxshard.ir.program import Program
from jaxshard.tables.compile.on_device import Roles
from jaxshard.tables.compile.rewrite import Shortening
from jaxshard.tables.compile.uses import Uses, unwrapped
from jaxshard.tables.runtime.handle import Handle
from jaxshard.tables.table import handles_in


def analyse(
    traced: Traced, whole: Program, handles: Mapping[int, Handle], wide: Collection[int]
) -> tuple[Roles, Shortening]:
    """`whole` is the program of `traced`, which saw every table at its full height."""
    structure = traced.structure
    paths, donated = table_paths(structure), structure.donated_arrays()
    inputs = whole.inputs
    tables = {inputs[i]: handle for i, handle in handles.items()}
    program = unwrapped(whole, tables)
    uses = Uses(program, tables, {inputs[i]: paths[i] for i in handles})
    paired = state.pair(program, structure.tree, traced.results, donated)[0]
    wrapped, result_paths = handles_in(traced.results), traced.result_paths()
    successors, updated = {}, {}  # type: ignore[var-annotated]
    for position, result in enumerate(program.outputs):
        if result in uses.origin:
            old = uses.predecessor(result, inputs[paired[position]] if position in paired else None)
            i = successors[position] = inputs.index(old)
            if result is not old:
                updated.setdefault(i, position)
        elif position in wrapped and result.shape[:1] == (wrapped[position].height,):
            raise ShardingError(
                f"{result_paths[position].removesuffix('.cache')} has the form of a Table but updates "
                "none: it is a gradient or a fresh state. Apply gradients within the step, and call "
                "optimizer.init outside it."
            )
    for position, i in successors.items():
        if i in updated and program.outputs[position] is not program.outputs[updated[i]]:
            raise ShardingError(
                f"The step returns two versions of {paths[i]}, but a Table has only one. Return the new one."
            )
        if i in updated and i not in donated:
            raise ShardingError(
                f"The step updates {paths[i]}, which is a Table and can only change in place. Donate the "
                "argument that holds it, as in parallelize(step, donate_argnums=0)."
            )
    roles = Roles(structure, traced.results, dict(handles), [], updated, successors)
    shortening = Shortening(
        program, uses, [program.outputs[i] for i in roles.computed], [inputs[i] for i in wide]
    )
    return replace(roles, used=list(map(inputs.index, shortening.used))), shortening


def table_paths(structure: Structure) -> list[str]:
    return [path.removesuffix(".cache") for path in structure.paths()]
