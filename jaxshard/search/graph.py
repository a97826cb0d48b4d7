"""The graph that the search labels: a node for each operation and each place where a value rests.

Loops and branches are part of the one graph. A body's costs count once for each trip, and a carried
value has one node, which its initial value and the body's result both feed.
"""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxshard.ir.layout import Layout
from jaxshard.ir.program import Op, Program, Value
from jaxshard.rules.catalog import Catalog, is_structural
from jaxshard.rules.pins import given_layout, given_shardings
from jaxshard.rules.rule import Work, can_be_pending
from jaxshard.search.labels import PASSING, Labels, Link, Place, op_labels, place_labels
from jaxshard.search.problem import Boundary, Decisions


class Slot(NamedTuple):
    node: int
    number: int
    may_be_pending: bool
    sum_weight: float = 0.0  # see `Link`


class Graph:
    def __init__(self, program: Program, boundary: Boundary, catalog: Catalog) -> None:
        self.catalog, self.grid, self.program = catalog, catalog.machine.grid, program
        self.nodes: list[Labels] = []
        self.edges: list[tuple[int, int, int]] = []  # source node, target node, link
        self._links: dict[tuple[Any, ...], int] = {}  # the fields of each `Link`, which is slower to make
        self._op_nodes: dict[Op, int] = {}
        self._op_slots: dict[Op, list[Slot | None]] = {}
        self._storage: dict[Value, Slot] = {}
        self._op_labels = functools.cache(op_labels)
        self._place_labels = functools.cache(
            lambda shape, dtype, place: place_labels(Value(shape, dtype), place, self.grid)
        )
        # Of two equal plans, the one with smaller shards has less to load and to write.
        edge = Place(1.0, must_divide=True, seconds_a_byte=0.25 / catalog.machine.memory_bandwidth)
        self._inputs = [
            self._place(value, edge._replace(fixed=boundary.inputs.get(i)))
            for i, value in enumerate(program.inputs)
        ]
        self._outputs = []
        for i, found in enumerate(self._region(program, self._inputs, 1.0)):
            fixed, before = boundary.outputs.get(i), boundary.successors.get(i)
            if fixed is None and before is not None:
                slot = self._inputs[before]
            else:
                slot = self._place(program.outputs[i], edge._replace(fixed=fixed))
            self._link(found, slot, program.outputs[i], 1.0)
            self._outputs.append(slot)
        self.links = list(map(Link._make, self._links))

    def decisions(self, labels: Sequence[int], regathers: bool = False) -> Decisions:
        from_states = functools.cache(
            lambda kind, slot, label, ndim: (
                kind.fixed or Layout.from_states(kind.states[slot, label], ndim, self.grid)
            )
        )

        def layout(slot: Slot | None, value: Value) -> Layout:
            if slot is None:
                return Layout.whole(value.ndim)
            return from_states(self.nodes[slot.node], slot.number, labels[slot.node], value.ndim)

        ops = {op: tuple(map(layout, slots, op.inputs + op.outputs)) for op, slots in self._op_slots.items()}
        picks = functools.cache(lambda kind, label: tuple(kind.picks[label].tolist()))
        for op, node in self._op_nodes.items():
            ops[op] = self.catalog[op].site_of(picks(self.nodes[node], labels[node])).layouts
        return Decisions(
            tuple(map(layout, self._inputs, self.program.inputs)),
            tuple(map(layout, self._outputs, self.program.outputs)),
            ops,
            {value: layout(slot, value) for value, slot in self._storage.items()},
            regathers,
        )

    def _place(self, value: Value, place: Place) -> Slot:
        if value.on_host:
            place = place._replace(weight=0.0)
        if place.may_be_pending and not can_be_pending(value):
            place = place._replace(may_be_pending=False)
        self.nodes.append(self._place_labels(value.shape, value.dtype, place))
        return Slot(len(self.nodes) - 1, int(place.stacked is not None), place.may_be_pending)

    def _link(
        self, source: Slot | None, target: Slot, value: Value, trips: float, weight: float = PASSING
    ) -> None:
        if source is not None and source.node != target.node:
            a, b = source.node, target.node
            ends = self.nodes[a], source.number, self.nodes[b], target.number
            link = *ends, value.nbytes, trips, weight, value.on_host, source.sum_weight
            self.edges.append((a, b, self._links.setdefault(link, len(self._links))))

    def _region(self, program: Program, inputs: Sequence[Slot], trips: float) -> list[Slot | None]:
        """Adds the operations of `program`, and gives the slots of its results (None for constants)."""
        readers = Counter([value for op in program.ops for value in op.inputs] + list(program.outputs))
        at_peak, slots = _held_at_peak(program), {}

        def define(value: Value, slot: Slot, is_held: bool) -> None:
            """One reshard into storage then serves all readers."""
            if readers[value] > 1 and (len(self.nodes[slot.node].seconds) > 1 or value.ndim):
                weight = 0.0 if is_held else 1.0 if value in at_peak else PASSING
                stored = self._storage[value] = self._place(value, Place(weight, slot.may_be_pending))
                self._link(slot, stored, value, trips, 1.0 if is_held else 0.0)
                slot = stored
            slots[value] = slot

        for value, slot in zip(program.inputs, inputs):
            define(value, slot, is_held=True)
        for op in program.ops:
            operands = [slots.get(value) for value in op.inputs]
            if is_structural(op):
                results = self._structural(op, operands, trips)
            else:
                weights = [
                    (1.0 if v in at_peak and readers[v] < 2 else PASSING) * (not v.on_host)
                    for v in op.outputs
                ]
                results = self._operation(op, operands, trips, weights)
            for value, slot in zip(op.outputs, results):
                define(value, slot, is_held=bool(op.regions))
        return [slots.get(value) for value in program.outputs]

    def _operation(
        self, op: Op, operands: list[Slot | None], trips: float, weights: list[float]
    ) -> list[Slot]:
        choices = self.catalog[op]
        is_pending = any([slot.may_be_pending for i in choices.rule.linear if (slot := operands[i])])
        is_view = choices.rule.work is Work.VIEW
        labels = self._op_labels(choices, trips, () if is_view else tuple(weights), is_pending)
        node = self._op_nodes[op] = len(self.nodes)
        self.nodes.append(labels)
        for i, value in enumerate(op.inputs):
            self._link(operands[i], Slot(node, i, False), value, trips)
        pending = labels.may_be_pending
        return [
            Slot(node, i, pending[i], weight if pending[i] and weight > PASSING and not is_view else 0.0)
            for i, weight in enumerate(weights, len(op.inputs))
        ]

    def _structural(self, op: Op, operands: list[Slot | None], trips: float) -> list[Slot]:
        """Each operand rests in a place of its own while the operation runs."""
        entries = []
        for i, (value, operand) in enumerate(zip(op.inputs, operands)):
            entries.append(self._entry(op, i, is_pending=operand is not None and operand.may_be_pending))
            self._link(operand, entries[-1], value, trips, 1.0 if op.regions else PASSING)
        exits = self._regions(op, entries, trips * op.control.trips) if op.regions else entries
        if op.name == "shard_map":
            exits = [self._given(op, i, value) for i, value in enumerate(op.outputs, len(entries))]
        self._op_slots[op] = [*entries, *exits]
        return exits

    def _given(self, op: Op, position: int, value: Value) -> Slot:
        fixed, open_dims = given_layout(op, position, self.grid)
        return self._place(value, Place(fixed=fixed, open_dims=open_dims))

    def _entry(self, op: Op, i: int, is_pending: bool) -> Slot:
        value = op.inputs[i]
        if given_shardings(op):
            return self._given(op, i, value)
        place = Place(may_be_pending=is_pending)
        if not op.regions:
            return self._place(value, place)
        control = op.control
        if i < control.selectors:
            return self._place(value, Place())
        if i in control.carried:
            tested = op.regions[0].outputs[0].ndim if i - control.carried.start in control.by_rows else 0
            return self._place(value, Place(1.0, may_be_pending=True, tested_dims=tested))
        if control.is_stacked(i):
            return self._place(
                op.regions[0].inputs[i - control.selectors], place._replace(stacked=control.length)
            )
        return self._place(value, place)

    def _regions(self, op: Op, entries: list[Slot], trips: float) -> list[Slot]:
        control, inside = op.control, lambda slot: slot._replace(number=0)  # of a stacked value, one row
        exits, arguments = [entries[i] for i in control.carried], list(map(inside, control.entering(entries)))
        for test in op.regions[: control.tests]:
            (answer,) = self._region(test, arguments, trips)
            # Devices must agree on the answer in every trip, unless it lies with the rows that it is about.
            for i in control.by_rows:
                self._link(answer, exits[i]._replace(number=1), test.outputs[0], trips / len(control.by_rows))
        for body in control.bodies(op.regions):
            results = self._region(body, arguments, trips)
            further = Place(1.0, may_be_pending=True, stacked=control.length)
            exits += [self._place(value, further) for value in body.outputs[len(exits) :]]
            for result, slot, value in zip(results, exits, body.outputs):
                self._link(result, inside(slot), value, trips)
        return exits


def _held_at_peak(program: Program) -> set[Value]:
    """The values that are alive when the unsplit program holds most."""
    last = {value: i for i, op in enumerate(program.ops) for value in op.inputs}
    last.update(dict.fromkeys(program.outputs, len(program.ops)))
    lives = [
        (value, i, last.get(value, i))
        for i, op in enumerate(program.ops)
        for value in op.outputs
        if not value.on_host
    ]
    change = [0] * (len(program.ops) + 2)
    for value, born, dies in lives:
        change[born] += value.nbytes
        change[dies + 1] -= value.nbytes
    peak = int(np.cumsum(change, dtype=float).argmax())
    return {value for value, born, dies in lives if born <= peak <= dies}
