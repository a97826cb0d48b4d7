"""Rewrites a step to run on *working sets*: for each table, just the distinct rows that the step looks up.

The step is traced as if its tables were whole. `Uses` shows that the other rows matter to no result, so the
same operations can run on a short table, with each id replaced by its position there.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from jaxshard.errors import ShardingError
from jaxshard.ir.builder import Builder
from jaxshard.ir.program import Op, Program, Value
from jaxshard.ir.tracing import inline
from jaxshard.rewrites.sparse.rowwise import is_rowwise, on_rows
from jaxshard.tables.compile import ids as host
from jaxshard.tables.compile.uses import Access, Uses, access_of, tall_operands
from jaxshard.tables.index import check_range, distinct
from jaxshard.tables.runtime.handle import HASH_HEIGHT, Handle


class _Shortener:
    """Copies a program, with `sizes` rows in the place of each table's."""

    def __init__(self, uses: Uses, sizes: Mapping[Handle, int]) -> None:
        self.uses, self.sizes, self.builder = uses, sizes, Builder()
        self.short: dict[tuple[Handle, Value], Value] = {
            (handle, value): Value((sizes[handle], *value.shape[1:]), value.dtype)
            for value, handle in uses.tables.items()
        }
        self.positions: dict[tuple[Handle, Access], Value] = {}
        self.users: dict[tuple[Handle, Access], Op] = {}

    def run(self, program: Program, outputs: Sequence[Value], skipped: Collection[Value]) -> Program:
        """The result lists no inputs. `skipped` values are not computed."""
        for op in program.ops:
            if (handle := self.uses.reader_of(op)) is not None:
                self.builder.ops.append(self._on(handle, op, [op.inputs[0]]))
            elif op.outputs and (handle := self.uses.handle_of(op.outputs[0])) is not None:
                self._shortened(handle, op.outputs[0])
            elif not op.outputs or op.outputs[0] not in skipped:
                self.builder.ops.append(op)
        return self.builder.finish((), [self.short.get((self.uses.handle_of(v), v), v) for v in outputs])  # type: ignore[arg-type]

    def _shortened(self, handle: Handle, value: Value) -> Value:
        if (handle, value) not in self.short:
            op = self.uses.analysis.producers[value]
            op = self._on(handle, op, tall_operands(op) or [])
            if is_rowwise(self.uses.analysis.producers[value]):
                op = on_rows(op, op.inputs, self.sizes[handle])
            else:
                op = dataclasses.replace(op, outputs=(Value(op.inputs[0].shape, value.dtype),))
            self.builder.ops.append(op)
            self.short[handle, value] = op.outputs[0]
        return self.short[handle, value]

    def _on(self, handle: Handle, op: Op, tall: Sequence[Value]) -> Op:
        inputs = [self._shortened(handle, value) if value in tall else value for value in op.inputs]
        if (access := access_of(op)) is None:
            return dataclasses.replace(op, inputs=tuple(inputs))
        self.users.setdefault((handle, access), op)
        positions = self.positions.setdefault(
            (handle, access), Value(access.indices.shape, _place_type(access))
        )
        if access.component is not None:
            params = {**op.params, "indices_are_sorted": False}  # places are not in the order of the ids
            return dataclasses.replace(op, inputs=(inputs[0], positions, *inputs[2:]), params=params)
        first = len(inputs) - op.inputs[0].ndim
        others = inputs[first + 1 :]
        if positions.dtype != access.indices.dtype:
            others = [*inline(self.builder, op.source, lambda *xs: [x.astype(np.int32) for x in xs], *others)]
        return dataclasses.replace(op, inputs=(*inputs[:first], positions, *others))


@dataclasses.dataclass(frozen=True)
class BatchIds:
    """What the host works out for one batch."""

    ids: dict[Handle, np.ndarray]  # distinct and sorted
    accesses: list[tuple[Handle, Access, np.ndarray, np.ndarray]]  # with the indices, and their ids' numbers
    given: list[np.ndarray]  # the exact values that the devices use

    def extras(self, places: Mapping[Handle, np.ndarray]) -> list[np.ndarray]:
        """Each access's indices, with each id's place in the working set instead of it; then `given`."""
        positions = [_with_rows(a, indices, places[h].take(found)) for h, a, indices, found in self.accesses]
        return positions + self.given


