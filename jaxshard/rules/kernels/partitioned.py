"""Functions with `custom_partitioning`. The `sharding_rule` gives the ways, and `partition` the code.

`partition` may communicate, and may ask for other layouts than it was offered. Both are traced and priced.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding

from jaxshard import jax_internals
from jaxshard.collectives.hops import take_hop
from jaxshard.collectives.routes import route
from jaxshard.cost.hardware import PROFILES, Machine
from jaxshard.errors import ShardingError
from jaxshard.ir.layout import Grid, Layout
from jaxshard.ir.program import Op, Value
from jaxshard.rules.kernels import jaxprs
from jaxshard.rules.rule import Rule, builtin
from jaxshard.rules.site import Site

_ELLIPSIS = "…"  # as JAX stores "..."; the number of a group may follow


@builtin("custom_partitioning")
def _partitioned(op: Op, *, sharding_rule: Any, call: Any, **_: Any) -> Rule:
    stated, values = _from_callable(op) if callable(sharding_rule) else sharding_rule, op.inputs + op.outputs
    mappings = [*stated.operand_mappings, *stated.result_mappings]
    if len(mappings) != len(values):
        raise ShardingError(
            f"{op.source}: the sharding_rule {stated} does not fit {list(op.inputs)} -> {list(op.outputs)}. "
            "Give it a term for each operand and result."
        )
    factors = [_factors(mapping, value) for mapping, value in zip(mappings, values)]
    # Only the major factor of a dimension lies in one piece on each device.
    whole = {
        *stated.need_replication_factors,
        *(name for dims in factors for dim in dims for name in dim[1:]),
    }
    whole |= {name for dims in factors for (name, *_), count in Counter(dims).items() if count > 1}
    names = [[None if name in whole else name for name, *_ in dims] for dims in factors]
    operands, results = names[: len(op.inputs)], names[len(op.inputs) :]
    return Rule(
        (operands, results),
        even=[*dims for dims in names],
        exchanged=[*stated.reduction_factors, *(*dims for dims in results)],
        fits={name: lambda parts, size=size: size % parts == 0 for name, size in stated.factor_sizes.items()},
        flops=jaxprs.flops_of(call),
        run=_run,
    )


def _from_callable(op: Op) -> Any:
    """It takes the static arguments, a mesh and MLIR types. A rule has no mesh, so it gets an empty one."""
    with mlir.make_ir_context(), ir.Location.unknown():
        tensor = lambda value: ir.RankedTensorType.get(value.shape, mlir.dtype_to_ir_type(value.dtype))
        types = list(map(tensor, op.inputs)), list(map(tensor, op.outputs))
        stated = op.params["sharding_rule"](*op.params["static_args"], AbstractMesh((), ()), *types)
    stated, options = stated if isinstance(stated, tuple | list) else (stated, {})
    return jax_internals.parse_sharding_rule(stated, **options) if isinstance(stated, str) else stated


def _factors(mapping: Sequence[Any], value: Value) -> list[tuple[Hashable, ...]]:
    """The factors of each dimension, major first."""
    dims: list[tuple[Any, ...]] = [(dim,) if isinstance(dim, str) else tuple(dim) for dim in mapping]
    if not dims or not dims[0][0].startswith(_ELLIPSIS):
        return dims
    group = dims[0][0].removeprefix(_ELLIPSIS) or "0"
    return [((group, dim),) for dim in range(value.ndim - len(dims) + 1)] + dims[1:]


def _run(site: Site, *shards: Any) -> Sequence[Any]:
    op, grid, count = site.op, site.grid, len(shards)
    if not any(layout.split_axes for layout in site.layouts):
        return jaxprs.call(op.params["call"], *shards)
    in_tree, out_tree, mesh = (
        op.params["in_tree"],
        op.params["out_tree"],
        AbstractMesh(grid.sizes, grid.names),
    )
    values = op.inputs + op.outputs
    offered = [
        jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=NamedSharding(mesh, jax.P(*_entries(layout))))
        for value, layout in zip(values, site.layouts)
    ]
    _, on_shards, out_shardings, in_shardings = op.params["partition"](
        *op.params["static_args"],
        mesh,
        in_tree.unflatten(offered[:count]),
        out_tree.unflatten(offered[count:]),
    )
    shardings = [*in_tree.flatten_up_to(in_shardings), *out_tree.flatten_up_to(out_shardings)]
    wanted = [Layout.from_spec(each.spec, value.ndim, grid) for each, value in zip(shardings, values)]
    operands = [_moved(*each, grid) for each in zip(shards, values, site.layouts, wanted)]
    results = out_tree.flatten_up_to(on_shards(*in_tree.unflatten(operands)))
    shapes = [layout.local_shape(value.shape, grid) for layout, value in zip(wanted, values)][count:]
    is_even = all(layout.divides(value.shape, grid) for layout, value in zip(wanted, values))
    if not is_even or [result.shape for result in results] != shapes:
        raise ShardingError(
            f"{op.source}: `partition` asks for {[each.spec for each in shardings]}, and its function gives "
            f"{[result.shape for result in results]}. "
            f"It must split evenly, and give shards of shapes {shapes}."
        )
    return [_moved(*each, grid) for each in zip(results, op.outputs, wanted[count:], site.layouts[count:])]


def _entries(layout: Layout) -> list[Any]:
    """One for every dimension, as `partition` gets from `jax.jit`."""
    return [*layout.spec, *[None] * (len(layout.dims) - len(layout.spec))]


def _moved(shard: Any, value: Value, before: Layout, after: Layout, grid: Grid) -> Any:
    """A rule does not know the hardware, so it takes the default route of `collectives.reshard`."""
    for hop in route(
        value.shape, value.dtype.itemsize, before, after, Machine.of(PROFILES["h100"], grid)
    ).hops:
        shard = take_hop(shard, hop, value.shape, grid)
    return shard
