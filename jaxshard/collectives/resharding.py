"""Moves a shard from one layout to another, by the routes that the compiler takes."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, PartitionSpec

from jaxshard.collectives.checks import device_count, dimension, manual_axes
from jaxshard.collectives.hops import take_hop
from jaxshard.collectives.rounds import AxisName, axes_of
from jaxshard.collectives.routes import route
from jaxshard.cost.hardware import PROFILES, Hardware, Machine
from jaxshard.errors import ShardingError
from jaxshard.ir.layout import Grid, Layout, spec_axes


def reshard(
    x: Any,
    source: PartitionSpec,
    target: PartitionSpec,
    *,
    shape: Sequence[int] | None = None,
    hardware: Hardware = PROFILES["h100"],
) -> jax.Array:
    """This device's shard under `target`, given its shard under `source`.

    Axes in a spec's `unreduced` hold parts of a sum. If a split does not divide, give the global `shape`;
    the last shards are then padded. `hardware` prices the routes.
    """
    x, sizes = jnp.asarray(x), manual_axes("reshard")
    grid = Grid.of(AbstractMesh(tuple(sizes.values()), tuple(sizes)))
    before, after = (_layout(spec, x, grid) for spec in (source, target))
    if shape is None:
        shape = [size * grid.count(axes) for size, axes in zip(x.shape, before.dims)]
        if not after.divides(tuple(shape), grid):
            raise ShardingError(
                f"reshard cannot split an array of shape {tuple(shape)} evenly as {target} on {sizes}. "
                f"Pad it, or pass shape={tuple(shape)} to get padded shards."
            )
    shape = tuple(shape)
    if len(shape) != x.ndim or before.local_shape(shape, grid) != x.shape:
        raise ShardingError(
            f"reshard got a shard of shape {x.shape}, which is not one of shape={shape} under {source} on "
            f"{sizes}. Give the shape of the whole array."
        )
    if (before.pending or after.pending) and not jnp.issubdtype(x.dtype, jnp.number):
        raise ShardingError(f"reshard cannot hold parts of a sum in {x.dtype}. Convert the shard to numbers.")
    for hop in route(shape, x.dtype.itemsize, before, after, Machine.of(hardware, grid)).hops:
        x = take_hop(x, hop, shape, grid)
    return x


def _layout(spec: Any, x: jax.Array, grid: Grid) -> Layout:
    entries = spec.partitions if isinstance(spec, PartitionSpec) else None
    if entries is None or len(entries) > x.ndim or PartitionSpec.UNCONSTRAINED in entries:
        raise ShardingError(
            f"reshard got {spec!r} for a shard of shape {x.shape}. Give a PartitionSpec of at most {x.ndim} "
            "entries, each None or mesh axes."
        )
    if named := (*(axis for entry in entries for axis in spec_axes(entry)), *spec.unreduced):
        device_count("reshard", named)
    pending = tuple(axis for axis in grid.names if axis in spec.unreduced)
    return Layout(Layout.from_spec(entries, x.ndim, grid).dims, pending)


def all_to_all(x: Any, axis_name: AxisName, split_dim: int, joined_dim: int) -> jax.Array:
    """Sends piece i of `split_dim` to rank i, and joins what arrives along `joined_dim`, in rank order."""
    x, devices = jnp.asarray(x), device_count("all_to_all", axis_name)
    split_dim = dimension("all_to_all", "split_dim", split_dim, x, devices)
    joined_dim = dimension("all_to_all", "joined_dim", joined_dim, x)
    return lax.all_to_all(x, axes_of(axis_name), split_dim, joined_dim, tiled=True)
