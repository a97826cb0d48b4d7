"""Chooses the mesh, or the meshes to try."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding

from jaxshard.errors import ShardingError
from jaxshard.ir.layout import spec_axes

NO_MESH = AbstractMesh((), ())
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
    if concrete.abstract_mesh == abstract:
        return concrete
    return concrete.update(axis_types=abstract.axis_types) if same_places(concrete, abstract) else abstract


def demanded_mesh(given: Any, pins: Sequence[Any], arrivals: Sequence[Any], planned: Any) -> Any:
    """The mesh from the option, the context, the pins or a given plan; None if they leave it open."""
    context = context_mesh()
    if context is not None and (given is None or same_places(given, context)):
        return context
    named = [pin.mesh for pin in pins if isinstance(pin, NamedSharding)]
    if (mesh := next((mesh for mesh in (given, *named, planned) if mesh is not None), None)) is not None:
        if isinstance(mesh, AbstractMesh):  # arguments on such a mesh lend it their devices
            held = (s.mesh for s in arrivals if isinstance(getattr(s, "mesh", None), Mesh))
            mesh = next((other for other in held if same_places(other, mesh)), mesh)
        if mesh is planned and isinstance(mesh, AbstractMesh) and mesh.size == jax.device_count():
            return over_all_devices(tuple(mesh.shape.values()), mesh.axis_names)
        return with_auto_axes(mesh)
    axes = list(dict.fromkeys(axis for pin in pins for entry in pin for axis in spec_axes(entry)))
    if axes and (mesh := mesh_of_arguments(arrivals)) is not None and set(axes) <= set(mesh.shape):
        return mesh
    if len(axes) > 1:
        raise ShardingError(f"The pins name the axes {axes}. More than one needs a `mesh` with their sizes.")
    return over_all_devices((jax.device_count(),), axes) if axes else None


def mesh_of_arguments(arrivals: Sequence[Any]) -> Any:
    """The mesh of the first argument that is split over all devices, if any is."""
    split = (s.mesh for s in arrivals if isinstance(s, NamedSharding) and any(s.spec))
    return next((with_auto_axes(mesh) for mesh in split if mesh.size >= jax.device_count()), None)


def mesh_of_tracers(arrays: Sequence[Any]) -> AbstractMesh | None:
    """A traced argument's type tells its mesh, but not its devices. JAX will run the call on those."""
    found = (jax.typeof(x).sharding.mesh for x in arrays if isinstance(x, jax.core.Tracer))
    return next((mesh for mesh in found if mesh.size > 1), None)


def same_places(a: Any, b: Any) -> bool:
    if list(a.shape.items()) != list(b.shape.items()):
        return False
    return not (isinstance(a, Mesh) and isinstance(b, Mesh)) or a == b or (a.devices == b.devices).all()


def outside_other_meshes(mesh: Any) -> contextlib.AbstractContextManager[Any]:
    """Sets aside a context mesh other than `mesh`."""
    context = context_mesh()
    if context in (None, mesh):
        return contextlib.nullcontext()
    return jax.set_mesh(None) if isinstance(context, Mesh) else jax.sharding.use_abstract_mesh(NO_MESH)


def with_auto_axes(mesh: Any) -> Any:
    return mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))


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
