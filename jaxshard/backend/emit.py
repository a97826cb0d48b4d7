"""Interprets a schedule inside one `shard_map`. It decides nothing."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxshard.schedule.steps import Schedule


def emit(schedule: Schedule, mesh: Any) -> Callable[..., tuple[Any, ...]]:
    in_specs, out_specs = (tuple(b.layout.spec for b in side) for side in (schedule.inputs, schedule.outputs))

    def body(*shards: Any) -> tuple[Any, ...]:
        made = [
            jnp.zeros(b.shape, b.value.dtype) if x is None else x for x, b in zip(shards, schedule.inputs)
        ]
        return tuple(run(schedule, *made))

    mapped = jax.shard_map(body, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
    # An empty operand of a `shard_map` crashes JAX 0.11's compiler.
    return lambda *arrays: mapped(*(x if b.value.size else None for x, b in zip(arrays, schedule.inputs)))


def run(schedule: Schedule, *shards: Any) -> list[Any]:
    held = dict(zip(schedule.inputs, shards, strict=True))
    read = lambda buffer: held[buffer] if buffer in held else _literal(buffer.value.constant)
    for step in schedule.steps:
        bodies = [functools.partial(run, body) for body in step.bodies]
        held.update(zip(step.outputs, step.run(*bodies, *map(read, step.inputs)), strict=True))
    return [read(buffer) for buffer in schedule.outputs]


def _literal(constant: Any) -> Any:
    return jnp.asarray(constant) if constant.ndim else constant
