"""Makes a call whose arguments are tracers: inside `jit`, `grad`, `vmap`, a loop or `parallelize`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxshard.api import jitting, meshes, pins
from jaxshard.api.arguments import Structure, Tree
from jaxshard.api.executable import Executable
from jaxshard.api.processes import compare_with_others
from jaxshard.api.tracing import Traced
from jaxshard.api.transforms import Flat, transformable
from jaxshard.driver.meshes import over_all_devices, same_places, with_auto_axes
from jaxshard.driver.options import Options
from jaxshard.ir.layout import spec_axes
from jaxshard.ir.offloading import is_on_host, names_host_memory, offload

type Parallelize = Callable[[Flat, Options], Flat]


def nested(executable: Executable, parallelize: Parallelize) -> Flat:
    """The split function, as one that JAX can transform. The outer program places and owns its arguments."""
    traced, options, mesh = executable.traced, executable.task.options, executable.mesh
    compare_with_others(executable.task, executable.compilation, [])
    split = meshes.outside_other_meshes(mesh)(jax.jit(jitting.function(traced, executable.compilation)))
    derived_options = _without_pins(options, mesh)
    return transformable(split, _alone(traced, options), lambda fn: parallelize(fn, derived_options))


def call_closure(traced: Traced, options: Options, arrays: Sequence[Any], parallelize: Parallelize) -> Any:
    """Calls a function that closes over traced values, by making those arguments."""
    mesh, _ = meshes.asked_for(options, [])
    if mesh is None and traced.axis is not None:
        mesh = over_all_devices((jax.device_count(),), [traced.axis])
    split = parallelize(_alone(traced, options), _without_pins(options, mesh))
    return traced.results.fill(split(*traced.outer_tracers, *arrays))


def call_inlined(fn: Flat, options: Options, arrays: Sequence[Any], structure: Structure) -> Any:
    """Inside another parallelized function, whose search then covers it. Its pins stand."""
    mesh = options.mesh or next((pin.mesh for pin in options.pins if isinstance(pin, NamedSharding)), None)
    mesh = mesh and with_auto_axes(mesh)
    given = _pinned(arrays, pins.of_arguments(options, structure), mesh)
    args, kwargs = structure.arguments(structure.tree.fill(given))
    results, tree = Tree.of(fn(*args, **kwargs))
    return tree.fill(_pinned(results, pins.of_results(options, tree), mesh))


def with_explicit_results(call: Flat, mesh: Any, shardings: Sequence[NamedSharding]) -> Flat:
    """Runs `call` with Auto axes, where the types of a function and of its derivative need not agree."""
    explicit = {name for name, kind in zip(mesh.axis_names, mesh.axis_types) if kind is AxisType.Explicit}

    def typed(sharding: NamedSharding) -> NamedSharding:
        spec = sharding.spec if same_places(sharding.mesh, mesh) else ()
        kept = (tuple(axis for axis in spec_axes(entry) if axis in explicit) or None for entry in spec)
        return NamedSharding(mesh.abstract_mesh, PartitionSpec(*kept))

    return jax.sharding.auto_axes(lambda *xs: list(call(*xs)), out_sharding=list(map(typed, shardings)))


def _without_pins(options: Options, mesh: Any) -> Options:
    hardware = options.hardware or (options.plan and options.plan.hardware)
    return dataclasses.replace(
        options, mesh=mesh, in_shardings=None, out_shardings=None, plan=None, hardware=hardware
    )


def _pinned(values: Sequence[Any], pins: Sequence[Any], mesh: Any = None) -> list[Any]:
    def constrained(x: Any, pin: Any) -> Any:
        if isinstance(pin, NamedSharding) and names_host_memory(pin) != is_on_host(jax.typeof(x)):
            (x,) = offload(x, to_host=names_host_memory(pin))
        spec = getattr(pin, "spec", pin)
        return lax.with_sharding_constraint(x, NamedSharding(mesh, spec) if mesh else spec)

    return [x if pin is None else constrained(x, pin) for x, pin in zip(values, pins)]


def _alone(traced: Traced, options: Options) -> Flat:
    """Takes the traced values that it closed over, then its arguments. Pins go with it, as constraints."""
    in_pins, out_pins = pins.of_call(options, traced.structure, traced.results)
    closed, count = traced.closed, len(traced.outer_tracers)

    def alone(*values: Any) -> list[Any]:
        outer = iter(values[:count])
        consts = [next(outer) if isinstance(c, jax.core.Tracer) else c for c in closed.consts]
        return _pinned(jax.core.eval_jaxpr(closed.jaxpr, consts, *_pinned(values[count:], in_pins)), out_pins)

    alone.__name__ = traced.name
    return alone
