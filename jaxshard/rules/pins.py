"""Layouts that are given inside the function: by `with_sharding_constraint`, or by a `shard_map`'s specs."""

from typing import Any

from jax.sharding import NamedSharding, PartitionSpec

from jaxshard.errors import ShardingError
from jaxshard.ir.layout import Grid, Layout, spec_axes
from jaxshard.ir.program import Op


def given_shardings(op: Op) -> tuple[Any, ...]:
    """For the operands, and then for the results if those have their own."""
    if op.name == "sharding_constraint":
        return (op.params["sharding"],)
    return op.params["shardings"] if op.name == "shard_map" else ()


def given_layout(op: Op, position: int, grid: Grid) -> tuple[Layout, tuple[int, ...]]:
    """The layout of an operand or result, and the dimensions that it leaves unconstrained."""
    sharding, ndim = given_shardings(op)[position], (op.inputs + op.outputs)[position].ndim
    if not isinstance(sharding, NamedSharding):
        raise ShardingError(f"{op.source}: pin values with a PartitionSpec or NamedSharding, not {sharding}.")
    sizes, is_manual = dict(zip(grid.names, grid.sizes)), op.name == "shard_map"
    named = sharding.mesh.axis_names if is_manual else [*spec_axes(entry) for entry in sharding.spec]
    for axis in named:
        if sharding.mesh.shape[axis] != sizes.get(axis, 1):
            subject = "shard_map" if is_manual else "pin"
            raise ShardingError(
                f"{op.source}: this {subject} splits over {axis!r} of {sharding.mesh.shape[axis]} devices, "
                f"but the plan's mesh is {sizes}. Pass the {subject}'s mesh to parallelize as `mesh`."
            )
    open_dims = tuple(dim for dim, entry in enumerate(sharding.spec) if entry is PartitionSpec.UNCONSTRAINED)
    return Layout.from_spec(sharding.spec, ndim, grid), open_dims
