"""A compilation with the function's own arguments and results: it runs, lowers, places and checks."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.sharding import Mesh

from jaxshard import jax_internals
from jaxshard.api import checking, jitting, meshes, placing
from jaxshard.api.arguments import Tree, arrivals_of, refuse_structs
from jaxshard.api.processes import compare_with_others
from jaxshard.api.tracing import Traced
from jaxshard.driver import fitting
from jaxshard.driver.describe import describe
from jaxshard.driver.pipeline import Compilation
from jaxshard.driver.task import Task
from jaxshard.errors import ShardingError
from jaxshard.ir.layout import Layout
from jaxshard.plan import Plan


@dataclass(eq=False)
class Executable:
    """`compilation` gives way to a tighter one if XLA needs more memory than the limit."""

    traced: Traced
    task: Task
    compilation: Compilation
    arrived: frozenset[int]  # the arguments that are taken as they arrive
    former_inputs: tuple[Layout, ...] = ()  # of the compilation that gave way, by which users may have placed

    def __post_init__(self) -> None:
        self.mesh = self.compilation.mesh
        self._jitted = functools.lru_cache(maxsize=1)(functools.partial(jitting.jitted, self.traced))
        self._described = functools.lru_cache(maxsize=1)(self._describe)

    def suits(self, arrivals: Sequence[Any]) -> bool:
        """Whether this is the plan for arguments that arrive so, or the one that placed them so."""
        arriving, inputs = self.task.arriving(self.mesh, arrivals), self.compilation.decisions.inputs
        is_known = lambda i: arriving[i] in (inputs[i], *self.former_inputs[i : i + 1])
        is_given = self.task.options.plan is not None
        return is_given or (self.arrived <= arriving.keys() and all(map(is_known, arriving)))

    def holds_state(self, arrivals: Sequence[Any]) -> bool:
        """Whether an argument that a result replaces lies on this mesh."""
        return any(getattr(arrivals[i], "mesh", None) == self.mesh for i in self.task.successors.values())

    def plan(self, arrays: Sequence[Any]) -> Plan:
        """Marks the split arguments whose layout the plan cannot take, such as one of another mesh."""
        plan, arrivals = self._described(self.compilation), arrivals_of(arrays)
        arriving, leaves = self.task.arriving(self.mesh, arrivals), list(plan.arguments)
        for i, sharding in self.task.unmovable(arrivals).items():
            if not sharding.is_fully_replicated and arriving.get(i) != self.compilation.decisions.inputs[i]:
                leaves[i] = replace(leaves[i], note="moved before each call")
        return plan if tuple(leaves) == plan.arguments else replace(plan, arguments=tuple(leaves))

    def lower(self) -> jax.stages.Lowered:
        lowered, structure = self._lowered(self._fitted), self.traced.structure
        args = list(structure.tree.fill(jax.tree.leaves(lowered.args_info), keep_others=False))
        kwargs = args.pop() if structure.has_keywords else {}
        results = jax.tree.structure(self.traced.results.fill(lowered.out_info, keep_others=False))
        jax_internals.give_trees(lowered, (tuple(args), kwargs), results, jitting.places(self.compilation))
        return lowered

    def place(self, arrays: Sequence[Any]) -> list[Any]:
        return list(map(placing.copied, arrays, self._ready_for(arrays).in_shardings))

    def check(self, arrays: Sequence[Any], tolerance: float | None) -> None:
        copies = self.place(arrays)
        got = Tree.of(self.call_for(copies)(copies))[0]
        with jax.set_mesh(self.mesh if self.traced.goes_by_types else None):  # its devices, for a shard_map
            checking.check(got, self.traced, self.task.program, arrays, tolerance)

    def call_for(self, arrays: Sequence[Any]) -> Callable[[list[Any]], Any]:
        """All that a call has left to do, if its arguments are of the same kinds as these."""
        compilation = self._ready_for(arrays)
        compare_with_others(self.task, compilation, arrays)
        run, places = self._jitted(compilation), jitting.places(compilation)
        if meshes.context_mesh() not in (None, self.mesh):
            run = meshes.outside_other_meshes(self.mesh)(run)
        shardings, paths, fill = compilation.in_shardings, self.task.paths, self.traced.results.fill
        donated = [i for i in sorted(self.task.donated) if isinstance(arrays[i], jax.Array)]
        misplaced = [i for i, wanted in enumerate(shardings) if not placing.is_in_place(arrays[i], wanted)]
        # A moved array may share one device's buffer with another argument. Donating that would fail on that
        # device alone, and leave the others waiting for it.
        to_copy, to_move = sorted({*misplaced} & {*donated}), sorted({*misplaced} - {*donated})

        def call(arrays: list[Any]) -> Any:
            for i in donated:  # JAX's own error names no argument
                if arrays[i].is_deleted():
                    raise RuntimeError(
                        f"{paths[i]} has been deleted. If an earlier call consumed it, pass its result."
                    )
            if to_move:
                moved = placing.moved([arrays[i] for i in to_move], [shardings[i] for i in to_move])
                for i, array in zip(to_move, moved):
                    arrays[i] = array
            for i in to_copy:
                arrays[i] = placing.copied(arrays[i], shardings[i])
            results = run(*arrays)
            return fill(map(results.__getitem__, places) if places else results)

        return call

    def _ready_for(self, arrays: Sequence[Any]) -> Compilation:
        refuse_structs(arrays, self.traced.structure)
        if not isinstance(self.mesh, Mesh):
            raise ShardingError(
                f"The mesh {dict(self.mesh.shape)} has no devices here ({jax.device_count()} are attached), "
                "so it can only plan and lower. To run, pass a Mesh."
            )
        return self._fitted

    @functools.cached_property
    def _fitted(self) -> Compilation:
        """JAX keeps what is compiled here for the first call. Nothing compiles without devices."""
        if isinstance(self.mesh, Mesh):
            first = self.compilation
            self.compilation = fitting.fitted(self.task, first, lambda found: self._lowered(found).compile())
            self.former_inputs = self.former_inputs or first.decisions.inputs
        return self.compilation

    def _lowered(self, compilation: Compilation) -> jax.stages.Lowered:
        structs = [
            jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)
            for aval, sharding in zip(self.traced.closed.in_avals, compilation.in_shardings)
        ]
        platforms = None if isinstance(self.mesh, Mesh) else (self.task.options.platform,)
        with meshes.outside_other_meshes(self.mesh):
            return self._jitted(compilation).trace(*structs).lower(lowering_platforms=platforms)

    def _describe(self, compilation: Compilation) -> Plan:
        in_shardings = self.traced.structure.tree.fill(compilation.in_shardings, keep_others=False)
        out_shardings = self.traced.results.fill(compilation.out_shardings, keep_others=False)
        return describe(self.task, compilation, self.arrived, in_shardings, out_shardings)
