"""Sums bags of looked-up rows, and adds their gradients to a table, a few members of each bag at a time.

The compiler would store the row of every member first, in an array far larger than the caches.
"""

import copy
from collections import Counter
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxshard.cost.hardware import Machine
from jaxshard.ir.layout import PENDING
from jaxshard.ir.regions import Control, Region
from jaxshard.rules.rule import Work
from jaxshard.rules.site import Site
from jaxshard.schedule.cuts import Cut, Cutter
from jaxshard.schedule.steps import Buffer, Schedule, Step

_ROWS = {"reduce_sum": 0, "scatter-add": 2}  # the operand that holds a row for every member
_BLOCK = 1 << 19  # bytes
_LEAST_BLOCKS = 4

type Chain = dict[Step, Cut]  # in order


@dataclass(frozen=True, kw_only=True)
class SumOverBlocks(Control):
    """The body takes a block's number last. It adds to the one carry, or else gives that block's part."""

    blocks: int
    total: jax.ShapeDtypeStruct

    @property
    def trips(self) -> int:
        return self.blocks

    def __call__(self, body: Region, *operands: Any) -> list[Any]:  # type: ignore[override]
        def add_block(number: Any, total: Any) -> Any:
            if self.carries:
                return body(*operands[: self.consts], total, number)[0]
            return total + body(*operands, number)[0]

        first = operands[-1] if self.carries else jnp.zeros(self.total.shape, self.total.dtype)
        return [lax.fori_loop(jnp.int32(0), jnp.int32(self.blocks), add_block, first)]


def bags_in_blocks(schedule: Schedule, machine: Machine) -> Schedule:
    ends = [
        step
        for step in schedule.steps
        if step.name in _ROWS and isinstance(step.action, Site) and _is_large(step)
    ]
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
                replaced |= {**dict.fromkeys(chain), end: _looped(chain, cutter)}
                break
    steps = filter(None, (replaced.get(step, step) for step in schedule.steps))
    return schedule.with_steps(steps)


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


def _looped(chain: Chain, cutter: Cutter) -> Step:
    *_, end = chain
    made, last = {step.outputs[0] for step in chain}, chain[end]
    is_in_place = last.states[0] == PENDING
    if is_in_place:  # the table that is added to may also be one that is read
        del chain[end]
        chain[copy.replace(end, inputs=(total := copy.copy(end.inputs[0]), *end.inputs[1:]))] = last
        made.add(total)
    shared = list(dict.fromkeys(buffer for step in chain for buffer in step.inputs if buffer not in made))
    body = cutter.body(chain, {}, [*shared, total] if is_in_place else shared, end.outputs)
    control = SumOverBlocks(
        consts=len(shared), carries=is_in_place, blocks=cutter.count, total=end.outputs[0].struct
    )
    inputs = (*shared, *end.inputs[: control.carries])
    return Step("bags", control, inputs, end.outputs, end.source, bodies=(body,))
