"""For each operation, the ways it can be split: one table, filled by one module for each family."""

from jaxshard.ir.program import Op
from jaxshard.rules import (  # noqa: F401
    contractions,
    dynamic,
    effects,
    elementwise,
    indexing,
    linalg,
    random,
    reductions,
    shapes,
    shifts,
    slicing,
    sorting,
    windows,
)
from jaxshard.rules.learned import learned_rule
from jaxshard.rules.rule import RULES, Rule, all_whole


def rule_for(op: Op) -> Rule:
    """The registered rule, else one learnt from `vmap`, else a fallback that keeps everything whole."""
    found = RULES.get(op.name, learned_rule)(op)
    return found or (effects.unknown_effect(op) if op.has_effects else all_whole(op, is_fallback=True))
