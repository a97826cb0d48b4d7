"""Splits a single-device JAX function over many devices, with a plan you can read."""

from jaxshard import collectives
from jaxshard.api.decorator import parallelize
from jaxshard.cost.hardware import Hardware
from jaxshard.errors import ShardingError
from jaxshard.plan import Plan
from jaxshard.plan.comparison import compare
from jaxshard.rules.rule import Rule, rule
from jaxshard.tables.checkpoints.saving import restore, save
from jaxshard.tables.table import Table

__all__ = [
    "Hardware",
    "Plan",
    "Rule",
    "ShardingError",
    "Table",
    "collectives",
    "compare",
    "parallelize",
    "restore",
    "rule",
    "save",
]
