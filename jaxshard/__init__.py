"""Splits a single-device JAX function over many devices, with a plan you can read."""

from jaxshard import collectives
from jaxshard.api.kinds import KINDS as _KINDS
from jaxshard.api.parallelized import parallelize
from jaxshard.cost.hardware import Hardware
from jaxshard.errors import ShardingError
from jaxshard.plan import Plan
from jaxshard.plan.comparison import compare
from jaxshard.rules.rule import Rule, rule
from jaxshard.tables.checkpoints.saving import restore, save
from jaxshard.tables.step import Tables as _Tables
from jaxshard.tables.table import Table

_KINDS.append(_Tables)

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
