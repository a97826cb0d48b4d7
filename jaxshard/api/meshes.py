"""Chooses the mesh, or the meshes to try."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jaxshard.api.tracing import auto_axes
from jaxshard.errors import ShardingError
from jaxshard.layout import spec_axes

_AXIS_NAMES = ("x", "y", "z")


def context_mesh() -> Any:
    """The mesh of `jax.set_mesh`, if any. Inside a trace only its abstract form can be had."""
    abstract = jax.sharding.get_abstract_mesh()
    if abstract.empty:
        return None
    if AxisType.Manual in abstract.axis_types:
        raise ShardingError(
            "A parallelized function cannot run inside a shard_map. Call the plain function there."
        )
    try:
        concrete = jax.sharding.get_mesh()
    except ValueError:
        return abstract
    return abstract if concrete.empty else concrete


def known_mesh(given: Any, pins: Sequence[Any], arrivals: Sequence[Any]) -> Any:
    """The mesh from the option, the context, the pins or the arguments; None if it is left to the search."""
    context = context_mesh()
    if given is not None:
        return context if context is not None and _same_places(given, context) else with_auto_axes(given)
    if context is not None:
        return context
    for pin in pins:
        if isinstance(pin, NamedSharding):
            return with_auto_axes(pin.mesh)
    named = list(dict.fromkeys(axis for pin in pins for entry in pin for axis in spec_axes(entry)))
    for sharding in arrivals:
        is_split = (
            isinstance(sharding, NamedSharding) and sharding.spec != PartitionSpec() and any(sharding.spec)
        )
        if is_split and sharding.mesh.size >= jax.device_count() and set(named) <= set(sharding.mesh.shape):
            return with_auto_axes(sharding.mesh)
    if len(named) > 1:
        raise ShardingError(
            f"The pins name the axes {named}. More than one needs a `mesh` that gives their sizes."
        )
    return over_all_devices((jax.device_count(),), named) if named else None


def _same_places(a: Any, b: Any) -> bool:
    are_concrete = isinstance(a, Mesh) and isinstance(b, Mesh)
    return list(a.shape.items()) == list(b.shape.items()) and (
        not are_concrete or (a.devices == b.devices).all()
    )


def with_auto_axes(mesh: Any) -> Any:
    if isinstance(mesh, AbstractMesh):
        return auto_axes(mesh)
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def over_all_devices(shape: Sequence[int], names: Sequence[str] = _AXIS_NAMES) -> Mesh:
    """Every shape has the same device order, so results on one work with results on another."""
    devices = jax.devices()
    is_one_slice = len({getattr(device, "slice_index", 0) for device in devices}) == 1
    ordered = mesh_utils.create_device_mesh((len(devices),)) if is_one_slice else np.array(devices)
    return Mesh(ordered.reshape(shape), tuple(names[: len(shape)]), (AxisType.Auto,) * len(shape))


def finer_shapes(shape: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """The shapes with one more axis, made by cutting the first in two."""
    if len(shape) < len(_AXIS_NAMES):
        for minor in range(2, math.isqrt(shape[0]) + 1):
            if shape[0] % minor == 0:
                yield (shape[0] // minor, minor, *shape[1:])
