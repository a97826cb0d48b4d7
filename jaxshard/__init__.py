"""Splits a single-device JAX function over many devices, with a plan you can read."""

from jaxshard import collectives
from jaxshard.decorator import parallelize
from jaxshard.errors import ShardingError
from jaxshard.hardware import Hardware
from jaxshard.plan import Plan
from jaxshard.rules.rule import Rule, rule

__all__ = ["Hardware", "Plan", "Rule", "ShardingError", "collectives", "parallelize", "rule"]
