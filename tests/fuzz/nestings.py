"""Transformations and control flow. Each is a step that also takes a block, and a count of layers."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from fuzz.steps import finite
from jax import lax


class Nesting(NamedTuple):
    apply: Callable
    needs: str = ""
    withdraws: str = ""  # what the steps inside cannot count on
    growth: int = 0


def stacked(count, x, y, k):
    """Three stacks of `count` different matrices."""
    layer = jnp.arange(count, dtype=k.dtype)[:, None, None]
    ks = lax.rem(k + 1 + 5 * layer, jnp.int32(11)) - 1
    return jnp.where(ks > 2, x, y), jnp.where(ks > 5, x, y), ks


def unstacked(xs, k):
    return jnp.take_along_axis(xs, lax.rem(k[None] + 1, jnp.int32(len(xs))), 0, mode="clip")[0]


def vmapped(block, count, x, y, k):
    return unstacked(jax.vmap(block)(*stacked(count, x, y, k)), k)


def mapped(block, count, x, y, k):
    return unstacked(lax.map(lambda layer: block(*layer), stacked(count, x, y, k)), k)


def scanned(block, count, x, y, k):
    turn = lambda x, layer: (block(x, *layer), x)
    x, earlier = lax.scan(turn, x, stacked(count, x, y, k)[1:], reverse=count % 2 == 0)
    return jnp.where(k > 0, x, earlier[1])


def summed(block, count, x, y, k):
    """The trips are independent."""
    turn = lambda total, layer: (total + block(*layer), layer[0][0])
    total, first_rows = lax.scan(turn, x, stacked(count, x, y, k))
    return total + first_rows[1]


def carried_sum(block, count, x, y, k):
    """One carry goes through the block. The other only sums."""

    def turn(carried, layer):
        x = block(carried[0], *layer)
        return (x, carried[1] + x.T @ layer[0]), None

    start = x, jnp.zeros(2 * x.shape[1:], x.dtype)
    (x, total), _ = lax.scan(turn, start, stacked(count, x, y, k)[1:])
    return x + total[0]


def looped(block, count, x, y, k):
    """The predicate needs a sum over all devices."""
    goes_on = lambda carried: carried[0] < (k + carried[0]).sum() & 3
    turn = lambda carried: (carried[0] + 1, block(carried[1], y, k))
    return lax.while_loop(goes_on, turn, (jnp.int32(0), x))[1]


def switched(block, count, x, y, k):
    return lax.switch(k[-1, 0], [lambda x, y, k: y, lambda x, y, k: x[::-1], block], x, y, k)


def branched(block, count, x, y, k):
    return lax.cond(k.sum() & 3 > 0, block, lambda x, y, k: x[::-1], x, y, k)


def under(outer, inner):
    return lambda block, count, *xyk: outer(lambda *layer: inner(block, count, *layer), count, *xyk)


def gradient(block, count, x, y, k):
    x, y = finite(x), finite(y)
    inner = jax.checkpoint(block) if count % 2 else block
    return sum(jax.grad(lambda a, b: jnp.vdot(inner(a, b, k), y), (0, 1))(x, y))


NESTINGS = {
    "vmap": Nesting(vmapped, withdraws="effects"),
    "lax.map": Nesting(mapped),
    "scan": Nesting(scanned),
    "summing scan": Nesting(summed, "numbers", growth=2),
    "scan with a sum": Nesting(carried_sum, "numbers wide", growth=2),
    "while": Nesting(looped, "forward"),
    "cond": Nesting(branched),
    "switch": Nesting(switched),
    "vmapped while": Nesting(under(vmapped, looped), "forward", "effects"),
    "vmapped switch": Nesting(under(vmapped, switched), withdraws="effects"),
    "cond in lax.map": Nesting(under(mapped, branched)),
    "twins": Nesting(lambda block, count, x, y, k: jnp.where(k > 3, block(x, y, k), block(y, x, k))),
    "grad": Nesting(gradient, "gradients forward", "forward", growth=2),
}
