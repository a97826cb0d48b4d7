"""Finds the mesh that a call asks for: by its options, its context or its arguments."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding

from jaxshard.driver.meshes import over_all_devices, same_places, with_auto_axes
from jaxshard.driver.options import Options
from jaxshard.errors import ShardingError
from jaxshard.ir.layout import spec_axes
from jaxshard.ir.program import Program
from jaxshard.rules.pins import given_shardings

NO_MESH = AbstractMesh((), ())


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


def asked_for(options: Options, arrivals: Sequence[Any], held: Any = None) -> tuple[Any, bool]:
    """The mesh, if there is one, and whether it is demanded. `held` stands in for that of the arguments."""
    held = held or _mesh_of_arguments(arrivals)
    demanded = _demanded_mesh(options, arrivals, held)
    return demanded or held, demanded is not None


def _demanded_mesh(options: Options, arrivals: Sequence[Any], held: Any) -> Any:
    """The mesh from the option, the context, the pins or a given plan; None if they leave it open."""
    given, pins, planned = options.mesh, options.pins, options.plan and options.plan.mesh
    context = context_mesh()
    if context is not None and (given is None or same_places(given, context)):
        return context
    named = [pin.mesh for pin in pins if isinstance(pin, NamedSharding)]
    if (mesh := next((mesh for mesh in (given, *named, planned) if mesh is not None), None)) is not None:
        if isinstance(mesh, AbstractMesh):  # arguments on such a mesh lend it their devices
            lent = (s.mesh for s in arrivals if isinstance(getattr(s, "mesh", None), Mesh))
            mesh = next((other for other in lent if same_places(other, mesh)), mesh)
        if mesh is planned and isinstance(mesh, AbstractMesh) and mesh.size == jax.device_count():
            return over_all_devices(tuple(mesh.shape.values()), mesh.axis_names)
        return with_auto_axes(mesh)
    axes = list(dict.fromkeys(axis for pin in pins for entry in pin for axis in spec_axes(entry)))
    if axes and held is not None and set(axes) <= set(held.shape):
        return held
    if len(axes) > 1:
        raise ShardingError(f"The pins name the axes {axes}. More than one needs a `mesh` with their sizes.")
    return over_all_devices((jax.device_count(),), axes) if axes else None


def of_inner_pins(program: Program, axis: str | None, of_arguments: Any) -> Any:
    """The mesh that the function itself names, or whose one `axis` it names; else that of the arguments."""
    for pin in (pin for op in program.walk() for pin in given_shardings(op)):
        if isinstance(getattr(pin, "mesh", None), Mesh):
            return with_auto_axes(pin.mesh)
    if axis is None or (of_arguments and of_arguments.axis_names == (axis,)):
        return of_arguments and with_auto_axes(of_arguments)
    return over_all_devices((jax.device_count(),), [axis])


def _mesh_of_arguments(arrivals: Sequence[Any]) -> Any:
    """The mesh of the first argument that is split over all devices, if any is."""
    split = (s.mesh for s in arrivals if isinstance(s, NamedSharding) and any(s.spec))
    return next((with_auto_axes(mesh) for mesh in split if mesh.size >= jax.device_count()), None)


def mesh_of_tracers(arrays: Sequence[Any]) -> AbstractMesh | None:
    """A traced argument's type tells its mesh, but not its devices. JAX will run the call on those."""
    found = (jax.typeof(x).sharding.mesh for x in arrays if isinstance(x, jax.core.Tracer))
    return next((mesh for mesh in found if mesh.size > 1), None)


@contextlib.contextmanager
def outside_other_meshes(mesh: Any) -> Iterator[None]:
    """Sets aside a context mesh other than `mesh`."""
    if (context := context_mesh()) in (None, mesh):
        yield
    else:
        with jax.set_mesh(None) if isinstance(context, Mesh) else jax.sharding.use_abstract_mesh(NO_MESH):
            yield
