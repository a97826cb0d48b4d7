"""Calls through `jax.ffi`. Only the author of a target knows how it splits."""

import copy
from collections.abc import Sequence
from typing import Any

import jax

from jaxshard import jax_internals
from jaxshard.ir.program import Op
from jaxshard.rules.rule import USERS_RULES, Rule, builtin
from jaxshard.rules.site import Site


@builtin("ffi_call")
def _foreign_call(op: Op, *, target_name: str, attributes: Any, **_: Any) -> Rule | None:
    """The user's rule for this target, which takes the call's attributes as its parameters."""
    maker = USERS_RULES.get(target_name)
    return maker(copy.replace(op, params=jax_internals.ffi_attributes(attributes))) if maker else None


def with_local_results(rule: Rule) -> Rule:
    """A foreign call is told the shapes of its results, and would fill whole ones from shards."""

    def run(site: Site, *shards: Any) -> Sequence[Any]:
        results = enumerate(site.op.outputs, len(shards))
        avals = tuple(jax.core.ShapedArray(site.local_shape(i), value.dtype) for i, value in results)
        op = copy.replace(site.op, params={**site.op.params, "result_avals": avals})
        return copy.replace(site, op=op, rule=rule)(*shards)

    return copy.replace(rule, run=run)
