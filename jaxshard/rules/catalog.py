"""The choices of every operation, worked out once for each signature."""

import copy
import functools
from collections.abc import Hashable

from jaxshard.cost.hardware import Machine
from jaxshard.ir.layout import Grid
from jaxshard.ir.program import Op
from jaxshard.rules.choices import Choices
from jaxshard.rules.registry import rule_for


def is_structural(op: Op) -> bool:
    """Whether it takes each operand in a layout of its own, and so has no rule."""
    return bool(op.regions) or op.name in ("optimization_barrier", "sharding_constraint", "shard_map")


class Catalog(dict[Op, Choices]):
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._by_signature: dict[Hashable, Choices] = {}

    @functools.cached_property
    def of_one_device(self) -> Catalog:
        return Catalog(copy.replace(self.machine, grid=Grid((), ()), bandwidths=(), latencies=()))

    def __missing__(self, op: Op) -> Choices:
        signature = op.signature()
        choices = self._by_signature.get(signature)
        if choices is None:
            choices = self._by_signature[signature] = Choices(op, rule_for(op), self.machine)
        self[op] = choices
        return choices
