"""Sums bags of looked-up rows, and adds their gradients to a table, a few members of each bag at a time.

The compiler would store the row of every member first, in an array far larger than the caches.
"""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxshard.collectives.blocks import block_of
from jaxshard.cost.hardware import Machine
from jaxshard.ir.layout import PENDING
from jaxshard.rules.rule import Work
from jaxshard.schedule.cuts import Cut, Cutter
from jaxshard.schedule.steps import Buffer, Schedule, Step

_ROWS = {"reduce_sum": 0, "scatter-add": 2}  # the operand that holds a row for every member
_BLOCK = 1 << 19  # bytes
_LEAST_BLOCKS = 4

Chain = dict[Step, Cut]  # in order


def bags_in_blocks(schedule: Schedule, machine: Machine) -> Schedule:
    ends = [step for step in schedule.steps if step.name in _ROWS and _is_large(step)]
    if not ends:
        return schedule
    readers = Counter([b for step in schedule.steps for b in step.inputs] + list(schedule.outputs))
    sole = {b: step for step in schedule.steps if _is_light(step) for b in step.outputs if readers[b] == 1}
    replaced: dict[Step, Step | None] = {}
    for end in ends:
        rows = end.inputs[_ROWS[end.name]]
        for dim, size in reversed(list(enumerate(rows.shape))):
            fewest = min(rows.nbytes // _BLOCK, size)
            count = next((n for n in range(fewest, 8 * fewest) if size % n == 0), 1)
            cutter = Cutter(machine, count, adds=True)
            if count >= _LEAST_BLOCKS and (chain := _chain(end, dim, sole, cutter)):
                replaced |= {**dict.fromkeys(chain), end: _looped(chain, count)}
                break
    steps = filter(None, (replaced.get(step, step) for step in schedule.steps))
    return dataclasses.replace(schedule, steps=tuple(steps))


def _is_large(end: Step) -> bool:
    """Narrow floats are left out, since their running sum would round in every trip."""
    rows = end.inputs[_ROWS[end.name]]
    return rows.nbytes >= _LEAST_BLOCKS * _BLOCK and rows.value.dtype.itemsize >= 4


def _is_light(step: Step) -> bool:
    is_fused = step.work in (Work.FUSED, Work.VIEW) or step.name == "gather"
    return is_fused and step.site is not None and len(step.outputs) == 1 and not step.has_effects


def _chain(end: Step, dim: int, sole: dict[Buffer, Step], cutter: Cutter) -> Chain:
    """`end`, and the steps that make its rows for it alone. Empty if the rows would be stored anyway."""
    rows, last = end.inputs[_ROWS[end.name]], cutter.cut(end, {_ROWS[end.name]: dim})
    if last is None or last.states[-1] != PENDING:
        return {}
    cuts = [(end, last)]
    for step, cut in cuts:
        for buffer, state in zip(step.inputs, cut.states):
            if state >= 0 and buffer.nbytes * _LEAST_BLOCKS > rows.nbytes:
                maker = sole.get(buffer)
                if maker is None or (earlier := cutter.cut(maker, {len(maker.inputs): state})) is None:
                    return {}
                cuts.append((maker, earlier))
    has_lookup = any(step.name in ("gather", "scatter-add") for step, _ in cuts)
    return dict(reversed(cuts)) if has_lookup else {}


def _looped(chain: Chain, count: int) -> Step:
    *_, end = chain
    made, (result,) = {step.outputs[0] for step in chain}, end.outputs
    inputs = tuple(dict.fromkeys(b for step in reversed(chain) for b in step.inputs if b not in made))

    def run(*shards: Any) -> Sequence[Any]:
        def add_block(number: Any, total: Any) -> Any:
            held = dict(zip(inputs, shards))
            block = lambda b, dim: held[b] if b in made or dim < 0 else block_of(held[b], number, count, dim)
            for step, cut in chain.items():
                operands = [total if s == PENDING else block(b, s) for b, s in zip(step.inputs, cut.states)]
                (held[step.outputs[0]],) = cut.run(number, *operands)
            return total + held[result] if end.name == "reduce_sum" else held[result]

        first = jnp.zeros(result.shape, result.value.dtype) if end.name == "reduce_sum" else shards[0]
        return [lax.fori_loop(jnp.int32(0), jnp.int32(count), add_block, first)]

    return Step("bags", run, inputs, end.outputs, end.source, end.work)
