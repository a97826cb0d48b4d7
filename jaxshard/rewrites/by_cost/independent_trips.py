"""Finds scans whose trips do not depend on each other, so that devices can share the trips out."""

from collections import defaultdict
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax

from jaxshard.ir.builder import Builder
from jaxshard.ir.program import Op, Program, Value
from jaxshard.ir.regions import Scan
from jaxshard.ir.tracing import inline
from jaxshard.ir.traits import Trait
from jaxshard.rules.maps import Map, run_map
from jaxshard.rules.rule import can_be_pending


def independent_trips(builder: Builder, op: Op) -> Sequence[Value] | None:
    """A scan whose carries are counters, or sums that the body never reads, becomes a `map`."""
    scan = op.apply
    if not isinstance(scan, Scan) or scan.length < 2 or not op.has(Trait.PURE):
        return None
    (body,) = op.regions
    first, end, length, readers = scan.consts, scan.carried.stop, scan.length, defaultdict(list)
    for inner in body.ops:
        for position, value in enumerate(inner.inputs):
            readers[value].append((inner, position))
    carries = list(zip(op.inputs[first:end], body.inputs[first:end], body.outputs))
    strides = [_stride(readers, before, after) for _, before, after in carries]
    sums = [carry for carry, stride in zip(carries, strides) if stride is None]
    if not all(_is_running_sum(readers, body, before, after) for _, before, after in sums):
        return None

    def count(start: Value, stride: Value) -> list[Value]:
        order = -1 if scan.reverse else 1
        steps = lambda a, b: (
            a + b * lax.iota(a.dtype, length)[::order],
            a + b * jnp.asarray(length).astype(a.dtype),
        )
        return inline(builder, op.source, steps, start, stride)

    counted = {before: count(start, s) for (start, before, _), s in zip(carries, strides) if s is not None}
    inputs = (*body.inputs[:first], *(before for _, before, _ in sums), *counted, *body.inputs[end:])
    stacked = op.outputs[len(carries) :]
    inner_body = Program(inputs, body.ops, (*(after for *_, after in sums), *body.outputs[len(carries) :]))
    totals = tuple(Value(start.shape, start.dtype) for start, *_ in sums)
    operands = (*op.inputs[:first], *(counts for counts, _ in counted.values()), *op.inputs[end:])
    control = Map(consts=first, length=length, totals=tuple(total.struct for total in totals))
    params = {"body": inner_body, "control": control}
    found = iter(builder.add(Op("map", params, operands, totals + stacked, run_map, op.source)))

    def final(start: Value, before: Value) -> Value:
        if before in counted:
            return counted[before][1]
        total = next(found)
        return total if builder.fill_of(start) == 0 else inline(builder, op.source, lax.add, start, total)[0]

    return [*[final(start, before) for start, before, _ in carries], *found]


type Readers = dict[Value, list[tuple[Op, int]]]


def _stride(readers: Readers, before: Value, after: Value) -> Value | None:
    """The constant that each trip adds to an integer counter."""
    for op, position in readers[before]:
        is_step = op.name == "add" and op.outputs[0] is after and op.inputs[1 - position].constant is not None
        if is_step and not before.ndim and jnp.issubdtype(before.dtype, jnp.integer):
            return op.inputs[1 - position]
    return None


def _is_running_sum(readers: Readers, body: Program, value: Value, after: Value) -> bool:
    if not can_be_pending(value):
        return False
    while value is not after:
        if len(readers[value]) != 1 or value in body.outputs:
            return False
        ((op, position),) = readers[value]
        if position not in op.accumulators or op.outputs[0].shape != value.shape:
            return False
        value = op.outputs[0]
    return not readers[after] and body.outputs.count(after) == 1
