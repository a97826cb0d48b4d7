"""Tables as a kind of argument: a call that holds one goes to a `Runner`, one for each set of shapes."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxshard.api import meshes
from jaxshard.api.arguments import Structure, arrivals_of, structs_of
from jaxshard.api.tracing import name_of_function, trace_call
from jaxshard.driver.meshes import with_auto_axes
from jaxshard.driver.options import Options
from jaxshard.errors import ShardingError
from jaxshard.ir.tracing import to_program
from jaxshard.jax_internals import trace_context
from jaxshard.tables.compile.analysis import analyse, table_paths
from jaxshard.tables.runner import Runner
from jaxshard.tables.runtime import siblings
from jaxshard.tables.runtime.handle import Handle
from jaxshard.tables.runtime.prefetch import Lookahead, looking_ahead
from jaxshard.tables.table import handles_in


class Tables:
    def __init__(self, fn: Callable[..., Any], options: Options) -> None:
        self._fn, self._name, self._options = fn, name_of_function(fn), options
        self._runners: dict[Hashable, Runner] = {}
        self._lookaheads: list[Lookahead] = []

    def cache_clear(self) -> None:
        self._runners.clear()

    def prefetch[Batch](self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for lookahead in looking_ahead(batches):
            self._lookaheads.append(lookahead)
            try:
                yield lookahead.batch
            finally:
                self._lookaheads.remove(lookahead)

    def runner(self, arrays: Sequence[Any], structure: Structure) -> Runner | None:
        if not (handles := handles_in(structure.tree)):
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
        program = to_program(traced.closed)
        if not is_demanded:
            mesh = meshes.of_inner_pins(program, traced.axis, mesh)
        mesh = mesh or with_auto_axes(handles[min(handles)].cache.sharding.mesh)
        roles, shortening = analyse(traced, program, handles, wide)
        return Runner(self._name, roles, shortening, options, mesh, self._lookaheads)


def _is_wide(array: Any, struct: jax.ShapeDtypeStruct) -> bool:
    is_on_host = isinstance(array, np.ndarray | np.generic | int)
    return is_on_host and struct.dtype.kind in "iu" and np.asarray(array).dtype != struct.dtype
