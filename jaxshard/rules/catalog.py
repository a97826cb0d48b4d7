"""The choices of every operation, worked out once for each signature."""

from collections.abc import Hashable

from jaxshard.cost.hardware import Machine
from jaxshard.ir.program import Op
from jaxshard.rules import rule_for
from jaxshard.rules.choices import Choices

# These take each operand in a layout of its own, so they have no rule.
STRUCTURAL = ("scan", "while", "cond", "optimization_barrier", "sharding_constraint")


def carried(op: Op) -> range:
    """The positions of a loop's carried operands."""
    first = op.params.get("consts", 0)
    return range(first, len(op.inputs) if op.name == "while" else first + op.params.get("carries", 0))


class Catalog(dict[Op, Choices]):
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._by_signature: dict[Hashable, Choices] = {}

    def __missing__(self, op: Op) -> Choices:
        signature = op.signature()
        choices = self._by_signature.get(signature)
        if choices is None:
            choices = self._by_signature[signature] = Choices(op, rule_for(op), self.machine)
        self[op] = choices
        return choices
