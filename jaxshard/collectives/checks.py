"""Checks the arguments of the public routines while they are traced."""

import math
from typing import Any

import jax

from jaxshard.collectives.rounds import axes_of
from jaxshard.errors import ShardingError
from jaxshard.units import is_whole_number


def manual_axes(routine: str) -> dict[str, int]:
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.manual_axes:
        raise ShardingError(f"{routine} works on one device's shard. Call it inside jax.shard_map.")
    return {axis: size for axis, size in mesh.shape.items() if axis in mesh.manual_axes}


def device_count(routine: str, axis_name: Any) -> int:
    axes, sizes = axes_of(axis_name), manual_axes(routine)
    if not axes or any(axis not in list(sizes) for axis in axes) or len(set(axes)) < len(axes):
        raise ShardingError(
            f"{routine} got the axes {axis_name!r}. "
            f"Name one or more of the shard_map's {list(sizes)}, each once."
        )
    return math.prod(sizes[axis] for axis in axes)


def dimension(routine: str, name: str, dim: Any, x: Any, parts: int = 1) -> int:
    """`dim` counted from the front. It must cut into `parts` equal pieces."""
    if not is_whole_number(dim) or not -x.ndim <= dim < x.ndim:
        raise ShardingError(
            f"{routine} got {name}={dim!r} for a shard of shape {x.shape}. "
            f"Give a dimension from {-x.ndim} to {x.ndim - 1}."
        )
    if x.shape[dim] % parts:
        raise ShardingError(
            f"{routine} cannot cut dimension {dim} of a shard of shape {x.shape} into {parts} equal pieces. "
            f"Pad it to {-(-x.shape[dim] // parts) * parts}."
        )
    return int(dim) % x.ndim
