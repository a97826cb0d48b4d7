"""Computes an update of an array's interior on the whole array, and masks the rim.

An interior has a few rows less, so its shards line up with neither the operand's nor the result's, and
each change of shape is an exchange and a copy. In the array's own frame, a stencil is one fused loop.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshard.builder import Builder
from jaxshard.program import Op, Program, Shape, Value
from jaxshard.rules.dynamic import known_start
from jaxshard.rules.elementwise import ELEMENTWISE
from jaxshard.rules.shifts import shifts
from jaxshard.rules.slicing import box_of
from jaxshard.simplify.rewriting import in_regions, merge_siblings, where_named
from jaxshard.simplify.stencils import covers_most
from jaxshard.source import Source
from jaxshard.trace import inline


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


_DEEPEST = 64  # operations between a slice and the update


class _Frame:
    def __init__(self, builder: Builder, source: Source) -> None:
        self.builder, self.source = builder, source
        self.placed = functools.cache(self._placed)
        self._depth = 0

    def _placed(self, value: Value, corner: Shape, shape: Shape) -> Value:
        """An array of `shape` that holds `value` from `corner` on, and anything around it."""
        if value.shape == shape:
            if not any(corner):
                return value
            shift = Op(
                "shifts", {"offsets": (corner,)}, (value,), (_like(value, shape),), shifts, self.source
            )
            return self.builder.add(shift)[0]
        op, self._depth = self.builder.producers.get(value), self._depth + 1
        found = self._through(op, value, corner, shape) if op and self._depth < _DEEPEST else None
        self._depth -= 1
        widths = [(first, size - first - held, 0) for first, size, held in zip(corner, shape, value.shape)]
        pad = lambda x: lax.pad(x, jnp.zeros((), x.dtype), widths)
        return found or inline(self.builder, self.source, pad, value)[0]

    def _through(self, op: Op, value: Value, corner: Shape, shape: Shape) -> Value | None:
        if op.name in ("slice", "slices"):
            starts, _, strides = (
                op.params["boxes"][op.outputs.index(value)] if op.params.get("boxes") else box_of(op)
            )
            if set(strides) != {1} or not covers_most(value.shape, op.inputs[0].shape):
                return None
            return self.placed(op.inputs[0], tuple(int(a - b) for a, b in zip(corner, starts)), shape)
        if op.name not in (*ELEMENTWISE, "broadcast_in_dim") or len(op.outputs) > 1:
            return None

        def operand(x: Value) -> Value:
            """A dimension of size 1 is the same everywhere, so it need not move."""
            dims = op.params.get("broadcast_dimensions", range(x.ndim))
            frame = [(0, 1) if size == 1 else (corner[dim], shape[dim]) for dim, size in zip(dims, x.shape)]
            return self.placed(x, *zip(*frame)) if frame else x

        params = {**op.params, "shape": shape} if op.name == "broadcast_in_dim" else op.params
        inputs, outputs = tuple(map(operand, op.inputs)), (_like(value, shape),)
        return self.builder.add(dataclasses.replace(op, params=params, inputs=inputs, outputs=outputs))[0]


def _like(value: Value, shape: Shape) -> Value:
    return Value(shape, value.dtype)
