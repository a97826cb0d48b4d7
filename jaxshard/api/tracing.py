"""Traces the user's function on one device's shapes, and refuses what a cached program would get wrong."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.extend import core
from jax.sharding import AbstractMesh, NamedSharding

from jaxshard import jax_internals
from jaxshard.api import pins, state
from jaxshard.api.arguments import Structure, Tree, is_array, result_name
from jaxshard.api.meshes import NO_MESH
from jaxshard.driver.meshes import with_auto_axes
from jaxshard.driver.options import Options
from jaxshard.driver.progress import without_cycle_collection
from jaxshard.driver.task import Task
from jaxshard.errors import ShardingError
from jaxshard.ir.builder import Builder
from jaxshard.ir.offloading import in_memory, names_host_memory
from jaxshard.ir.program import Program
from jaxshard.ir.source import Source
from jaxshard.ir.tracing import to_jaxpr, to_program
from jaxshard.rewrites import simplify

# Whether `parallelize` is tracing a function. It is in jit's cache key, since inner calls are then inlined.
IS_TRACING = jax.make_user_context(default_value=False)


@dataclass(frozen=True, eq=False)
class Traced:
    """A jaxpr of flat arrays, and the trees that they come from and go back into."""

    name: str
    structure: Structure
    closed: Any
    results: Tree
    axis: str | None = None  # the one that bare specs inside the function name, where they choose the mesh
    goes_by_types: bool = False  # whether arguments with other Explicit axes could give another program

    @property
    def outer_tracers(self) -> list[Any]:
        """Values of an enclosing transformation that the function closes over."""
        return [const for const in self.closed.consts if isinstance(const, jax.core.Tracer)]

    def result_paths(self) -> list[str]:
        return list(map(result_name, self.results.key_paths()))

    @without_cycle_collection()
    def task(self, options: Options) -> Task:
        paths, donated = (self.structure.paths(), self.result_paths()), self.structure.donated_arrays()
        in_pins, out_pins = pins.of_call(options, self.structure, self.results)
        program, row_updates = simplify(_in_pinned_memory(to_program(self.closed), out_pins))
        pairing = state.pair(program, self.structure.tree, self.results, donated)
        return Task(self.name, options, program, row_updates, *paths, in_pins, out_pins, donated, *pairing)


def trace_call(
    fn: Callable[..., Any],
    structure: Structure,
    structs: Sequence[Any],
    mesh: Any,
    is_demanded: bool,
    arrays: Sequence[Any] = (),
) -> Traced:
    """With Auto axes, unless the function needs the Explicit ones that `jax.jit` would give it."""
    _refuse_objects(structure.tree, structure.name_of, "Name it in static_argnames if it never changes")
    context = jax.sharding.get_abstract_mesh()
    types = [jax.typeof(array).sharding for array in arrays]
    is_explicit = any(each.explicit_axes for each in (context, *(sharding.mesh for sharding in types)))

    def as_under_jit() -> Traced:
        typed = [struct.update(sharding=sharding) for struct, sharding in zip(structs, types)]
        found = _trace_under(fn, structure, typed or structs, context)
        return Traced(name_of_function(fn), structure, *found, goes_by_types=True)

    try:
        traced = _with_auto_axes(fn, structure, structs, mesh, is_demanded)
    except ShardingError:
        raise
    except Exception as error:
        if not (is_explicit or jax_internals.is_from_shard_map(error)):
            raise
        return as_under_jit()
    if not _has_shard_map(traced.closed):
        return traced
    if is_explicit:  # its specs may come from a type, and they decide what a collective adds up
        with contextlib.suppress(Exception):  # then jit does not take the function, and types mean nothing
            return as_under_jit()
    return replace(traced, goes_by_types=True)


def _has_shard_map(jaxpr: Any) -> bool:
    names = (eqn.primitive.name for eqn in jaxpr.eqns)
    return "shard_map" in names or any(map(_has_shard_map, set(core.subjaxprs(jaxpr))))


def _with_auto_axes(
    fn: Callable[..., Any], structure: Structure, structs: Sequence[Any], mesh: Any, is_demanded: bool
) -> Traced:
    """Unless `mesh` is demanded, bare specs in the function may name one axis that it lacks."""
    axis = None
    while True:
        try:
            return Traced(
                name_of_function(fn), structure, *_trace_under(fn, structure, structs, _auto(mesh)), axis
            )
        except (RuntimeError, ValueError) as error:
            # JAX wants a mesh for a bare spec, and names the axis that it lacks only when there is some mesh.
            if mesh is None and jax_internals.lacks_mesh(error):
                mesh = AbstractMesh((1,), ("",))
            elif (unknown := jax_internals.unknown_axis(error)) is None:
                raise
            elif axis is None and not is_demanded:
                axis, mesh = unknown, AbstractMesh((jax.device_count(),), (unknown,))
            else:
                raise ShardingError(
                    f"A pin names the axis {unknown!r}, but the mesh has {list(mesh.shape)}. Use its axes."
                    if is_demanded
                    else f"Pins in the function name the axes {axis!r} and {unknown!r}, which needs a `mesh`."
                ) from error


def _auto(mesh: Any) -> AbstractMesh:
    return NO_MESH if mesh is None else with_auto_axes(mesh.abstract_mesh)


def _in_pinned_memory(program: Program, out_pins: Sequence[Any]) -> Program:
    builder, results = Builder(), list(program.outputs)
    for i, pin in enumerate(out_pins):
        if isinstance(pin, NamedSharding):
            results[i] = in_memory(builder, Source(), results[i], names_host_memory(pin))
    return Program(program.inputs, (*program.ops, *builder.ops), tuple(results))


def _trace_under(
    fn: Callable[..., Any], structure: Structure, structs: Sequence[Any], abstract: AbstractMesh
) -> tuple[Any, Tree]:
    trees = []

    def flat(*arrays: Any) -> list[Any]:
        dynamic = structure.tree.fill(arrays)
        args, kwargs = structure.arguments(dynamic)
        with IS_TRACING(True):
            returned = fn(*args, **kwargs)
        _refuse_mutation(dynamic, arrays, returned, structure)
        results, tree = Tree.of(returned)
        _refuse_objects(tree, result_name, "Return its arrays")
        trees.append(tree)
        return results

    # JAX lets a context mesh of one size give way to another only through the empty one.
    with jax.sharding.use_abstract_mesh(NO_MESH), jax.sharding.use_abstract_mesh(abstract):
        try:
            return to_jaxpr(flat, *structs), trees[-1]
        except jax.errors.JAXTypeError as error:
            error.args = (jax_internals.in_users_terms(error, name_of_function(fn), structure.paths()),)
            raise


def name_of_function(fn: Callable[..., Any]) -> str:
    return getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__)


def _refuse_objects(tree: Tree, name_of: Callable[[Any], str], way_out: str) -> None:
    """An object that is compared by identity could change, and the cached program would not."""
    for position, leaf in tree.others:
        if isinstance(leaf, jax.Ref):
            raise ShardingError(
                f"{name_of(tree.path_of(position))} is a Ref, which is not an array. Pass arrays in and "
                "return the new ones; donate them to update in place."
            )
        is_function = hasattr(leaf, "__name__") or isinstance(leaf, functools.partial)
        goes_by_identity = type(leaf).__hash__ in (object.__hash__, None) and not is_function
        if goes_by_identity and object.__getstate__(leaf) is not None:  # attributes, in a dict or in slots
            raise ShardingError(
                f"{name_of(tree.path_of(position))} is a {type(leaf).__name__}, which is neither an array "
                f"nor a pytree. {way_out}, or register its class with jax.tree_util."
            )


def _refuse_mutation(dynamic: Any, arrays: Sequence[Any], returned: Any, structure: Structure) -> None:
    """The function works on copies of the containers, so a value written into one is lost unless returned."""
    if [id(leaf) for leaf in jax.tree.leaves(dynamic) if is_array(leaf)] == list(map(id, arrays)):
        return
    given = dict(zip(structure.tree.key_paths(), arrays))
    handed_back = {(path[-1:], id(leaf)) for path, leaf in jax.tree.leaves_with_path(returned)}
    for path, leaf in jax.tree.leaves_with_path(dynamic):
        if is_array(leaf) and leaf is not given.get(path) and (path[-1:], id(leaf)) not in handed_back:
            raise ShardingError(
                f"The function changes {structure.name_of(path)} in place, and the caller would never see "
                "it. Return the whole argument, or change a copy. With Flax NNX, use nnx.split and nnx.merge."
            )
