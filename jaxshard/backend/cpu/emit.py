"""Peephole choices of code for the CPU. They change no step's operands, results or collectives."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from jaxshard.backend.cpu import pieces, transposes
from jaxshard.backend.emit import Emitter
from jaxshard.rules.site import Site
from jaxshard.schedule.steps import Buffer, Schedule, Step


class CpuEmitter(Emitter):
    split = staticmethod(pieces.split)  # type: ignore[assignment]
    _fusible: set[Buffer]

    def __call__(self, schedule: Schedule) -> Callable[..., tuple[Any, ...]]:
        self._fusible = {*step.inputs for step in schedule.every_step() if step.name != "dot_general"}
        return super().__call__(schedule)

    def operation(self, step: Step, site: Site, shards: Sequence[Any]) -> Sequence[Any]:
        faster: Callable[..., Sequence[Any]]
        match step.name:
            case "transpose":
                faster = functools.partial(transposes.transpose, is_fusible=step.outputs[0] in self._fusible)
            case "dot_general":
                faster = functools.partial(transposes.multiply, site.op)
            case "unstack":
                faster = pieces.unstack
            case _:
                return site(*shards)
        return copy.replace(site, op=copy.replace(site.op, apply=faster))(*shards)

    def wait(self, shard: Any, earlier: Any) -> Any:
        """This compiler drops barriers before it orders operations. A test that never holds stays."""
        first = earlier[(0,) * earlier.ndim].real
        return jnp.where((first > 1) & (first < 0), jnp.zeros_like(shard), shard)