class Shortening:
    """`wide` are the arguments that hold 64-bit integers although the program takes 32-bit ones."""

    def __init__(
        self, program: Program, uses: Uses, outputs: Sequence[Value], wide: Collection[Value]
    ) -> None:
        self._program, self._uses, self._outputs = program, uses, outputs
        probe = _Shortener(uses, dict.fromkeys(uses.tables.values(), 1))
        read = _read_by(probe.run(program, outputs, ()))
        self._accesses = {key: probe.users[key] for key, value in probe.positions.items() if value in read}
        self.used = [value for value, handle in uses.tables.items() if probe.short[handle, value] in read]
        self.counts = {uses.tables[value]: 0 for value in self.used}  # of ids, with repeats
        for handle, access in self._accesses:
            self.counts[handle] = self.counts.get(handle, 0) + int(np.prod(access.indices.shape[:-1]))
        self._refuse_late_ids()
        indices = [access.indices for _, access in self._accesses]
        feeding = host.involved_in(program.ops, indices)
        early = set(program.inputs) - uses.tables.keys()
        self._exact = host.exact_values(program.ops, feeding.intersection(wide), early)
        short = _Shortener(uses, dict.fromkeys(uses.tables.values(), 1)).run(program, outputs, self._exact)
        self._given = {value: user for value, user in _read_by(short).items() if value in self._exact}
        self._slice = host.HostSlice(program.ops, indices, self._given)
        self.sources = [i for i, value in enumerate(program.inputs) if value in self._slice.involved]
        for op in short.ops:
            if any(HASH_HEIGHT in value.shape for value in op.outputs):
                raise ShardingError(
                    f"{op.source}: {op.name} makes an array with a row for every id of a hash table. Use a "
                    "Table's gradient only to update it, or differentiate by the rows that you looked up."
                )

    def program(self, sizes: Mapping[Handle, int]) -> Program:
        """Takes the plain arguments, the working sets of the `used` tables, then `BatchIds.extras`."""
        tables = self._uses.tables
        shortener = _Shortener(self._uses, {handle: sizes.get(handle, 1) for handle in tables.values()})
        short = shortener.run(self._program, self._outputs, self._exact)
        inputs = [
            *(value for value in self._program.inputs if value not in tables),
            *(shortener.short[tables[value], value] for value in self.used),
            *(shortener.positions[key] for key in self._accesses),
            *self._given,
        ]
        return dataclasses.replace(short, inputs=tuple(inputs))

    def extra_structs(self) -> list[Any]:
        inputs = self.program({}).inputs
        return [value.struct for value in inputs[len(inputs) - len(self._accesses) - len(self._given) :]]

    def lookups(self, sources: Sequence[Any]) -> BatchIds:
        """From the host's copies of the arguments that `sources` lists."""
        read = self._slice.run({self._program.inputs[i]: x for i, x in zip(self.sources, sources)})
        ids, accesses = {}, {}
        for handle in self.counts:
            keys = [key for key in self._accesses if key[0] is handle]
            lists = [self._ids(*key, read(key[1].indices)) for key in keys]
            ids[handle], inverse = distinct(np.concatenate([np.empty(0, np.int64), *lists]))
            for key, part in zip(keys, np.split(inverse, np.cumsum(list(map(len, lists))))):
                accesses[key] = (*key, read(key[1].indices), part)
        given = [host.narrowed(read(value), value, user).copy() for value, user in self._given.items()]
        return BatchIds(ids, [accesses[key] for key in self._accesses], given)

    def _ids(self, handle: Handle, access: Access, indices: np.ndarray) -> np.ndarray:
        ids = (indices if access.component is None else indices[..., access.component]).reshape(-1)
        ids = ids.astype(np.int64, copy=False)
        if handle.rows is not None:
            if access.clips:
                return ids.clip(0, handle.rows - 1)
            check_range(ids, handle.rows, self._accesses[handle, access].source)
        return ids

    def _refuse_late_ids(self) -> None:
        late = set(self._uses.tables)
        for op in self._program.ops:
            if op.has_effects or not late.isdisjoint(op.inputs):
                late.update(op.outputs)
        for (handle, access), op in self._accesses.items():
            if access.indices in late:
                raise ShardingError(
                    f"{op.source}: these ids depend on a Table's rows or on a callback, but rows are fetched "
                    "before the step runs. Compute the ids in one step and look them up in another."
                )
            constant = access.indices.constant
            if handle.rows is None and constant is not None and (constant > HASH_HEIGHT // 2).any():
                raise ShardingError(
                    f"{op.source}: a hash table's negative or very large ids cannot be constants. "
                    "Pass them as an argument."
                )


def _read_by(program: Program) -> dict[Value, Op | None]:
    """Each value that the program reads or returns, with its first reader."""
    readers: dict[Value, Op | None] = dict.fromkeys(program.outputs)
    return readers | {value: op for op in reversed(program.ops) for value in op.inputs}


def _place_type(access: Access) -> np.dtype:
    """A slice's starts share one type, which stays if it can count the working set's rows."""
    stays = access.component is None and access.indices.dtype.itemsize >= 4
    return access.indices.dtype if stays else np.dtype(np.int32)


def _with_rows(access: Access, indices: np.ndarray, positions: np.ndarray) -> np.ndarray:
    if access.component is None:
        return positions.astype(_place_type(access)).reshape(())
    replaced = indices.clip(-1, HASH_HEIGHT) if indices.shape[-1] > 1 and indices.itemsize > 4 else indices
    replaced = replaced.astype(np.int32)
    replaced[..., access.component] = positions.reshape(indices.shape[:-1])
    return replaced
