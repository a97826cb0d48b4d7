"""Computes an update of an array's interior on the whole array, and masks the rim.

An interior has a few rows less, so its shards line up with neither the operand's nor the result's, and
each change of shape is an exchange and a copy. In the array's own frame, a stencil is one fused loop.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshard.ir.builder import Builder
from jaxshard.ir.program import Op, Program, Shape, Value
from jaxshard.ir.tracing import inline
from jaxshard.rewrites.always.stencils import covers_most
from jaxshard.rewrites.by_cost.reindexing import Reindexer
from jaxshard.rewrites.rewriting import in_regions, merge_siblings, where_named
from jaxshard.rules.dynamic import known_start
from jaxshard.rules.shifts import shifts
from jaxshard.rules.slicing import box_of


def align_stencils(program: Program) -> Program:
    aligned = where_named(("dynamic_update_slice", "pad"), _in_its_frame)(program)
    if aligned is program:
        return program
    return in_regions(aligned, lambda region: merge_siblings(region, _is_shift, _all_shifts))


def _is_shift(op: Op) -> bool:
    return op.name == "shifts"


def _all_shifts(group: Sequence[Op]) -> Op:
    offsets = tuple(offset for op in group for offset in op.params["offsets"])
    outputs = tuple(value for op in group for value in op.outputs)
    return dataclasses.replace(group[0], params={"offsets": offsets}, outputs=outputs)


def _in_its_frame(builder: Builder, op: Op) -> Sequence[Value] | None:
    shape = op.outputs[0].shape
    if op.name == "pad":
        (patch, rim), config = op.inputs, op.params["padding_config"]
        if any(gap or min(ends) <= -size for (*ends, gap), size in zip(config, patch.shape)):
            return None
        corner = tuple(int(before) for before, *_ in config)
    else:
        rim, patch, *starts = op.inputs
        if any(start.constant is None for start in starts):
            return None
        corner = tuple(known_start(s, n - size) for s, n, size in zip(starts, shape, patch.shape))
    if patch.shape == shape or not covers_most(patch.shape, shape) or not isinstance(rim.dtype, np.dtype):
        return None

    def masked(new: Any, old: Any) -> Any:
        inside = []
        for dim, (first, size) in enumerate(zip(corner, patch.shape)):
            if first > 0 or first + size < shape[dim]:
                row = lax.iota(np.int32, shape[dim])
                inside.append(lax.broadcast_in_dim((row >= first) & (row < first + size), shape, [dim]))
        return lax.select(functools.reduce(lax.bitwise_and, inside), new, jnp.broadcast_to(old, shape))

    placed = _Frame(builder, op.source).placed(patch, corner, shape)
    is_covered = all(a <= 0 and a + size >= n for a, size, n in zip(corner, patch.shape, shape))
    return [placed] if is_covered else inline(builder, op.source, masked, placed, rim)


class _Place(NamedTuple):
    """Rows from `first` on, among `size` rows. The others hold anything."""

    first: int
    size: int


class _Frame(Reindexer[_Place]):
    def size(self, change: _Place) -> int:
        return change.size

    def is_leaf(self, value: Value, changes: tuple[_Place | None, ...]) -> bool:
        """An array that fills the frame is shifted rather than computed again."""
        return self.shape(value, changes) == value.shape

    def at_leaf(self, value: Value, changes: tuple[_Place | None, ...]) -> Value:
        corner, shape = tuple(place.first if place else 0 for place in changes), self.shape(value, changes)
        if shape == value.shape:
            result = Value(shape, value.dtype)
            moved = Op("shifts", {"offsets": (corner,)}, (value,), (result,), shifts, self.source)
            return self.builder.add(moved)[0] if any(corner) else value
        if cut := self.builder.made_by(value, "slice", "slices"):
            starts, _, strides = (
                box_of(cut) if cut.name == "slice" else cut.params["boxes"][cut.outputs.index(value)]
            )
            if set(strides) == {1} and covers_most(value.shape, cut.inputs[0].shape):
                return self.placed(cut.inputs[0], np.subtract(corner, starts).tolist(), shape)
        widths = [(first, size - first - held, 0) for first, size, held in zip(corner, shape, value.shape)]
        padded = lambda x: lax.pad(x, jnp.zeros((), x.dtype), widths)
        return inline(self.builder, self.source, padded, value)[0]

    def placed(self, value: Value, corner: Sequence[int], shape: Shape) -> Value:
        return self(value, tuple(map(_Place, corner, shape)))
