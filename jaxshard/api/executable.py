"""A plan as a jitted function, with its memory limit checked against XLA's own figure."""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import Mesh

from jaxshard.api import fitting, meshes
from jaxshard.api.planned import Planned
from jaxshard.backend.emit import emit
from jaxshard.schedule import tuned_for_xla
from jaxshard.schedule.donation import is_updated_in_part, written_in_place

# Without this, JAX 0.10's CPU compiler copies a whole array that is read beside its update.
_READS_BEFORE_WRITES = {"xla_cpu_copy_insertion_use_region_analysis": True}


class Executable:
    """`planned` gives way to a tighter plan if XLA needs more than the limit."""

    def __init__(self, planned: Planned) -> None:
        self.planned, self._jitted = planned, functools.lru_cache(maxsize=1)(_flat_jit)
        self._is_known_to_fit = not isinstance(planned.mesh, Mesh)  # nothing compiles without devices

    @property
    def fitted(self) -> Planned:
        """The plan that will run."""
        self._fit(lambda planned: self._jitted(planned).lower(*_structs(planned)))
        return self.planned

    @functools.cached_property
    def flat(self) -> Callable[..., Sequence[Any]]:
        """Takes placed arrays, donates those that results replace, and gives the results in order."""
        run, places = self._jitted(self.fitted), _places(self.planned)
        return run if places is None else lambda *arrays: operator.itemgetter(*places)(run(*arrays))

    @functools.cached_property
    def inlined(self) -> Callable[..., Sequence[Any]]:
        """For use inside another program, which decides where the arguments lie and who owns them."""
        return on_own_mesh(jax.jit(_function(self.planned)), self.planned.mesh)

    def lower(self) -> jax.stages.Lowered:
        """With the function's own arguments and results."""
        lowered = functools.cache(_lowered)
        self._fit(lowered)
        with meshes.outside_other_meshes(self.planned.mesh):
            return lowered(self.planned)

    def _fit(self, lower: Callable[[Planned], jax.stages.Lowered]) -> None:
        first = self.planned
        if not self._is_known_to_fit and (limit := first.task.options.limit_for(first.mesh)) is not None:
            with meshes.outside_other_meshes(first.mesh):  # JAX keeps each compilation for the first call
                self.planned = fitting.fitted(first, limit, lambda planned: lower(planned).compile())
            self._is_known_to_fit = True


def on_own_mesh(run: Callable[..., Any], mesh: Any) -> Callable[..., Any]:
    def call(*arrays: Any) -> Any:
        with meshes.outside_other_meshes(mesh):
            return run(*arrays)

    return call


def _function(planned: Planned) -> Callable[..., list[Any]]:
    schedule, machine = planned.compilation.schedule, planned.compilation.problem.machine
    schedule = tuned_for_xla(schedule, machine, _in_place(planned).values(), _is_on_cpu(planned))
    mapped, avals = emit(schedule, planned.mesh), planned.task.traced.closed.out_avals

    def run(*arrays: Any) -> list[Any]:
        return [_weakened(x) if aval.weak_type else x for x, aval in zip(mapped(*arrays), avals)]

    run.__name__ = planned.task.name
    return run


def _flat_jit(planned: Planned) -> Any:
    donated = sorted(_in_place(planned).values())
    return _jit(planned, None, in_shardings=tuple(planned.in_shardings), donate_argnums=donated)


def _lowered(planned: Planned) -> jax.stages.Lowered:
    structure, results = planned.task.structure, planned.task.traced.results
    args = list(structure.tree.fill(_structs(planned), keep_others=False))
    kwargs = args.pop() if structure.has_keywords else {}
    # jit takes no keywords beside `in_shardings`. The structs' own shardings then serve.
    pins = {} if kwargs else {"in_shardings": structure.tree.fill(planned.in_shardings, keep_others=False)}
    assemble, places = functools.partial(results.fill, keep_others=False), _places(planned)
    jitted = _jit(
        planned,
        None if places else assemble,
        donate_argnums=[key for key in structure.donated if isinstance(key, int)],
        donate_argnames=[key for key in structure.donated if isinstance(key, str)],
        **pins,
    )
    lowered = jitted.trace(*args, **kwargs).lower(lowering_platforms=_platforms(planned))
    if places:
        lowered.out_tree = jax.tree.structure(
            _Reordered(places, lambda xs: assemble([xs[i] for i in places]))
        )
    return lowered


def _jit(planned: Planned, assemble: Callable[[Sequence[Any]], Any] | None, **options: Any) -> Any:
    """Without `assemble`, the results come as a list in the order of `_places`."""
    run, places = _function(planned), _places(planned) or range(len(planned.out_shardings))
    pack = assemble or (
        lambda results: [results[i] for i in sorted(range(len(places)), key=places.__getitem__)]
    )

    def jitted(*args: Any, **kwargs: Any) -> Any:
        return pack(run(*jax.tree.leaves((args, kwargs))))

    jitted.__name__ = run.__name__
    if donated := _in_place(planned).values():
        options["keep_unused"] = True  # a donated argument that is never read still has a buffer to give
        if _is_on_cpu(planned) and is_updated_in_part(planned.compilation.schedule, donated):
            options["compiler_options"] = _READS_BEFORE_WRITES
    return jax.jit(jitted, out_shardings=pack(planned.out_shardings), **options)


def _places(planned: Planned) -> list[int] | None:
    """Where each result must stand to get its own argument's buffer; None if all do as they are.

    JAX gives the n-th donated buffer of one shape and dtype to the n-th result of that shape and dtype.
    """
    in_place, queues = _in_place(planned), defaultdict(list)
    for i, buffer in enumerate(planned.compilation.schedule.outputs):
        queues[buffer.shape, buffer.value.dtype].append(i)
    places = list(range(len(planned.out_shardings)))
    for queue in queues.values():
        for i, place in zip(sorted(queue, key=lambda i: in_place.get(i, math.inf)), queue):
            places[i] = place
    return None if places == sorted(places) else places


@jax.tree_util.register_pytree_node_class
class _Reordered:
    """The results of a compiled program, which `restore` puts in the function's own order and tree."""

    def __init__(self, leaves: Sequence[Any], restore: Callable[[Sequence[Any]], Any]) -> None:
        self.leaves, self.restore = leaves, restore

    def tree_flatten(self) -> tuple[Sequence[Any], Any]:
        return self.leaves, self.restore

    @staticmethod
    def tree_unflatten(restore: Callable[[Sequence[Any]], Any], leaves: Sequence[Any]) -> Any:
        return restore(leaves)


def _is_on_cpu(planned: Planned) -> bool:
    return isinstance(planned.mesh, Mesh) and planned.mesh.devices.flat[0].platform == "cpu"


def _in_place(planned: Planned) -> dict[int, int]:
    return written_in_place(planned.compilation.schedule, planned.compilation.problem.boundary)


def _structs(planned: Planned) -> list[jax.ShapeDtypeStruct]:
    return [
        jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)
        for aval, sharding in zip(planned.task.traced.closed.in_avals, planned.in_shardings)
    ]


def _weakened(x: Any) -> Any:
    return lax.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=True, sharding=None)


def _platforms(planned: Planned) -> tuple[str, ...] | None:
    """An abstract mesh has no platform, so a named chip decides."""
    if isinstance(planned.mesh, Mesh):
        return None
    chip = planned.task.options.hardware
    name = chip.lower() if isinstance(chip, str) else jax.default_backend()
    return ("tpu" if name.startswith("tpu") else "cpu" if name == "cpu" else "cuda",)
