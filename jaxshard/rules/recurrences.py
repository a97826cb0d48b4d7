"""`recurrence`: the states of `state = gain * state + term`, over the rows of two stacks.

Any run of trips is itself one gain and one term. So each device works out those of its own run, all devices
learn them, and each then runs its trips from the state that the others leave it. Only states travel.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxshard.ir.program import Op
from jaxshard.ir.traits import Trait
from jaxshard.rules.rule import Rule, builtin, dims
from jaxshard.rules.site import Site


def recurrence(first: Any, gains: Any, terms: Any, *, reverse: bool) -> list[Any]:
    """The last state, and the state that enters each trip."""
    turn = lambda state, row: (row[0] * state + row[1], state)
    return list(lax.scan(turn, first, (gains, terms), reverse=reverse))


@builtin("recurrence", traits=Trait.PLAIN)
def _recurrence(op: Op, *, reverse: bool) -> Rule:
    def run(site: Site, first: Any, gains: Any, terms: Any) -> Sequence[Any]:
        if not (axes := site.axes(2, 0)):
            return site.bind(first, gains, terms)
        gains, terms = site.masked(1, gains, [0], 1), site.masked(2, terms, [0])
        own = jnp.broadcast_to(gains.prod(0), first.shape), site.bind(jnp.zeros_like(first), gains, terms)[0]
        # A run's gain may overflow, which a state of zero would never have met.
        cross = lambda state, run: (jnp.where(state == 0, 0, run[0] * state) + run[1], state)
        last, entering = lax.scan(cross, first, lax.all_gather(jnp.stack(own), axes), reverse=reverse)
        return [last, site.bind(entering[lax.axis_index(axes)], gains, terms)[1]]

    terms = op.inputs[2]
    state, stack = dims(terms)[1:], dims(terms)
    return Rule(([state, stack, stack], [state, stack]), exchanged=[0], flops=4 * terms.size, run=run)
