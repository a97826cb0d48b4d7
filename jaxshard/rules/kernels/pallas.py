"""Pallas kernels. Each device runs a part of the grid, on the blocks that this part walks through.

The kernel still sees global positions. Where it needs them, the position of the device's first step comes in
as one more prefetched table. The kernel's own tables stay whole.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import partial_eval
lazy import jax.experimental.pallas.tpu as tpu

from jaxshard.ir.program import Op
from jaxshard.ir.traits import NO_TRAITS, Trait
from jaxshard.rules.kernels import jaxprs
from jaxshard.rules.kernels.grids import KernelGrid, is_self_contained
from jaxshard.rules.rule import Rule, all_whole, builtin
from jaxshard.rules.site import Site


def _traits(op: Op) -> Trait:
    return Trait.PURE if not op.has_effects and is_self_contained(op.params["jaxpr"]) else NO_TRAITS


@builtin("pallas_call", traits=_traits)
def _pallas_call(op: Op, *, grid_mapping: Any, mesh: Any, **_: Any) -> Rule | None:
    if op.has_effects:
        return None
    flops = jaxprs.kernel_flops(**op.params)
    whole = all_whole(op, flops=flops, run=_run_whole, is_fallback=True)
    if not op.has(Trait.PURE) or mesh or grid_mapping.get_grid_indices or grid_mapping.local_grid_env:
        return whole
    grid = KernelGrid(op.params)
    counts = {axis: found for axis in grid.walks if (found := grid.part_counts(axis))}
    if not counts:
        return whole
    names: list[list[int | None]] = [[None] * value.ndim for value in op.inputs + op.outputs]
    for axis in counts:
        for dims, walk in zip(names[-len(grid_mapping.block_mappings) :], grid.walks[axis]):
            if walk:
                dims[walk.dim] = axis
    return Rule(
        (names[: len(op.inputs)], names[len(op.inputs) :]),
        fits={axis: found.__contains__ for axis, found in counts.items()},
        flops=flops,
        run=functools.partial(_run, grid),
    )


def _run_whole(site: Site, *operands: Any) -> Sequence[Any]:
    return site.bind(*operands, **jaxprs.retraced_params(site.op.params))


def _run(grid: KernelGrid, site: Site, *shards: Any) -> Sequence[Any]:
    mapping, params = grid.mapping, site.op.params
    # By split axis of the grid: the dimension of the last result that it walks through.
    split = {axis: walk.dim for axis, (*_, walk) in grid.walks.items() if walk and site.axes(-1, walk.dim)}
    sizes = [
        size // site.parts(-1, split[axis]) if axis in split else size
        for axis, size in enumerate(mapping.grid)
    ]
    indices = range(-len(mapping.block_mappings), 0)
    blocks = list(zip(indices, mapping.block_mappings))
    moved = [axis for axis in split if _needs_position(grid, site, axis)]
    table = [_table_type(len(moved))] if moved else []
    first_ids = lambda ref: {axis: ref[i] for i, axis in enumerate(moved)}
    avals = (*mapping.index_map_avals[: len(sizes)], *table, *mapping.index_map_avals[len(sizes) :])

    def index_map(index: int, block: Any, *operands: Any) -> list[Any]:
        ids, tables = operands[: len(sizes)], operands[len(sizes) + len(table) :]
        local = jaxprs.call(block.index_map_jaxpr, *ids, *tables)
        if not moved:
            return local
        first = first_ids(operands[len(sizes)])
        global_ids = [i + first[axis] if axis in first else i for axis, i in enumerate(ids)]
        found = jaxprs.call(block.index_map_jaxpr, *global_ids, *tables)
        return [local[dim] if dim in site.split_dims(index) else each for dim, each in enumerate(found)]

    def local_block(index: int, block: Any) -> Any:
        traced = jaxprs.trace(functools.partial(index_map, index, block), avals, block.index_map_jaxpr)
        pruned, _ = partial_eval.dce_jaxpr(traced, [True] * len(traced.outvars), instantiate=True)
        return block.replace(
            index_map_jaxpr=pruned,
            block_aval=jaxprs.retraced(block.block_aval),
            array_aval=jaxprs.retraced(block.array_aval).update(shape=site.local_shape(index)),
        )

    def kernel(*refs: Any) -> list[Any]:
        first = first_ids(refs[0])
        own = {number: first[axis] for number, axis in enumerate(grid.own_axes) if axis in first}
        return jaxprs.call(grid.kernel, *refs[len(table) :], first_ids=own)

    with mapping.trace_env():
        local_kernel = jaxprs.trace(kernel, [*table, *grid.kernel.in_avals], grid.kernel)
        local_mapping = mapping.replace(
            grid=tuple(sizes),
            block_mappings=tuple(local_block(index, block) for index, block in blocks),
            index_map_avals=jaxprs.retraced(avals),
            index_map_tree=jax.tree.structure(((0,) * len(avals), {})),
            num_index_operands=mapping.num_index_operands + len(table),
            scratch_avals=jaxprs.retraced(mapping.scratch_avals),
        )
    starts = [site.offset(-1, split[a]) // site.local_shape(-1)[split[a]] * sizes[a] for a in moved]
    bounds, results = mapping.num_dynamic_grid_bounds, zip(indices[mapping.num_inputs :], params["out_avals"])
    return site.bind(
        *shards[:bounds],
        *([jnp.array(starts, np.int32)] if moved else []),
        *shards[bounds:],
        jaxpr=local_kernel,
        grid_mapping=local_mapping,
        out_avals=tuple(jaxprs.retraced(aval).update(shape=site.local_shape(i)) for i, aval in results),
        input_output_aliases=tuple((i + len(table), j) for i, j in grid.aliases),
        cost_estimate=jaxprs.share_of(
            params["cost_estimate"], math.prod(site.parts(-1, d) for d in split.values())
        ),
    )


def _needs_position(grid: KernelGrid, site: Site, axis: int) -> bool:
    """Whether the kernel reads the position along `axis`, or the index into a whole dimension does."""
    ids = (eqn.params["axis"] for eqn in grid.kernel.eqns if eqn.primitive.name == "program_id")
    if any(grid.own_axes[number] == axis for number in ids):
        return True
    for index, block in enumerate(grid.mapping.block_mappings, -len(grid.mapping.block_mappings)):
        is_whole = [dim not in site.split_dims(index) for dim in range(len(block.index_map_jaxpr.outvars))]
        if partial_eval.dce_jaxpr(block.index_map_jaxpr, is_whole)[1][axis]:
            return True
    return False


def _table_type(length: int) -> Any:
    return tpu.SMEM((length,), np.int32).get_ref_aval()
