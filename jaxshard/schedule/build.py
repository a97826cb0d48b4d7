"""Spells out decisions as steps: each operation on its shards, and the reshards between them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxshard.collectives.exact import exact_pmax
from jaxshard.collectives.hops import take_hop
from jaxshard.collectives.routes import Hop, hop_seconds, route
from jaxshard.cost.prices import host_round_trip
from jaxshard.cost.traffic import Transfer, transfers_by, transfers_of
from jaxshard.ir.layout import Grid, Layout
from jaxshard.ir.program import Op, Program, Shape, Value, needed_for
from jaxshard.ir.regions import Call
from jaxshard.ir.source import Source
from jaxshard.ir.traits import Trait
from jaxshard.rules.catalog import Catalog, is_structural
from jaxshard.rules.maps import share_of
from jaxshard.rules.rule import Work
from jaxshard.schedule.steps import Buffer, Marker, Reshard, Schedule, Step, Verdict
from jaxshard.search.problem import Decisions

_NEARBY = (
    48  # operations: how long a schedule that regathers holds a copy in another layout than the kept one
)


def build(program: Program, decisions: Decisions, catalog: Catalog) -> Schedule:
    return _Scheduler(decisions, catalog).region(program, decisions.inputs, decisions.outputs, "the result")


@functools.lru_cache(maxsize=1 << 12)
def _hop_transfers(hop: Hop, shape: Shape, dtype: Any, grid: Grid) -> tuple[Transfer, ...]:
    shard = jax.ShapeDtypeStruct(hop.before.local_shape(shape, grid), dtype)
    return () if hop.is_local else transfers_of(lambda x: take_hop(x, hop, shape, grid), [shard], grid)


_hop_seconds = functools.lru_cache(maxsize=1 << 12)(hop_seconds)


class _Scheduler:
    def __init__(self, decisions: Decisions, catalog: Catalog) -> None:
        self.decisions, self.catalog = decisions, catalog
        self.machine, self.grid = catalog.machine, catalog.machine.grid
        self.steps: list[Step] = []
        self.copies: dict[Value, dict[Layout, Buffer]] = {}
        self.last_read: dict[Value, int] = {}
        self.products: list[Buffer] = []
        self.origins: dict[Value, Op] = {}
        self.clock = 0

    def region(
        self, program: Program, inputs: Sequence[Layout], outputs: Sequence[Layout] | None, purpose: str
    ) -> Schedule:
        """With no `outputs` given, results stay as they are made."""
        arguments = self._define(program.inputs, inputs)
        for self.clock, op in enumerate(program.ops):
            self._operation(op)
        readers = {value: op.source for op in reversed(program.ops) for value in op.inputs}
        results = []
        for i, value in enumerate(program.outputs):
            source = self.origins[value].source if value in self.origins else readers.get(value, Source())
            layout = outputs[i] if outputs is not None else next(iter(self._copies(value)))
            results.append(self._read(value, layout, source, purpose))
        return Schedule(arguments, tuple(needed_for(self.steps, results)), tuple(results))

    def _define(self, values: Sequence[Value], layouts: Sequence[Layout]) -> tuple[Buffer, ...]:
        buffers = tuple([Buffer.of(value, layout, self.grid) for value, layout in zip(values, layouts)])
        for buffer in buffers:
            self.copies[buffer.value] = {buffer.layout: buffer}
        return buffers

    def _copies(self, value: Value) -> dict[Layout, Buffer]:
        if value not in self.copies:  # a constant
            self._define([value], [Layout.whole(value.ndim)])
        return self.copies[value]

    def _operation(self, op: Op) -> None:
        layouts = self.decisions.ops[op]
        purpose = "a pin" if op.name == "sharding_constraint" else op.name
        inputs = tuple([self._read(v, layout, op.source, purpose) for v, layout in zip(op.inputs, layouts)])
        outputs = self._define(op.outputs, layouts[len(inputs) :])
        for value in op.outputs:
            self.origins[value], self.last_read[value] = op, self.clock
        if op.has(Trait.MULTIPLIES) and op.outputs[0].size:
            self.products.append(outputs[0])
        if is_structural(op):
            step = self._structural(op, inputs, outputs)
        else:
            site, seconds, transfers = self.catalog[op].find(layouts)
            step = Step(op.name, site, inputs, outputs, op.source, site.rule.work, seconds)
            if transfers:
                self._add_transfers(
                    step, transfers, f"{op.name} across the split of {max(inputs or outputs, key=_size)}"
                )
            if op.name == "map":
                step.action, step.seconds = share_of(site), 0.0
                step.bodies = (self._on_each_device(op.params["body"]),)
        step.has_effects = op.has_effects
        self.steps.append(step)

    def _on_each_device(self, body: Program) -> Schedule:
        """Of a program that each device runs by itself, on its shards. Its collectives are the user's own."""
        whole = lambda values: tuple(Layout.whole(value.ndim) for value in values)
        ops = {op: whole(op.inputs + op.outputs) for op in body.walk()}
        unsplit = Decisions(whole(body.inputs), whole(body.outputs), ops, {})
        schedule = build(body, unsplit, self.catalog.of_one_device)
        for step in schedule.every_step():
            op = step.site and step.site.op
            if op and (transfers := transfers_by(op.name, op.params, op.inputs, self.grid)):
                self._add_transfers(step, tuple(transfers), f"{transfers[0].kind} in a shard_map")
        return schedule

    def _add_transfers(self, step: Step, transfers: tuple[Transfer, ...], reason: str) -> None:
        step.transfers, step.reason = transfers, reason
        step.seconds += sum(self.machine.transfer_seconds(axes, count) for _, axes, count in transfers)

    def _read(self, value: Value, layout: Layout, source: Source, purpose: str) -> Buffer:
        copies, kept = self._copies(value), self.decisions.kept.get(value)
        if kept is not None:
            if kept not in copies:
                self._reshard(value, kept, source, purpose)
            if self.decisions.regathers:
                self._hold_back(value, kept, layout)
        return self.copies[value].get(layout) or self._reshard(value, layout, source, purpose)

    def _hold_back(self, value: Value, kept: Layout, wanted: Layout) -> None:
        """Forgets an idle value's copies, and keeps XLA from gathering it long before its use."""
        idle, self.last_read[value] = self.clock - self.last_read.get(value, -_NEARBY), self.clock
        if idle < _NEARBY:
            return
        held = self.copies[value][kept]
        self.copies[value] = {kept: held}
        is_gathered = len(wanted.split_axes) < len(kept.split_axes)
        if is_gathered and len(self.products) > 1 and isinstance(value.dtype, np.dtype) and not value.on_host:
            # The gather can still run beside the latest product.
            inputs, outputs = (held, self.products[-2]), self._define([value], [kept])
            self.steps.append(Step("wait", Marker.WAIT, inputs, outputs, Source(), Work.FUSED))

    def _reshard(self, value: Value, target: Layout, source: Source, purpose: str) -> Buffer:
        copies, itemsize = self.copies[value], value.dtype.itemsize
        routes = (route(value.shape, itemsize, layout, target, self.machine) for layout in copies)
        for hop in min(routes, key=lambda found: found.seconds).hops:
            if hop.after not in copies:
                before, after = copies[hop.before], Buffer.of(value, hop.after, self.grid)
                transfers = _hop_transfers(hop, value.shape, value.dtype, self.grid)
                seconds = _hop_seconds(hop, value.shape, itemsize, self.machine)
                seconds += host_round_trip(after.nbytes) if value.on_host else 0.0
                step = Step(hop.kind, Reshard((hop,)), (before,), (after,), source, Work.FUSED, seconds)
                if transfers:
                    step.work, step.transfers = Work.KERNEL, transfers
                    step.reason = f"{before} to {after} for {purpose}"
                    if hop.kind in ("psum", "psum_scatter") and value in self.origins:
                        step.source, step.reason = self.origins[value].source, f"sums {before} into {after}"
                self.steps.append(step)
                copies[hop.after] = after
        return copies[target]

    def _structural(self, op: Op, inputs: tuple[Buffer, ...], outputs: tuple[Buffer, ...]) -> Step:
        if op.name == "shard_map":
            body = self._on_each_device(op.params["body"])
            return Step(op.name, Call(), inputs, outputs, op.source, bodies=(body,))
        if not op.regions:
            marker = Marker.BARRIER if op.name == "optimization_barrier" else Marker.PIN
            return Step(op.name, marker, inputs, outputs, op.source, Work.VIEW)
        control = op.control

        def inside(region: Program, gives_results: bool) -> Schedule:
            arguments = list(map(_of_one_trip, control.entering(inputs), region.inputs))
            results = list(map(_of_one_trip, outputs, region.outputs)) if gives_results else None
            scheduler = _Scheduler(self.decisions, self.catalog)
            return scheduler.region(region, arguments, results, f"the {op.name}'s result")

        bodies = [inside(region, True) for region in control.bodies(op.regions)]
        tests = [self._with_verdict(op, inside(test, False), *bodies) for test in op.regions[: control.tests]]
        return Step(
            op.name, control, inputs, outputs, op.source, bodies=(*tests, *bodies), regions=op.regions
        )

    def _with_verdict(self, op: Op, test: Schedule, body: Schedule) -> Schedule:
        """A device may stop when its own rows are done only if it carries no others, and works alone."""
        (rows,) = test.outputs
        if not rows.layout.split_axes:
            return test
        carries = [body.outputs[i] for i in op.control.by_rows]
        has_own_rows = all(carry.layout.dims[: rows.value.ndim] == rows.layout.dims for carry in carries)
        works_alone = not any(
            step.transfers or step.has_effects for step in (*test.every_step(), *body.every_step())
        )
        agreeing = () if has_own_rows and works_alone else rows.layout.split_axes
        verdict = Buffer(Value((), rows.value.dtype), Layout.whole(0), ())
        step = Step("reduce_or", Verdict(agreeing), (rows,), (verdict,), op.source)
        if agreeing:
            transfers = transfers_of(lambda flag: exact_pmax(flag, agreeing), [verdict.struct], self.grid)
            self._add_transfers(step, transfers, "whether the loop goes on")
        return Schedule(test.inputs, (*test.steps, step), (verdict,))


def _of_one_trip(outer: Buffer, inner: Value) -> Layout:
    """A scan's body sees one row of each stacked value."""
    return Layout(outer.layout.dims[outer.value.ndim - inner.ndim :], outer.layout.pending)


def _size(buffer: Buffer) -> int:
    return buffer.value.size
