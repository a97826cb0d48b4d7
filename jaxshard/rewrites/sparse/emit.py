"""Computes the rows that were looked up, and writes them into their tables."""

import dataclasses
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxshard.ir.builder import Builder
from jaxshard.ir.program import Op, Value
from jaxshard.ir.source import Source
from jaxshard.ir.tracing import inline
from jaxshard.rewrites.sparse.lookups import Lookup, add_rows, read_rows, write_rows
from jaxshard.rewrites.sparse.merging import assign_slots
from jaxshard.rewrites.sparse.rowwise import is_rowwise, on_rows, row_operands
from jaxshard.rewrites.sparse.untouched import Analysis, Lookups


@dataclass
class _Rows:
    """The distinct ids of some lookups, and those rows of the values computed so far."""

    ids: Value
    slots: dict[Lookup, Value]
    of: dict[Value, Value] = field(default_factory=dict)


class Emitter:
    """Copies operations, replacing those that can work on rows. What is left dense and unread then dies."""

    def __init__(self, analysis: Analysis) -> None:
        self.analysis, self.builder = analysis, Builder()
        self.renamed: dict[Value, Value] = {}
        self._merged: dict[frozenset[Lookup], _Rows] = {}
        self._written: set[Value] = set()

    def visit(self, op: Op) -> None:
        fact = self.analysis.facts.get(op.outputs[0]) if op.outputs else None
        if fact is not None and fact.base is not None and fact.lookups:
            self.renamed[op.outputs[0]] = self._update(op, fact.base, fact.lookups)
            if op.outputs[0] not in self.analysis.drafts and self.analysis.updates_an_input(fact.base):
                self._written.add(op.outputs[0])
        elif self.analysis.reduces_by_rows(op):
            self.renamed[op.outputs[0]] = self._reduce(op)
        elif self.renamed.keys().isdisjoint(op.inputs):
            self.builder.ops.append(op)
        else:
            self.builder.ops.append(dataclasses.replace(op, inputs=tuple(map(self.dense, op.inputs))))

    def dense(self, value: Value) -> Value:
        return self.renamed.get(value, value)

    def _call(self, source: Source, fn: Callable[..., Any], *operands: Value) -> Value:
        return inline(self.builder, source, fn, *map(self.dense, operands))[0]

    def _update(self, op: Op, base: Value, lookups: Lookups) -> Value:
        """Duplicates add up before they meet the row, which would round small ones away one by one."""
        change, rows = self._added(op, base), self._merge(lookups)
        if change is None:
            return self._call(op.source, write_rows, base, rows.ids, self._rows_of(op.outputs[0], rows))
        added = self._rows_of(change, rows)
        signed = self._call(op.source, lax.neg, added) if op.name == "sub" else added
        return self._call(op.source, add_rows, base, rows.ids, signed)

    def _ids(self, lookups: Lookups) -> Value:
        listed = lambda *xs: jnp.concatenate([lookup.ids(x) for lookup, x in zip(lookups, xs)])
        return self._call(lookups[0].op.source, listed, *(lookup.indices for lookup in lookups))

    def _added(self, op: Op, base: Value) -> Value | None:
        """What `op` adds to `base`, or takes from it, if that is zero outside the rows."""
        if not any(op.inputs[position] is base for position in op.accumulators):
            return None
        change = op.inputs[op.inputs[0] is base]
        return change if self.analysis.is_sparse(change) and change.shape == base.shape else None

    def _reduce(self, op: Op) -> Value:
        (operand,) = op.inputs
        fill, rows = self.analysis.fill(operand).number, self._merge(self.analysis.facts[operand].lookups)
        assert fill is not None

        def reduce(ids: jax.Array, values: jax.Array) -> Any:
            used = ids < operand.shape[0]
            mask = lax.broadcast_in_dim(used, values.shape, (0,))
            if op.name == "reduce_sum":
                return op.apply(jnp.where(mask, values, fill), **op.params)
            # A repeated row changes no extreme, so it can stand in if no row is untouched.
            spare = jnp.where(used.sum() < operand.shape[0], fill, values[jnp.argmax(used)])[None]
            return op.apply(jnp.concatenate([jnp.where(mask, values, spare), spare]), **op.params)

        return self._call(op.source, reduce, rows.ids, self._rows_of(operand, rows))

    def _merge(self, lookups: Lookups) -> _Rows:
        if (rows := self._merged.get(frozenset(lookups))) is not None:
            return rows

        def merge(ids: jax.Array) -> Any:
            distinct, slots = assign_slots(ids, lookups[0].op.outputs[0].shape[0])
            ends = itertools.accumulate(lookup.count for lookup in lookups)
            return distinct, [slots[end - lookup.count : end] for lookup, end in zip(lookups, ends)]

        ids, *slots = inline(self.builder, lookups[0].op.source, merge, self._ids(lookups))
        return self._merged.setdefault(frozenset(lookups), _Rows(ids, dict(zip(lookups, slots))))

    def _rows_of(self, wanted: Value, rows: _Rows) -> Value:
        pending = [wanted]
        while pending:
            value = pending[-1]
            needed = self._computed_from(value, rows)
            missing = [operand for operand in needed or () if operand not in rows.of]
            pending += missing
            if not missing and pending.pop() not in rows.of:
                rows.of[value] = self._read(value, rows) if needed is None else self._compute(value, rows)
        return rows.of[wanted]

    def _computed_from(self, value: Value, rows: _Rows) -> list[Value] | None:
        """The values whose rows give those of `value`, or None if they must be read from it."""
        op = self.analysis.producers.get(value)
        # Reading the new table leaves no read of the old one that XLA might have to keep a copy for.
        if op is None or value in self._written:
            return None
        if self.analysis.lookups.get(value) in rows.slots:
            return [op.inputs[0]]
        return row_operands(op) if is_rowwise(op) else None

    def _read(self, value: Value, rows: _Rows) -> Value:
        return self._call(next(iter(rows.slots)).op.source, read_rows, value, rows.ids)

    def _compute(self, value: Value, rows: _Rows) -> Value:
        op = self.analysis.producers[value]
        if (lookup := self.analysis.lookups.get(value)) is not None:
            operands = rows.of[op.inputs[0]], rows.slots[lookup], lookup.indices, lookup.updates
            return self._call(op.source, lookup.add_to_slots, *operands)
        by_row = row_operands(op)
        inputs = [rows.of[operand] if operand in by_row else self.dense(operand) for operand in op.inputs]
        return self.builder.add(on_rows(op, inputs, rows.ids.size))[0]
