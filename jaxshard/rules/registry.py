"""Finds the rule for an operation."""

from jaxshard.ir.program import Op
from jaxshard.rules.effects import unknown_effect
from jaxshard.rules.kernels.foreign import with_local_results
from jaxshard.rules.learned import learned_rule
from jaxshard.rules.rule import RULES, USERS_RULES, Rule, all_whole


def rule_for(op: Op) -> Rule:
    """The user's, else ours, else one learnt from `vmap`, else a fallback that keeps everything whole."""
    maker = USERS_RULES.get(op.name) or USERS_RULES.get(str(op.name)) or RULES.get(op.name)
    found = maker(op) if maker else learned_rule(op)
    found = found or (unknown_effect(op) if op.has_effects else all_whole(op, is_fallback=True))
    return with_local_results(found) if op.name == "ffi_call" else found
