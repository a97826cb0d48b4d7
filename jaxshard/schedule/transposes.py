"""Spares XLA's CPU compiler transposes, and keeps the rest out of fused loops.

A transpose on its own runs as a blocked library routine. Fused with elementwise work it becomes a loop
that misses the cache on every element, and took eight times as long on a matrix of 1024 by 1024.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxshard.schedule.steps import Buffer, Schedule, Step
from jaxshard.simplify.products import swapped_params, swapping

_SMALL = 1 << 14  # bytes: these fit the nearest cache


def unfused_transposes(schedule: Schedule) -> Schedule:
    fusible = {buffer for step in schedule.steps if step.name != "dot_general" for buffer in step.inputs}

    def guarded(step: Step) -> Step:
        if step.run is not step.site:  # a blockwise step cuts its own operands
            return step
        if step.name == "dot_general":
            return _product(step)
        return _transpose(step, step.outputs[0] in fusible) if step.name == "transpose" else step

    return dataclasses.replace(schedule, steps=tuple(map(guarded, schedule.steps)))


def _transpose(step: Step, is_fusible: bool) -> Step:
    assert step.site
    if not _transposed_bytes(step.inputs[0], step.site.op.params["permutation"]):
        return step
    return dataclasses.replace(step, run=lambda x: _apart(step.run(_apart(x, True)), is_fusible))


def _product(step: Step) -> Step:
    """The other way round, a product may transpose its small operand and result instead of a large operand."""
    site = step.site
    assert site
    (summed, batch), order = site.op.params["dimension_numbers"], swapping(site.op)

    def copied(i: int, is_left: bool) -> int:
        """The compiler wants (batch, free, summed) on the left, and (batch, summed, free) on the right."""
        free = [dim for dim in range(len(step.inputs[i].shape)) if dim not in (*summed[i], *batch[i])]
        inner = (*free, *summed[i]) if is_left else (*summed[i], *free)
        return _transposed_bytes(step.inputs[i], (*batch[i], *inner))

    plain = copied(0, True), copied(1, False)
    turned = copied(0, False), copied(1, True), _transposed_bytes(step.outputs[0], order or ())
    is_turned = order is not None and 2 * sum(turned) < sum(plain)

    def run(*shards: Any) -> Sequence[Any]:
        left, right = map(_apart, site.without_summed_padding(shards), turned if is_turned else plain)
        if not is_turned:
            return site.bind(left, right)
        (product,) = site.bind(right, left, **swapped_params(site.op))
        back = sorted(range(product.ndim), key=order.__getitem__)
        return [_apart(lax.transpose(product, back), turned[2])]

    return dataclasses.replace(step, run=run)


def _apart(x: Any, is_wanted: object) -> Any:
    return lax.optimization_barrier(x) if is_wanted else x


def _transposed_bytes(buffer: Buffer, order: Sequence[int]) -> int:
    """Nothing, unless this order of dimensions changes the innermost one of a large array."""
    long = [dim for dim in order if buffer.shape[dim] > 1]
    is_float = jnp.issubdtype(buffer.value.dtype, jnp.floating)  # complex ones measured slower apart
    return buffer.nbytes if is_float and buffer.nbytes > _SMALL and long and long[-1] != max(long) else 0
