"""Works out what each value computed from a lookup's gradient holds in the rows not looked up."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np

from jaxshard.ir.constants import fill_of, is_zero
from jaxshard.ir.program import Op, Value
from jaxshard.ir.traits import Trait
from jaxshard.rewrites.sparse.fills import (
    Fill,
    fill_given,
    is_safe_divisor,
    is_safe_factor,
    operand_given_back,
)
from jaxshard.rewrites.sparse.lookups import Lookup, as_lookup
from jaxshard.rewrites.sparse.rowwise import is_rowwise

# An id costs several passes over its row, and often a trip between devices.
ROWS_PER_ID = 4

type Lookups = tuple[Lookup, ...]
type Obstacle = tuple[Op, str]  # an operation, and what it does that needs all rows


@dataclass(frozen=True)
class Untouched:
    """Outside the rows of `lookups` a value holds `fill`, or equals `base`, or is unknown."""

    lookups: Lookups
    fill: Fill = field(default_factory=Fill)
    base: Value | None = None
    obstacle: Obstacle | None = None  # the first reason why a table made from it might be dense


def joined(groups: Iterable[Lookups]) -> Lookups:
    return tuple(dict.fromkeys(lookup for group in groups for lookup in group))


@dataclass
class Analysis:
    forced_heights: frozenset[int] = frozenset()  # tables this tall go by rows however many the ids
    producers: dict[Value, Op] = field(default_factory=dict)
    facts: dict[Value, Untouched] = field(default_factory=dict)
    lookups: dict[Value, Lookup] = field(default_factory=dict)
    drafts: set[Value] = field(default_factory=set)  # updated tables that a later choice or cast replaces

    def visit(self, op: Op) -> None:
        for value in op.outputs:
            self.producers[value] = op
        if op.name in ("scatter-add", "dynamic_update_slice") and self._visit_lookup(op):
            return
        if self.facts.keys().isdisjoint(op.inputs):
            return
        if is_rowwise(op) and self._keeps_rows(op):
            self._record(op, self._rowwise(op))
            return
        # A gradient is followed through plain moves, whatever its shape, to say which table it leaves dense.
        is_move = op.has(Trait.COPIES) and len({value.dtype for value in op.inputs}) == 1
        for operand in filter(self.facts.__contains__, op.inputs):
            whole = Untouched((), obstacle=self._obstacle(op, "needs the whole table"))
            for result in op.outputs:
                if result.shape == operand.shape or (is_move and result.ndim):
                    self.facts[result] = whole

    def root(self, value: Value) -> Value:
        """The table of which `value` is an update by rows, or else `value`."""
        while (fact := self.facts.get(value)) and fact.base is not None:
            value = fact.base
        return value

    def updates_an_input(self, value: Value) -> bool:
        return self.root(value) not in self.producers

    def fill(self, value: Value) -> Fill:
        fact = self.facts.get(value)
        return Fill(fill_of(value, self.producers)) if fact is None else fact.fill

    def is_sparse(self, value: Value) -> bool:
        return value in self.facts and is_zero(self.facts[value].fill.number)

    def reduces_by_rows(self, op: Op) -> bool:
        if not op.has(Trait.REDUCES) or 0 not in op.params["axes"] or op.inputs[0] not in self.facts:
            return False
        fill = self.facts[op.inputs[0]].fill.number
        return is_zero(fill) if op.name == "reduce_sum" else op.has(Trait.IDEMPOTENT) and fill is not None

    def _visit_lookup(self, op: Op) -> bool:
        table, lookup = op.inputs[0], as_lookup(op)
        if lookup is None or not is_zero(self.fill(table).number):
            return False
        earlier = self.facts[table].lookups if table in self.facts else ()
        if earlier and op.name != "scatter-add":
            return False
        self.lookups[op.outputs[0]] = lookup
        self._record(op, Untouched((*earlier, lookup), Fill(np.zeros((), table.dtype))))
        return True

    def _keeps_rows(self, op: Op) -> bool:
        result = op.outputs[0]
        if op.name == "broadcast_in_dim" and op.params["broadcast_dimensions"][0] != 0:
            return False
        heights = {value.shape[0] for value in op.inputs if value in self.facts}
        return result.size > 0 and heights == {result.shape[0]}

    def _record(self, op: Op, fact: Untouched) -> None:
        rows, ids = op.outputs[0].shape[0], sum(lookup.count for lookup in fact.lookups)
        if ids * ROWS_PER_ID > rows and rows not in self.forced_heights:
            reason = f"has {ids:,} ids for {rows:,} rows, and the dense update is faster"
            fact = Untouched((), obstacle=(op, reason))
        self.facts[op.outputs[0]] = fact

    def _rowwise(self, op: Op) -> Untouched:
        # An updated table is written out, and is then an ordinary array to its readers.
        facts = [self.facts[value] for value in op.inputs if value in self.facts]
        lookups = joined(fact.lookups for fact in facts if fact.base is None)
        fills = [self.fill(value) for value in op.inputs]
        if lookups and (fill := self._fill(op, fills)).number is not None:
            return Untouched(lookups, fill)
        obstacle = self._obstacle(op, "changes rows that were not looked up")
        if lookups and (base := operand_given_back(op, fills)) is not None:
            return Untouched(lookups, base=base, obstacle=obstacle)
        if (base := self._common_base(op)) is not None:
            drafts = [value for value in op.inputs if value in self.facts and value is not base]
            self.drafts.update(drafts)
            lookups = joined(self._lookups_since(base, value) for value in drafts)
            return Untouched(lookups, base=base, obstacle=obstacle)
        return Untouched(lookups, obstacle=obstacle)

    def _fill(self, op: Op, fills: list[Fill]) -> Fill:
        if op.outputs[0].shape[0] in self.forced_heights:  # its other rows are not there to turn into NaN
            return Fill(fill_given(op, fills, may_divide=True).number)
        unknown = [value for value, fill in zip(op.inputs, fills) if fill.number is None]
        if op.name == "mul" and not all(is_safe_factor(value, self.producers) for value in unknown):
            return Fill()
        return fill_given(op, fills, op.name == "div" and is_safe_divisor(op.inputs[1], self.producers))

    def _common_base(self, op: Op) -> Value | None:
        """Sees through `where(finite, new, old)`, and through an update made in a wider type."""
        if op.name == "select_n":
            cases = op.inputs[1:]
            common = [value for value in self._lineage(cases[0]) if value.shape == op.outputs[0].shape]
            for case in cases[1:]:
                common = [value for value in self._lineage(case) if value in common]
            return common[0] if common and set(cases) != {common[0]} else None
        if op.name == "convert_element_type":
            wide = self._lineage(op.inputs[0])[-1]
            cast = self.producers.get(wide)
            if wide is not op.inputs[0] and cast is not None and _undoes(op, cast):
                return cast.inputs[0]
        return None

    def _lineage(self, value: Value) -> list[Value]:
        """`value`, the table whose rows it updates, and so on."""
        lineage = [value]
        while (fact := self.facts.get(lineage[-1])) and fact.base is not None and fact.lookups:
            lineage.append(fact.base)
        return lineage

    def _lookups_since(self, base: Value, value: Value) -> Lookups:
        lineage = self._lineage(value)
        later = lineage[: lineage.index(base)] if base in lineage else lineage
        return joined(self.facts[step].lookups for step in later if step in self.facts)

    def _obstacle(self, op: Op, reason: str) -> Obstacle:
        facts = [self.facts[v] for v in op.inputs if v in self.facts and not self.updates_an_input(v)]
        facts.sort(key=lambda fact: fact.base is not None)
        return next((fact.obstacle for fact in facts if fact.obstacle), (op, reason))


def _undoes(narrowing: Op, widening: Op) -> bool:
    if widening.name != "convert_element_type":
        return False
    narrow, wide = widening.inputs[0].dtype, widening.outputs[0].dtype
    floats = jnp.issubdtype(narrow, jnp.floating) and wide in (np.float32, np.float64)
    return floats and narrow == narrowing.outputs[0].dtype and narrow.itemsize < wide.itemsize
