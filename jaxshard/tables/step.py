"""The function that `parallelize` gives: a `Parallelized` whose arguments may hold tables."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxshard.api import meshes, placing
from jaxshard.api.arguments import Structure, arrivals_of, structs_of
from jaxshard.api.parallelized import Parallelized
from jaxshard.api.tracing import trace_call
from jaxshard.errors import ShardingError
from jaxshard.jax_internals import trace_context
from jaxshard.plan import Plan
from jaxshard.tables.compile.analysis import analyse, table_paths
from jaxshard.tables.runner import Runner
from jaxshard.tables.runtime import siblings
from jaxshard.tables.runtime.handle import Handle
from jaxshard.tables.runtime.prefetch import END, Lookahead
from jaxshard.tables.table import handles_in


class WithTables(Parallelized):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._handles: dict[Hashable, dict[int, Handle]] = {}
        self._runners: dict[Hashable, Runner] = {}
        self._lookaheads: list[Lookahead] = []

    def prefetch[Batch](self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yields the batches. A call that is given one of them fetches the next one's rows while it runs."""
        self._lookaheads.append(lookahead := Lookahead(batches))
        try:
            while (batch := lookahead.advance()) is not END:
                yield batch
        finally:
            self._lookaheads.remove(lookahead)

    def _call(self, arrays: list[Any], structure: Structure, *rest: Any) -> Any:
        if (runner := self._runner(arrays, structure)) is None:
            return super()._call(arrays, structure, *rest)
        return runner(arrays, list(self._lookaheads))

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """The plan for these arguments, which may be `ShapeDtypeStruct`s. Nothing is compiled."""
        arrays, structure = self._bind(args, kwargs)
        runner = self._runner(arrays, structure)
        return super().plan(*args, **kwargs) if runner is None else runner.plan(arrays)

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """The split program, with the function's own arguments and results."""
        structure = self._bind(args, kwargs)[1]
        if handles := handles_in(structure.tree):
            raise ShardingError(
                f"{table_paths(structure)[min(handles)]} is a Table, whose rows the host fetches before each "
                "call, so this step is not one program. See it with plan(), or lower it with an array there."
            )
        return super().lower(*args, **kwargs)

    def _copies(self, arrays: Sequence[Any], structure: Structure) -> list[Any]:
        if (runner := self._runner(arrays, structure)) is None:
            return super()._copies(arrays, structure)
        copies = list(arrays)
        for i, sharding in enumerate(jax.tree.leaves(runner.plan(arrays).in_shardings)):
            if i in runner.shortening.sources and not isinstance(arrays[i], jax.Array):
                copies[i] = np.array(arrays[i])
            elif i not in runner.roles.handles:
                copies[i] = placing.copied(arrays[i], sharding)
        return copies

    def _check(self, arrays: list[Any], structure: Structure, tolerance: float | None) -> None:
        if (runner := self._runner(arrays, structure)) is None:
            return super()._check(arrays, structure, tolerance)
        return runner.check(arrays, tolerance)

    def _runner(self, arrays: Sequence[Any], structure: Structure) -> Runner | None:
        if (handles := self._handles.get(structure.tree)) is None:
            handles = self._handles[structure.tree] = handles_in(structure.tree)
        if not handles:
            return None
        if any(isinstance(array, jax.core.Tracer) for array in arrays):
            raise ShardingError(
                f"{self._name} takes a Table, whose rows the host fetches before each call, so it cannot run "
                "under jit, grad, vmap or scan. Move those inside the function."
            )
        structs = structs_of(arrays, structure)
        wide = tuple(i for i, (x, struct) in enumerate(zip(arrays, structs)) if _is_wide(x, struct))
        key = trace_context(), structure, structs, wide, meshes.context_mesh()
        if key not in self._runners:
            self._runners[key] = self._new_runner(arrays, structure, handles, wide)
        return self._runners[key]

    def _new_runner(
        self, arrays: Sequence[Any], structure: Structure, handles: Mapping[int, Handle], wide: Sequence[int]
    ) -> Runner:
        structs, paths, options = list(structs_of(arrays, structure)), table_paths(structure), self._options
        for i, handle in handles.items():
            siblings.check_shape(structs[i], handle.cache_height, paths[i])
            structs[i] = jax.ShapeDtypeStruct((handle.height, *structs[i].shape[1:]), structs[i].dtype)
        arrivals = arrivals_of([x for i, x in enumerate(arrays) if i not in handles])
        mesh, is_demanded = meshes.asked_for(options, arrivals)
        traced = trace_call(self._fn, structure, structs, mesh, is_demanded)
        if traced.axis is not None:
            mesh = meshes.over_all_devices((jax.device_count(),), [traced.axis])
        mesh = mesh or meshes.with_auto_axes(handles[min(handles)].cache.sharding.mesh)
        return Runner(self._name, *analyse(traced, structure, handles, wide), options, mesh)


def _is_wide(array: Any, struct: jax.ShapeDtypeStruct) -> bool:
    is_on_host = isinstance(array, np.ndarray | np.generic | int)
    return is_on_host and struct.dtype.kind in "iu" and np.asarray(array).dtype != struct.dtype
