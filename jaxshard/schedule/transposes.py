"""Keeps transposes out of fused loops, for XLA's CPU compiler.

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

_SMALL = 1 << 14  # bytes: these fit the nearest cache


def unfused_transposes(schedule: Schedule) -> Schedule:
    fusible = {buffer for step in schedule.steps if step.name != "dot_general" for buffer in step.inputs}
    return dataclasses.replace(schedule, steps=tuple(_guarded(step, fusible) for step in schedule.steps))


def _guarded(step: Step, fusible: set[Buffer]) -> Step:
    if step.site is None or step.name not in ("transpose", "dot_general"):
        return step
    if len(step.inputs) != len(step.site.op.inputs):  # a blockwise step cuts its own operands
        return step
    params = step.site.op.params
    if step.name == "transpose":
        before = [_is_transposed(step.inputs[0], params["permutation"])]
        after = before[0] and step.outputs[0] in fusible  # a product can read its operand transposed
    else:
        # The compiler transposes a product's operands to (batch, free, summed) and (batch, summed, free).
        (summed, batch), after = params["dimension_numbers"], False
        free = [
            [d for d in range(len(b.shape)) if d not in (*summed[i], *batch[i])]
            for i, b in enumerate(step.inputs)
        ]
        orders = (*batch[0], *free[0], *summed[0]), (*batch[1], *summed[1], *free[1])
        before = [_is_transposed(*case) for case in zip(step.inputs, orders)]
    if not any(before) and not after:
        return step

    def run(*shards: Any) -> Sequence[Any]:
        results = step.run(*(lax.optimization_barrier(x) if flag else x for x, flag in zip(shards, before)))
        return lax.optimization_barrier(results) if after else results

    return dataclasses.replace(step, run=run)


def _is_transposed(buffer: Buffer, order: Sequence[int]) -> bool:
    """Whether this order of dimensions changes the innermost one."""
    long = [dim for dim in order if buffer.shape[dim] > 1]
    is_float = jnp.issubdtype(buffer.value.dtype, jnp.floating)  # complex ones measured slower apart
    return is_float and buffer.nbytes > _SMALL and long[-1] != max(long)
