"""`with_sharding_constraint` inside the function."""

from jax.sharding import NamedSharding, PartitionSpec

from jaxshard.errors import ShardingError
from jaxshard.ir.layout import Grid, Layout, spec_axes
from jaxshard.ir.program import Op


def pinned_layout(op: Op, grid: Grid) -> tuple[Layout, tuple[int, ...]]:
    """The layout that a constraint asks for, and the dimensions that it leaves unconstrained."""
    sharding, ndim = op.params["sharding"], op.inputs[0].ndim
    if not isinstance(sharding, NamedSharding):
        raise ShardingError(f"{op.source}: pin values with a PartitionSpec or NamedSharding, not {sharding}.")
    sizes = dict(zip(grid.names, grid.sizes))
    for axis in (axis for entry in sharding.spec for axis in spec_axes(entry)):
        if sharding.mesh.shape[axis] != sizes.get(axis, 1):
            raise ShardingError(
                f"{op.source}: this pin splits over {axis!r} of {sharding.mesh.shape[axis]} devices, but the "
                f"plan's mesh is {sizes}. Pass the pin's mesh to parallelize as `mesh`."
            )
    open_dims = tuple(dim for dim, entry in enumerate(sharding.spec) if entry is PartitionSpec.UNCONSTRAINED)
    return Layout.from_spec(sharding.spec, ndim, grid), open_dims
