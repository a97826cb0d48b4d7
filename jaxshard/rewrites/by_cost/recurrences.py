"""Lets devices share out the trips of a scan whose carries are affine, as in linear attention.

If each trip gives `gain * carry + term`, where neither depends on a carry, the scan comes apart in three: a
loop that makes the gains and terms, a `recurrence` that gives the state entering each trip, and a loop that
makes the scan's results from those states. The trips of both loops are independent.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxshard.ir.builder import Builder
from jaxshard.ir.program import Op, Program, Value, needed_for
from jaxshard.ir.regions import Scan
from jaxshard.ir.tracing import inline
from jaxshard.ir.traits import Trait
from jaxshard.rewrites.by_cost.independent_trips import independent_trips
from jaxshard.rules.recurrences import recurrence


def affine_carries(builder: Builder, op: Op) -> Sequence[Value] | None:
    scan = op.apply
    if not isinstance(scan, Scan) or not scan.carries or scan.length < 2 or not op.has(Trait.PURE):
        return None
    (body,), carried = op.regions, slice(scan.consts, scan.carried.stop)
    if (coefficients := _coefficients(op, body, body.inputs[carried])) is None:
        return None

    def over_trips(program: Program, stacks: Sequence[Value]) -> Sequence[Value]:
        results = tuple(Value((scan.length, *row.shape), row.dtype) for row in program.outputs)
        operands, control = (*op.inputs[: scan.consts], *stacks), copy.replace(scan, carries=0)
        loop = copy.replace(op, apply=control, inputs=operands, outputs=results, regions=(program,))
        return independent_trips(builder, loop) or ()

    stacks = op.inputs[carried.stop :]
    made, lasts, states = over_trips(coefficients, stacks), [], []
    for first, gains, terms in zip(op.inputs[carried], made[::2], made[1::2]):
        results = Value(first.shape, first.dtype), Value(terms.shape, terms.dtype)
        solved = Op(
            "recurrence", {"reverse": scan.reverse}, (first, gains, terms), results, recurrence, op.source
        )
        last, entering = builder.add(solved)
        lasts.append(last)
        states.append(entering)
    outputs = body.outputs[scan.carries :]
    rest = Program(body.inputs, tuple(needed_for(body.ops, outputs)), outputs)
    return [*lasts, *over_trips(rest, [*states, *stacks])]


def _coefficients(scan: Op, body: Program, carries: Sequence[Value]) -> Program | None:
    """A program of the body's other inputs that gives each carry's gain and term, if all are affine."""
    # Narrow floats round in every trip, and in another order they would round far differently.
    if not all(jnp.issubdtype(carry.dtype, jnp.inexact) and carry.dtype.itemsize >= 4 for carry in carries):
        return None
    builder, dependent = Builder(), set(carries)
    # Each value that is affine in one carry: that carry, the gain, and the term or None.
    affine: dict[Value, tuple[Value, Value, Value | None]] = {
        carry: (carry, builder.constant(np.ones((), carry.dtype)), None) for carry in carries
    }
    for op in needed_for(body.ops, body.outputs[: len(carries)]):
        if dependent.isdisjoint(op.inputs):
            builder.ops.append(op)
            continue
        dependent.update(op.outputs)
        if (found := _through(builder, op, affine, dependent)) is None:
            return None
        affine[op.outputs[0]] = found
    results = []
    for carry, new in zip(carries, body.outputs):
        origin, gain, term = affine.get(new, (None, None, None))
        if origin is not carry or gain is None:
            return None
        term = term or builder.constant(np.zeros((), carry.dtype))
        shaped = lambda gain, term, shape=carry.shape: (
            jnp.array(gain, ndmin=len(shape)),
            jnp.broadcast_to(term, shape),
        )
        results += inline(builder, scan.source, shaped, gain, term)
    return builder.finish([value for value in body.inputs if value not in carries], results)


def _through(builder: Builder, op: Op, affine: Mapping[Value, Any], dependent: set[Value]) -> Any:
    """The result's carry, gain and term, if `op` scales an affine operand or adds to it."""
    places = [i for i, value in enumerate(op.inputs) if value in dependent]
    carry, gain, term = affine[op.inputs[places[0]]]
    if len(places) > 1 or op.outputs[0].struct != carry.struct or not op.has(Trait.ELEMENTWISE):
        return None

    def applied(value: Value) -> Value:
        operands = [value if i in places else operand for i, operand in enumerate(op.inputs)]
        apply = lambda *xs: op.apply(*jnp.broadcast_arrays(*xs), **op.params)
        return inline(builder, op.source, apply, *operands)[0]

    if op.name in ("mul", "neg") or (op.name == "div" and places == [0]):
        return carry, applied(gain), term and applied(term)
    if places[0] in op.accumulators:
        return carry, gain, applied(term or builder.constant(np.zeros((), carry.dtype)))
    return None
