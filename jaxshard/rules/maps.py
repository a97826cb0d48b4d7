"""`map`: a loop with independent trips, of which each device runs its share with no collective inside.

The search does not look into its body, which is therefore a parameter and not a region.
"""

import copy
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from jaxshard.ir.program import Op, Program
from jaxshard.ir.regions import Control, Region, Scan
from jaxshard.ir.traits import Trait
from jaxshard.rules.registry import rule_for
from jaxshard.rules.rule import Rule, builtin
from jaxshard.rules.site import Site


@dataclass(frozen=True, kw_only=True)
class Map(Control):
    """Its first results are `totals` over all trips. The body takes them, as they stand, after the consts."""

    length: int
    totals: tuple[Any, ...]  # their shapes and dtypes

    def __call__(self, body: Region, *operands: Any) -> list[Any]:  # type: ignore[override]
        zeros = [jnp.zeros(total.shape, total.dtype) for total in self.totals]
        scan = Scan(consts=self.consts, carries=len(zeros), length=self.length)
        return scan(body, *operands[: self.consts], *zeros, *operands[self.consts :])


def run_map(*operands: Any, body: Program, control: Map) -> list[Any]:
    return control(body, *operands)


@builtin("map")
def _map(op: Op, *, body: Program, control: Map) -> Rule:
    def names(values: Any, unstacked: int) -> list[list[Any]]:
        return [
            ["trip" if i >= unstacked and d == 0 else None for d in range(v.ndim)]
            for i, v in enumerate(values)
        ]

    # A trip on padding would add to the totals.
    pads_safely = not control.totals and all(inner.has(Trait.TOTAL) for inner in body.ops)
    return Rule(
        (names(op.inputs, control.consts), names(op.outputs, len(control.totals))),
        summed=["trip"],
        even=[] if pads_safely else ["trip"],
        flops=control.length * _flops(body),
        run=lambda site, *shards: site.bind(*shards, control=share_of(site)),
    )


def share_of(site: Site) -> Map:
    """The loop that one device runs."""
    control = site.op.params["control"]
    parts = site.grid.count({axis for layout in site.layouts for axis in layout.split_axes})
    return copy.replace(control, length=-(-control.length // parts))


def _flops(program: Program) -> float:
    return sum(
        op.control.trips * sum(map(_flops, op.regions)) if op.regions else rule_for(op).flops
        for op in program.ops
    )
