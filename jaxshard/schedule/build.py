"""Spells out decisions as steps: each operation on its shards, and the reshards between them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshard.collectives.extremes import exact_pmax
from jaxshard.collectives.hops import take_hop
from jaxshard.collectives.routes import Hop, hop_seconds, route
from jaxshard.cost.traffic import Transfer, transfers_of
from jaxshard.ir.layout import Axes, Grid, Layout
from jaxshard.ir.program import Op, Program, Shape, Value
from jaxshard.ir.regions import expected_trips
from jaxshard.ir.source import Source
from jaxshard.rules.catalog import STRUCTURAL, Catalog, carried
from jaxshard.rules.maps import local_trips
from jaxshard.rules.rule import Work
from jaxshard.rules.site import Site
from jaxshard.schedule.steps import Buffer, Schedule, Step, without_unused
from jaxshard.search.problem import Decisions

_NEARBY = 48  # operations: how long a frugal schedule holds a copy in another layout than the kept one


def build(program: Program, decisions: Decisions, catalog: Catalog) -> Schedule:
    return _Scheduler(decisions, catalog).region(program, decisions.inputs, decisions.outputs, "the result")


def _after(shard: Any, earlier: Any) -> list[Any]:
    """`shard`, once `earlier` is there. The CPU compiler drops a barrier before it orders operations."""
    first = earlier[(0,) * earlier.ndim].real
    return [jnp.where((first > 1) & (first < 0), jnp.zeros_like(shard), shard)]


def barrier(*shards: Any) -> Sequence[Any]:
    return lax.optimization_barrier(shards)


@functools.lru_cache(maxsize=1 << 12)
def _hop_runner(
    hop: Hop, shape: Shape, dtype: Any, grid: Grid
) -> tuple[Callable[..., Any], tuple[Transfer, ...]]:
    run = lambda x: [take_hop(x, hop, shape, grid)]
    shard = jax.ShapeDtypeStruct(hop.before.local_shape(shape, grid), dtype)
    return run, () if hop.is_local else transfers_of(run, [shard], grid)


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
        return without_unused(arguments, self.steps, results)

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
        if op.name in ("dot_general", "conv_general_dilated") and op.outputs[0].size:
            self.products.append(outputs[0])
        if op.name in STRUCTURAL:
            step = self._structural(op, inputs, outputs)
        else:
            choices = self.catalog[op]
            choice = choices.find(layouts)
            site, seconds = choices.site(choice), float(choices.compute_seconds[choice])
            step = Step(op.name, site, inputs, outputs, op.source, site.rule.work, seconds, site=site)
            if transfers := choices.transfers(choice):
                self._add_transfers(
                    step, transfers, f"{op.name} across the split of {max(inputs or outputs, key=_size)}"
                )
            if op.name == "map":
                step = self._with_whole_body(step, site)
        step.has_effects = op.has_effects
        self.steps.append(step)

    def _with_whole_body(self, step: Step, site: Site) -> Step:
        """Each device runs its trips of a `map` alone. As a schedule, the body's time and memory count."""
        body, trips = site.op.params["body"], local_trips(site)
        whole = lambda values: tuple(Layout.whole(value.ndim) for value in values)
        ops = {op: whole(op.inputs + op.outputs) for op in body.walk()}
        unsplit = Decisions(whole(body.inputs), whole(body.outputs), ops, {})
        run = lambda turn, *shards: site.bind(*shards, turn=turn, length=trips)
        return dataclasses.replace(
            step, run=run, seconds=0.0, site=None, bodies=(build(body, unsplit, self.catalog),), trips=trips
        )

    def _add_transfers(self, step: Step, transfers: tuple[Transfer, ...], reason: str) -> None:
        step.transfers, step.reason = transfers, reason
        step.seconds += sum(self.machine.transfer_seconds(axes, count) for _, axes, count in transfers)

    def _read(self, value: Value, layout: Layout, source: Source, purpose: str) -> Buffer:
        copies, kept = self._copies(value), self.decisions.kept.get(value)
        if kept is not None:
            if kept not in copies:
                self._reshard(value, kept, source, purpose)
            if self.decisions.is_frugal:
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
        if is_gathered and len(self.products) > 1 and isinstance(value.dtype, np.dtype):
            # The gather can still run beside the latest product.
            inputs, outputs = (held, self.products[-2]), self._define([value], [kept])
            self.steps.append(Step("wait", _after, inputs, outputs, Source(), Work.FUSED))

    def _reshard(self, value: Value, target: Layout, source: Source, purpose: str) -> Buffer:
        copies, itemsize = self.copies[value], value.dtype.itemsize
        routes = (route(value.shape, itemsize, layout, target, self.machine) for layout in copies)
        for hop in min(routes, key=lambda found: found.seconds).hops:
            if hop.after not in copies:
                before, after = copies[hop.before], Buffer.of(value, hop.after, self.grid)
                run, transfers = _hop_runner(hop, value.shape, value.dtype, self.grid)
                seconds = _hop_seconds(hop, value.shape, itemsize, self.machine)
                step = Step(hop.kind, run, (before,), (after,), source, Work.FUSED, seconds, hop=hop)
                if transfers:
                    step.work, step.transfers, step.reason = (
                        Work.KERNEL,
                        transfers,
                        f"{before} to {after} for {purpose}",
                    )
                    if hop.kind in ("psum", "psum_scatter") and value in self.origins:
                        step.source, step.reason = self.origins[value].source, f"sums {before} into {after}"
                self.steps.append(step)
                copies[hop.after] = after
        return copies[target]

    def _structural(self, op: Op, inputs: tuple[Buffer, ...], outputs: tuple[Buffer, ...]) -> Step:
        if not op.regions:
            run = barrier if op.name == "optimization_barrier" else lambda *shards: shards
            return Step(op.name, run, inputs, outputs, op.source, Work.VIEW)
        # A scan's body sees one row of each stacked value.
        inside = lambda buffers, values: [
            Layout(b.layout.dims[b.value.ndim - v.ndim :], b.layout.pending) for b, v in zip(buffers, values)
        ]
        bodies = []
        for i, region in enumerate(op.regions):
            results = None if op.name == "while" and i == 0 else inside(outputs, region.outputs)
            arguments = inside(inputs[op.name == "cond" :], region.inputs)
            bodies.append(
                _Scheduler(self.decisions, self.catalog).region(
                    region, arguments, results, f"the {op.name}'s result"
                )
            )
        if op.name == "while":
            bodies[0] = self._with_verdict(op, *bodies)
        run = functools.partial(op.apply, **op.params)
        return Step(
            op.name,
            run,
            inputs,
            outputs,
            op.source,
            bodies=tuple(bodies),
            trips=expected_trips(op),
            carried=carried(op),
        )

    def _with_verdict(self, op: Op, test: Schedule, body: Schedule) -> Schedule:
        """Each device stops when its own rows are done, unless the loop has collectives to keep in step."""
        (rows,) = test.outputs
        if not rows.layout.split_axes:
            return test
        steps = (*test.every_step(), *body.every_step())
        agreeing = rows.layout.split_axes if any(step.transfers or step.has_effects for step in steps) else ()
        run = functools.partial(_any_row, rows, agreeing)
        verdict = Buffer(Value((), rows.value.dtype), Layout.whole(0), ())
        step = Step("reduce_or", run, (rows,), (verdict,), op.source)
        self._add_transfers(step, transfers_of(run, [rows.struct], self.grid), "whether the loop goes on")
        return Schedule(test.inputs, (*test.steps, step), (verdict,))


def _size(buffer: Buffer) -> int:
    return buffer.value.size


def _any_row(rows: Buffer, agreeing: Axes, active: Any) -> list[Any]:
    for dim, axes in enumerate(rows.layout.dims):
        if axes:
            row = lax.broadcasted_iota(int, rows.shape, dim) + lax.axis_index(axes) * rows.shape[dim]
            active &= row < rows.value.shape[dim]
    return [exact_pmax(jnp.any(active), agreeing) if agreeing else jnp.any(active)]
