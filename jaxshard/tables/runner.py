"""Runs a step that takes tables, at one set of shapes.

A call works out the batch's ids, brings their rows onto the devices, and launches the split program. While
that runs, the host writes back the rows that made room, and fetches those of the next batch.
"""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any, Never

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxshard.api.arguments import Tree, structs_of
from jaxshard.api.parallelized import Parallelized
from jaxshard.api.placing import copied, off_mesh, to_host
from jaxshard.driver.options import Options
from jaxshard.errors import ShardingError
from jaxshard.plan import Plan
from jaxshard.tables.compile.analysis import table_paths
from jaxshard.tables.compile.on_device import Roles, split_step
from jaxshard.tables.compile.rewrite import BatchIds, Shortening
from jaxshard.tables.compile.working import Arrangement, WorkingSet
from jaxshard.tables.index import ABSENT
from jaxshard.tables.records import Field, contents_of, unpack
from jaxshard.tables.runtime.cache import row_sharding
from jaxshard.tables.runtime.exclusion import Signals, exclusive
from jaxshard.tables.runtime.handle import Handle
from jaxshard.tables.runtime.prefetch import Lookahead
from jaxshard.tables.table import by_handle, handles_in, wrap


class Runner:
    def __init__(
        self, name: str, roles: Roles, shortening: Shortening, options: Options, mesh: Any, lookaheads: Any
    ) -> None:
        self.roles, self.shortening = roles, shortening
        self._name, self._options, self._mesh = name, options, mesh
        self._lookaheads: list[Lookahead] = lookaheads  # the function's own list, which `prefetch` changes
        self._paths, self._wrapped = table_paths(roles.structure), handles_in(roles.results)
        self._leaves = by_handle(roles.handles)
        self._sets = {
            handle: WorkingSet(handle, count, handle in roles.trained, mesh, options.plan is not None)
            for handle, count in shortening.counts.items()
        }
        self._steps: dict[tuple[int, ...], Parallelized] = {}
        self._planned: set[Parallelized] = set()
        self._latest: tuple[list[np.ndarray], BatchIds] | None = None

    def call_for(self, arrays: Sequence[Any]) -> Runner:
        return self

    def __call__(self, arrays: list[Any]) -> Any:
        results, lookaheads = None, list(self._lookaheads)
        try:
            with exclusive(*self._leaves) as signals:
                results = [self._launch(arrays, signals)]
                guesses = (ahead.next_call(arrays, self.shortening.sources) for ahead in lookaheads)
                self._while_running(next(filter(None, guesses), None))
        except KeyboardInterrupt:
            if results is None or not self.roles.structure.donated:
                raise
            for handle in self._leaves:  # the old state is consumed, so the caller must get the new one first
                handle.is_interrupted = True
        return results[0]  # type: ignore[index]

    def _launch(self, arrays: list[Any], signals: Signals) -> Any:
        start, roles, trained = time.perf_counter(), self.roles, self.roles.trained
        self._raise_postponed_interrupt()
        if not isinstance(self._mesh, Mesh):
            raise ShardingError(f"The mesh {dict(self._mesh.shape)} has no devices. To run, pass a Mesh.")
        fields, lookups = self._fields(arrays), self._lookups(arrays)
        for handle in trained:
            handle.check_room(lookups.ids[handle], self._paths[self._leaves[handle][0]])
        for handle in trained:
            leaves = self._leaves[handle]
            fields.update(zip(leaves, handle.join(self._named(arrays, leaves), [fields[i] for i in leaves])))
        slots, arranged = {}, {}
        missing: dict[int, np.ndarray] = {}
        for handle in self._sets:
            handle.cache.move_to(self._mesh)
            ids = lookups.ids[handle]
            slots[handle] = handle.load(ids) if handle in trained else handle.directory.find(ids)
            arranged[handle] = self._sets[handle].arrange(handle.cache.rows_of(slots[handle]))
            if handle not in trained:
                is_missing = slots[handle] == ABSENT
                rows = unpack(handle.read_store(ids[is_missing]), handle.backing.fields)
                places, size = arranged[handle].places[is_missing], self._sets[handle].size
                missing |= {
                    i: _placed(contents_of(fields[i], rows), places, size) for i in self._used(handle)
                }
        arguments = self._arguments(arrays, self._caches(arrays, fields), arranged, missing, lookups)
        waited = time.perf_counter() - start
        if (step := self._current_step()) not in self._planned:
            signals.during(lambda: step.plan(*arguments))
            self._planned.add(step)
        signals.deliver()
        for handle in trained:  # a signal's handler may have flushed, saved or closed it
            handle.check_usable()
            handle.backing.mark_dirty()
        results = dict(zip(roles.computed, jax.tree.leaves(step(*arguments))))
        for handle in trained:
            own = [i for i in self._leaves[handle] if i in roles.updated]
            given = [fields[i] for i in self._leaves[handle]]
            returned = {fields[i]: results[roles.updated[i]] for i in own}
            handle.updated(lookups.ids[handle], slots[handle], given, returned)
            handle.statistics.seconds_waited += waited
            for i in own:
                if isinstance(arrays[i], jax.Array):
                    arrays[i].delete()
        for position, i in roles.successors.items():
            array = arrays[i] if isinstance(fields[i], Field) else roles.handles[i].issue(fields[i])
            results[position] = array if position in self._wrapped else wrap(roles.handles[i], array)
        return roles.results.fill(results[i] for i in range(len(results)))

    def _raise_postponed_interrupt(self) -> None:
        interrupted = [handle for handle in self._leaves if handle.is_interrupted]
        if interrupted and threading.current_thread() is threading.main_thread():
            for handle in interrupted:
                handle.is_interrupted = False
            raise KeyboardInterrupt

    def _while_running(self, upcoming: Sequence[Any] | None) -> None:
        """The call's results must reach the caller, so a failure is left for the next call to meet again."""
        for handle in self.roles.trained:
            with contextlib.suppress(Exception):
                handle.backing.settle()
        if upcoming is not None:
            with contextlib.suppress(Exception):
                for handle, ids in self._lookups(upcoming).ids.items():
                    handle.stage(ids)

    def plan(self, arrays: Sequence[Any]) -> Plan:
        """For a batch whose ids are all distinct."""
        roles, sizes = self.roles, {handle: rows.largest for handle, rows in self._sets.items()}
        structs = structs_of(arrays, roles.structure)
        given = [struct if i in roles.handles else x for i, (x, struct) in enumerate(zip(arrays, structs))]
        slots = [jax.ShapeDtypeStruct(rows.shape(rows.largest), jnp.int32) for rows in self._sets.values()]
        missing = {
            i: jax.ShapeDtypeStruct((sizes[roles.handles[i]], *given[i].shape[1:]), given[i].dtype)
            for i in roles.used
            if roles.handles[i] not in roles.trained
        }
        plan = self._step(sizes).plan(
            *roles.arguments(given, slots, missing, self.shortening.extra_structs())
        )
        own = {i: row_sharding(plan.mesh, handle.cache_height) for i, handle in roles.handles.items()}
        unpassed = {i: own[i] for i in own if i not in roles.updated}
        kept = {
            position: own[i] for position, i in roles.successors.items() if position not in roles.computed
        }
        return dataclasses.replace(
            plan,
            in_shardings=_completed(roles.structure.tree, plan.in_shardings[:-1], unpassed),
            out_shardings=_completed(roles.results, plan.out_shardings, kept),
        )

    def lower(self) -> Never:
        raise ShardingError(
            f"{self._paths[min(self.roles.handles)]} is a Table, whose rows the host fetches before each "
            "call, so this step is not one program. See it with plan(), or lower it with an array there."
        )

    def place(self, arrays: Sequence[Any]) -> list[Any]:
        copies = list(arrays)
        for i, sharding in enumerate(jax.tree.leaves(self.plan(arrays).in_shardings)):
            if i in self.shortening.sources and not isinstance(arrays[i], jax.Array):
                copies[i] = np.array(arrays[i])
            elif i not in self.roles.handles:
                copies[i] = copied(arrays[i], sharding)
        return copies

    def check(self, arrays: Sequence[Any], tolerance: float | None) -> None:
        """Runs on caches of its own, which hold the rows that the batch looks up."""
        with exclusive(*self._leaves) as signals:
            fields, lookups = self._fields(arrays), self._lookups(arrays)
            caches, arranged = self._caches(arrays, fields), {}
            missing: dict[int, np.ndarray] = {}
            for handle, ids in lookups.ids.items():
                record, working = handle.read(ids), self._sets[handle]
                rows = {i: contents_of(fields[i], record) for i in self._used(handle)}
                if handle in self.roles.trained:
                    handle.check_room(ids, self._paths[min(rows)])
                    at = np.arange(handle.cache_height).reshape(working.groups, -1).T.ravel()[: len(ids)]
                    arranged[handle] = working.arrange(at)
                    caches |= {i: _placed(rows[i], at, handle.cache_height) for i in rows}
                else:
                    arranged[handle] = working.arrange(np.full(len(ids), ABSENT))
                    missing |= {i: _placed(rows[i], arranged[handle].places, working.size) for i in rows}
            arguments = self._arguments(arrays, caches, arranged, missing, lookups)
            signals.during(lambda: self._current_step().check(*arguments, tolerance=tolerance))

    def _named(self, arrays: Sequence[Any], leaves: Sequence[int]) -> dict[str, Any]:
        return {self._paths[i]: arrays[i] for i in leaves}

    def _caches(self, arrays: Sequence[Any], fields: Mapping[int, Any]) -> dict[int, Any]:
        """An array that is no part of the records is its own cache."""
        return {
            i: arrays[i] if isinstance(fields[i], Field) else handle.cache.arrays[fields[i]]
            for i, handle in self.roles.handles.items()
        }

    def _fields(self, arrays: Sequence[Any]) -> dict[int, Any]:
        fields: dict[int, int | Field] = {}
        for handle, leaves in self._leaves.items():
            found = handle.fields_of(self._named(arrays, leaves))
            fields.update(zip(leaves, found))
            for i in leaves:
                if i in self.roles.updated and isinstance(fields[i], int) and found.count(fields[i]) > 1:
                    raise ShardingError(
                        f"The step updates {self._paths[i]}, but the same Table is also elsewhere in its "
                        "arguments. Pass it once, and look it up as often as you like."
                    )
        return fields

    def _lookups(self, arrays: Sequence[Any]) -> BatchIds:
        sources = [_on_host(arrays[i]) for i in self.shortening.sources]
        is_same = lambda a, b: isinstance(a, np.ndarray) and np.array_equal(a, b)
        if self._latest is None or not all(map(is_same, sources, self._latest[0])):
            self._latest = sources, self.shortening.lookups(sources)
        return self._latest[1]

    def _used(self, handle: Handle) -> list[int]:
        return [i for i in self._leaves[handle] if i in self.roles.used]

    def _current_step(self) -> Parallelized:
        return self._step({handle: rows.size for handle, rows in self._sets.items()})

    def _step(self, sizes: Mapping[Handle, int]) -> Parallelized:
        if (key := tuple(sizes.values())) not in self._steps:
            program, options = self.shortening.program(sizes), self._options
            if any(sizes[handle] > rows.largest for handle, rows in self._sets.items()):
                options = dataclasses.replace(options, plan=None)  # a saved plan has no room for this batch
            self._steps[key] = split_step(self._name, self.roles, program, [*sizes], options, self._mesh)
        return self._steps[key]

    def _arguments(
        self,
        arrays: Sequence[Any],
        caches: Mapping[int, Any],
        arranged: Mapping[Handle, Arrangement],
        missing: Mapping[int, np.ndarray],
        lookups: BatchIds,
    ) -> tuple[Any, ...]:
        given = [caches.get(i, array) for i, array in enumerate(arrays)]
        extras = lookups.extras({handle: found.places for handle, found in arranged.items()})
        return self.roles.arguments(given, [arranged[h].rows for h in self._sets], missing, extras)


def _on_host(array: Any) -> Any:
    """A private copy. Integers keep their 64 bits."""
    if isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        with jax.set_mesh(None):
            return off_mesh(array)
    copy = to_host(array)
    return copy if copy.dtype.kind in "iu" else copy.astype(jax.dtypes.canonicalize_dtype(copy.dtype))


def _placed(rows: np.ndarray, places: np.ndarray, size: int) -> np.ndarray:
    array = np.zeros((size, *rows.shape[1:]), rows.dtype)
    array[places] = rows
    return array


def _completed(tree: Tree, partial: Any, absent: Mapping[int, Any]) -> Any:
    present, count = iter(jax.tree.leaves(partial)), tree.array_count
    return tree.fill([absent[i] if i in absent else next(present) for i in range(count)], keep_others=False)
