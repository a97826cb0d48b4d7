"""Finds what a step does with its tables, and refuses all that would need a row that it did not look up."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshard.errors import ShardingError
from jaxshard.ir.builder import Builder
from jaxshard.ir.constants import is_zero
from jaxshard.ir.lineage import origins_of
from jaxshard.ir.program import Op, Program, Value
from jaxshard.ir.tracing import inline
from jaxshard.rewrites.rewriting import rewrite
from jaxshard.rewrites.sparse.fills import Fill, fill_given
from jaxshard.rewrites.sparse.rowwise import is_rowwise, row_operands
from jaxshard.rewrites.sparse.untouched import Analysis
from jaxshard.rules.indexing import SCATTERS
from jaxshard.tables.runtime.handle import Handle

READS = ("gather", "dynamic_slice")


@dataclass(frozen=True)
class Access:
    """The operand from which a read or a write of single rows takes its ids."""

    indices: Value
    component: int | None  # which entry of each index vector is the row; None for a scalar
    clips: bool


def access_of(op: Op) -> Access | None:
    if op.name in ("dynamic_slice", "dynamic_update_slice"):
        window = op.outputs[0] if op.name == "dynamic_slice" else op.inputs[1]
        return Access(op.inputs[-window.ndim], None, False) if window.shape[:1] == (1,) else None
    if op.name != "gather" and op.name not in SCATTERS:
        return None
    window_dims, dropped, indexed, *_ = op.params["dimension_numbers"]
    rows = op.outputs[0] if op.name == "gather" else op.inputs[2]
    if 0 not in indexed or (0 not in dropped and rows.shape[window_dims[0]] != 1):
        return None
    return Access(op.inputs[1], indexed.index(0), op.params["mode"] == lax.GatherScatterMode.CLIP)


def tall_operands(op: Op) -> list[Value] | None:
    """The operands whose rows give the same rows of the result, if `op` works row by row."""
    if is_rowwise(op):
        return row_operands(op)
    return [op.inputs[0]] if op.name not in READS and access_of(op) else None


def unwrapped(program: Program, tables: Mapping[Value, Handle]) -> Program:
    """Without what hides a table or its ids: sums with zeros, and `jax.checkpoint`'s barriers."""
    fills: dict[Value, np.ndarray | None] = {}  # such as an optimizer's change to a table with no lookup
    heights = {handle.height for handle in tables.values()}

    def replacement(builder: Builder, op: Op) -> Sequence[Value] | None:
        if op.name == "optimization_barrier":
            is_held = lambda v: jnp.issubdtype(v.dtype, jnp.inexact) and heights.isdisjoint(v.shape[:1])
            held = list(filter(is_held, op.inputs))
            behind = inline(builder, op.source, lambda *xs: lax.optimization_barrier(xs), *held)
            renamed = dict(zip(held, behind))
            return [renamed.get(value, value) for value in op.inputs]
        if not is_rowwise(op) or op.outputs[0].shape[0] not in heights:
            return None
        known = [fills[value] if value in fills else builder.fill_of(value) for value in op.inputs]
        fills[op.outputs[0]] = fill_given(op, list(map(Fill, known)), may_divide=True).number
        for i in op.accumulators:
            # A computed zero may be 0 * NaN, so it is dropped only where it would change a table.
            is_plain = i == 0 and is_zero(builder.fill_of(op.inputs[1]))
            is_spared = op.inputs[i] in tables and is_zero(known[1 - i])
            if (is_plain or is_spared) and op.inputs[i].shape == op.outputs[0].shape:
                return [op.inputs[i]]
        return None

    return rewrite(program, replacement)


