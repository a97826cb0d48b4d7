"""Runs loops and branches, given a function for each region. `program.Op` describes the operands."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxshard.ir.program import Op

Region = Callable[..., Sequence[Any]]

UNKNOWN_TRIPS = 16  # what a `while` counts as in costs and in plans


def expected_trips(op: Op) -> int:
    return UNKNOWN_TRIPS if op.name == "while" else op.params.get("length", 1)


def run_scan(
    body: Region, *operands: Any, consts: int, carries: int, length: int, reverse: bool, unroll: int
) -> list[Any]:
    def turn(carried: list[Any], rows: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        results = list(body(*operands[:consts], *carried, *rows))
        return results[:carries], results[carries:]

    initial, stacked = list(operands[consts : consts + carries]), operands[consts + carries :]
    final, collected = lax.scan(turn, initial, stacked, length, reverse, unroll)
    return final + collected


def run_while(test: Region, body: Region, *operands: Any, consts: int) -> list[Any]:
    fixed = operands[:consts]
    return lax.while_loop(
        lambda carried: jnp.any(test(*fixed, *carried)[0]),
        lambda carried: list(body(*fixed, *carried)),
        list(operands[consts:]),
    )


def run_cond(*regions_and_operands: Any, branches: int, platforms: Sequence[Any] | None) -> list[Any]:
    regions, (index, *operands) = regions_and_operands[:branches], regions_and_operands[branches:]
    if platforms is None:
        return lax.switch(index, regions, *operands)
    # A branch for another platform may not even lower here, so it must stay marked as such.
    named = {name: region for names, region in zip(platforms, regions) for name in names or ("default",)}
    return lax.platform_dependent(*operands, **named)
