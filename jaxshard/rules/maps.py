"""`map`: a loop with independent trips, of which each device runs its share with no collective inside.

It takes `consts` constants and then stacked values. It gives `sums` totals over all trips, then stacked
values. Its `body` takes the constants, the running totals and one row of each stacked value.
"""

from typing import Any

import jax.numpy as jnp

from jaxshard.ir.program import Op, Program
from jaxshard.ir.regions import Region, expected_trips, run_scan
from jaxshard.rules import rule_for
from jaxshard.rules.rule import Rule, builtin


def run_map(
    *operands: Any, body: Program, consts: int, sums: int, length: int, turn: Region | None = None
) -> list[Any]:
    """`turn` stands in for the body."""
    zeros = [jnp.zeros(total.shape, total.dtype) for total in body.outputs[:sums]]
    arrays = (*operands[:consts], *zeros, *operands[consts:])
    return run_scan(
        turn or body, *arrays, consts=consts, carries=sums, length=length, reverse=False, unroll=1
    )


@builtin("map")
def _map(op: Op, *, body: Program, consts: int, sums: int, length: int) -> Rule:
    def names(values: Any, unstacked: int) -> list[list[Any]]:
        return [
            ["trip" if i >= unstacked and d == 0 else None for d in range(v.ndim)]
            for i, v in enumerate(values)
        ]

    # A trip on padding would add to the totals, and a loop inside it need not end.
    pads_safely = not sums and all(
        inner.name not in ("while", "random_gamma", "random_poisson") for inner in body.walk()
    )
    return Rule(
        (names(op.inputs, consts), names(op.outputs, sums)),
        summed=["trip"],
        even=[] if pads_safely else ["trip"],
        flops=length * _flops(body),
        run=lambda site, *shards: site.bind(*shards, length=local_trips(site)),
    )


def local_trips(site: Any) -> int:
    return -(
        -site.op.params["length"]
        // site.grid.count({a for layout in site.layouts for a in layout.split_axes})
    )


def _flops(program: Program) -> float:
    return sum(
        expected_trips(op) * sum(map(_flops, op.regions)) if op.regions else rule_for(op).flops
        for op in program.ops
    )
