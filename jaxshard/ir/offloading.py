"""Arrays in the host's memory. They are split like any other, and each device's shard is on its host."""

from typing import Any

import jax

from jaxshard.ir.builder import Builder
from jaxshard.ir.program import Op, Value
from jaxshard.ir.source import Source


def is_on_host(aval: Any) -> bool:
    return getattr(aval, "memory_space", None) is jax.memory.Space.Host


def names_host_memory(pin: Any) -> bool:
    return "host" in (getattr(pin, "memory_kind", None) or "")


def offload(x: Any, *, to_host: bool) -> list[jax.Array]:
    return [jax.device_put(x, jax.memory.Space.Host if to_host else jax.memory.Space.Device)]


def in_memory(builder: Builder, source: Source, value: Value, on_host: bool) -> Value:
    if value.on_host == on_host:
        return value
    moved = Value(value.shape, value.dtype, on_host=on_host)
    return builder.add(Op("offload", {"to_host": on_host}, (value,), (moved,), offload, source))[0]
