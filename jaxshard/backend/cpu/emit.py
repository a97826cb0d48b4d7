"""Peephole choices of code for the CPU. They change no step's operands, results or collectives."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jaxshard.backend.cpu import pieces
from jaxshard.backend.cpu.products import multiply
from jaxshard.backend.emit import Emitter
from jaxshard.rules.site import Site


class CpuEmitter(Emitter):
    split = staticmethod(pieces.split)  # type: ignore[assignment]

    def operation(self, site: Site, shards: Sequence[Any]) -> Sequence[Any]:
        faster: Any = {"dot_general": functools.partial(multiply, site.op), "unstack": pieces.unstack}
        if site.op.name in faster:
            site = copy.replace(site, op=copy.replace(site.op, apply=faster[site.op.name]))
        return site(*shards)

    def wait(self, shard: Any, earlier: Any) -> Any:
        """This compiler drops barriers before it orders operations. A test that never holds stays."""
        first = earlier[(0,) * earlier.ndim].real
        return jnp.where((first > 1) & (first < 0), jnp.zeros_like(shard), shard)
