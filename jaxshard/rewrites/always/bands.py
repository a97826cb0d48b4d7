"""Tells gathers and scatters whose indices are known, and stay near a line, which rows they touch.

The indices are computed here with NumPy, and only their bands are kept. The program still computes its own.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping

import numpy as np
from jax import lax

from jaxshard.ir.constants import evaluate, is_integral, needs_no_xla
from jaxshard.ir.program import Op, Program, Value, needed_for
from jaxshard.ir.traits import Trait
from jaxshard.rewrites.always.hints import with_hint
from jaxshard.rewrites.rewriting import with_replaced
from jaxshard.rules.bands import Band
from jaxshard.rules.indexing import SCATTERS, Access
from jaxshard.rules.rule import can_be_pending

_MOST_ELEMENTS = 1 << 23  # of an array that is computed here
_MOST_HELD_PER_READ = 4  # a window is a copy of a shard, which a few lookups do not repay
_PARTS = 8  # a band is kept if it is narrow enough for this many devices


type _Maker = Callable[[], np.ndarray]


def add_bands(program: Program) -> Program:
    return _Known(program, {}).hinted


class _Known:
    """The integers of one region that follow from constants, and from the inputs that are `given`."""

    def __init__(self, program: Program, given: Mapping[Value, _Maker]) -> None:
        self._given, self._values, self._recipe = given, set(given), list[Op]()
        self._rows: dict[Value, _Maker] = {}  # stacks of one known row, as a scan saves for its gradient
        self._bands: dict[Hashable, tuple[Band, ...]] = {}  # layers that share bands share their choices
        hinted = {op: new for op in program.ops if (new := self._visit(op)) is not op}
        self.hinted = with_replaced(program, hinted)

    def maker(self, value: Value) -> _Maker | None:
        is_known = value.constant is not None or value in self._values
        return functools.partial(self._compute, value) if is_known else None

    def _visit(self, op: Op) -> Op:
        if op.regions:
            return self._visit_regions(op)
        if all(map(self.maker, op.inputs)) and _is_quick(op):
            self._values.update(op.outputs)
            self._recipe.append(op)
        elif _takes_bands(op) and (make := self.maker(op.inputs[1])):
            if (key := (op.inputs[1], op.signature())) not in self._bands:
                self._bands[key] = tuple(_bands(op, make()))
            return with_hint(op, "bands", self._bands[key]) if self._bands[key] else op
        return op

    def _visit_regions(self, op: Op) -> Op:
        control = op.control
        operands = control.entering(op.inputs)
        makers = [*map(self.maker, operands[: control.consts]), *[None] * control.carries]
        if control.length is not None:
            makers += map(self._rows.get, operands[len(makers) :])
        inside = [
            _Known(region, {value: make for value, make in zip(region.inputs, makers) if make})
            for region in op.regions
        ]
        if control.length is not None:
            stacks = list(zip(op.outputs, op.regions[0].outputs))[control.carries :]
            self._rows |= {stack: make for stack, row in stacks if (make := inside[0].maker(row))}
        regions = tuple(known.hinted for known in inside)
        return op if regions == op.regions else dataclasses.replace(op, regions=regions)

    def _compute(self, wanted: Value) -> np.ndarray:
        arrays: dict[Value, np.ndarray] = {}

        def read(value: Value) -> np.ndarray:
            if value not in arrays:
                arrays[value] = self._given[value]() if value.constant is None else value.constant
            return arrays[value]

        for op in needed_for(self._recipe, [wanted]):
            (result,) = op.outputs
            if op.name == "iota":
                counts = np.indices(result.shape, sparse=True)[op.params["dimension"]]
                arrays[result] = np.broadcast_to(counts.astype(result.dtype), result.shape)
            else:
                (arrays[result],) = evaluate(op, list(map(read, op.inputs)))
        return read(wanted)


def _is_quick(op: Op) -> bool:
    is_integer = needs_no_xla(op) or (op.name == "iota" and is_integral(op.outputs[0]))
    return is_integer and op.outputs[0].size <= _MOST_ELEMENTS


def _takes_bands(op: Op) -> bool:
    """What a scatter adds to a halo goes back to the rows' owner, as a part of a sum of floats."""
    adds = op.name in SCATTERS and op.has(Trait.ACCUMULATES)
    adds_floats = adds and can_be_pending(op.inputs[0]) and not is_integral(op.inputs[0])
    if not (adds_floats or op.name == "gather"):
        return False
    table, indices, rows, *_ = op.inputs + op.outputs
    return 0 < indices.size <= _MOST_ELEMENTS and table.size <= _MOST_HELD_PER_READ * rows.size


def _bands(op: Op, indices: np.ndarray) -> Iterator[Band]:
    access, mode, modes = Access(op), op.params["mode"], lax.GatherScatterMode
    clamps = mode != modes.FILL_OR_DROP if op.name == "gather" else mode == modes.CLIP
    for column, dim in enumerate(access.indexed):
        size, span = access.shape[dim], access.window[dim]
        wanted = indices[..., column].astype(np.int64)
        for _, along in access.listed:
            if not 0 < span < size or (count := wanted.shape[along]) == 1:
                continue
            rows = wanted.clip(0, size - span)
            if not clamps:  # an index that is dropped may as well point at its device's own rows
                diagonal = np.indices(rows.shape, sparse=True)[along] * (size - span + 1) // count
                rows = np.where(rows == wanted, rows, diagonal)
            if (band := Band(int(dim), along, rows, span, size)).fits(min(count, _PARTS)):
                yield band