class Uses:
    """`tables` and `paths` give the handle and the name of each input that is a table or its state."""

    def __init__(self, program: Program, tables: Mapping[Value, Handle], paths: Mapping[Value, str]) -> None:
        self.tables, self.paths = tables, paths
        self.analysis = Analysis(frozenset(handle.height for handle in tables.values()))
        self.origin = {value: value for value in tables}  # a table that each value is made from, row by row
        # Values made from no array of their height, such as gradients, with the writes that they hold.
        self._loose: dict[Value, frozenset[Op]] = {}
        self._claimed: dict[Handle, set[Op]] = {handle: set() for handle in tables.values()}
        origins = origins_of(program, {i for i, value in enumerate(program.inputs) if value in tables})
        self._sources = {new: [program.inputs[i] for i in old] for new, old in zip(program.outputs, origins)}
        for op in program.ops:
            self.analysis.visit(op)
            self._visit(op)

    def handle_of(self, value: Value) -> Handle | None:
        return self.tables[self.origin[value]] if value in self.origin else None

    def reader_of(self, op: Op) -> Handle | None:
        """The table, if `op` gives something small from just its looked-up rows, or their gradients."""
        if self._reads_rows(op):
            operand = op.inputs[0]
            if writes := self._loose.get(operand):
                return next((handle for handle, own in self._claimed.items() if writes <= own), None)
            return self.handle_of(operand)
        return None

    def predecessor(self, result: Value, paired: Value | None) -> Value:
        """The table that `result` replaces. `paired` is the argument that has its place in the tree."""
        root, origin = self._root(result), self.origin[result]
        if root in self.tables:
            return root
        is_alike = lambda v: (
            self.tables.get(v) is self.tables[origin] and (v.shape, v.dtype) == (result.shape, result.dtype)
        )
        candidates = list(filter(is_alike, self._sources[result]))
        table = paired if paired in candidates else next(iter(candidates), None)
        if table is not None and self.tables[origin].lazy:
            return table
        fact = self.analysis.facts.get(root)
        op = fact.obstacle[0] if fact and fact.obstacle else self.analysis.producers[root]
        if table is None:
            raise ShardingError(
                f"{op.source}: the step returns {result}, which has all rows of {self.paths[origin]} but "
                "replaces no argument. Return looked-up rows, or keep the table's shape and dtype."
            )
        raise ShardingError(
            f"{op.source}: {op.name} changes rows of {self.paths[table]} that the step did not look up, "
            "as Adam, momentum and weight decay do. Use SGD or Adagrad, or make the Table with lazy=True, "
            "which updates only the rows looked up and so is another algorithm."
        )

    def _reads_rows(self, op: Op) -> bool:
        return access_of(op) is not None if op.name in READS else self.analysis.reduces_by_rows(op)

    def _root(self, value: Value) -> Value:
        """What `value` equals outside the rows that were looked up."""
        while (op := self.analysis.producers.get(value := self.analysis.root(value))) and access_of(op):
            value = op.inputs[0]
        return value

    def _visit(self, op: Op) -> None:
        from_tables, tall = [value for value in op.inputs if value in self.origin], tall_operands(op)
        if not from_tables:
            if tall is not None and all(value in self._loose for value in tall):
                own = frozenset() if is_rowwise(op) else frozenset([op])
                self._loose[op.outputs[0]] = own.union(*(self._loose[value] for value in tall))
            return
        origin = self.origin[from_tables[0]]
        if from_tables == [op.inputs[0]] and self._reads_rows(op):
            return
        if tall is None or not set(from_tables) <= set(tall):
            way_out = (
                "Look the rows up before the loop or branch, and update the table after it."
                if op.regions
                else "Look rows up with table[ids], and work on those."
            )
            raise ShardingError(
                f"{op.source}: {op.name} takes all of {self.paths[origin]}, which is a Table and so has only "
                f"the rows that are looked up. {way_out}"
            )
        for value in tall:
            if value in self._loose:
                self._claimed[self.tables[origin]] |= self._loose[value]
            elif self.handle_of(value) is not self.tables[origin]:
                raise ShardingError(
                    f"{op.source}: {op.name} combines all of {self.paths[origin]}, which is a Table, with "
                    f"another array, {value}. Look rows up in both, and combine those. For an optimizer's "
                    "state, call optimizer.init on the parameters that hold the Table."
                )
        self.origin[op.outputs[0]] = origin
