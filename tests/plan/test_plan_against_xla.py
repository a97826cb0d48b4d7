"""The compiled program's collectives move the bytes that the plan says."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from support import FREE_LINKS, mesh_of

import jaxshard
from jaxshard.plan.comparison import compare


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def training(weights, x):
    loss = lambda weights: jnp.mean((jnp.tanh(x @ weights[0]) @ weights[1]) ** 2)
    value, grads = jax.value_and_grad(loss)(weights)
    return jax.tree.map(lambda w, g: w - 0.1 * g, weights, grads), value


def stacked_layers(weights, x):
    return lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, weights)[0]


def nested_loops(w, x):
    inner = lambda h: lax.fori_loop(0, 3, lambda _, h: jnp.tanh(h @ w), h)
    return lax.fori_loop(0, 5, lambda _, h: (y := inner(h)) / jnp.abs(y).max(), x)


def heat(u):
    around = lambda u: sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1))
    return lax.fori_loop(0, 7, lambda _, u: u + 0.1 * (around(u) - 4 * u), u)


def convolution(x, kernel):
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME")


def until_small(w, x):
    return lax.while_loop(lambda h: jnp.sum(h**2) > 1, lambda h: jnp.tanh(h @ w), x)


def branches(flag, x):
    return lax.cond(flag > 0, lambda: x - x.mean(0), lambda: x * 2)


def uneven(x, w):
    return jnp.cumsum(jax.nn.softmax(x @ w, 0), 0)[3:]


def experts(up, tokens):
    by_expert = lax.with_sharding_constraint(tokens, P(None, "x"))
    return jnp.tanh(jnp.einsum("ged,edh->geh", by_expert, up))


def small_sums(x):
    return [(x**power).sum(0) for power in range(1, 5)]


SLOW_STARTS = jaxshard.Hardware(1e6, 1e9, 1e9, 1e-4, overlaps=False)
PROGRAMS = {
    "training": (training, [(floats(64, 128), floats(128, 32)), floats(256, 64)], (4, 2), {}),
    "scan": (
        stacked_layers,
        [floats(6, 64, 64), floats(4, 64)],
        (8,),
        {"in_shardings": (P(None, "x"), None)},
    ),
    "nested": (nested_loops, [floats(64, 64), floats(4, 64)], (8,), {"in_shardings": (P("x"), None)}),
    "halos in a loop": (heat, [floats(64, 48)], (4, 2), {"in_shardings": P("x", "y")}),
    "convolution": (
        convolution,
        [floats(1, 1, 64, 64), floats(1, 1, 5, 5)],
        (4, 2),
        {"in_shardings": (P(None, None, "x", "y"), P()), "out_shardings": P(None, None, "x", "y")},
    ),
    "while": (until_small, [floats(64, 64), floats(4, 64)], (8,), {"in_shardings": (P("x"), None)}),
    "cond": (branches, [floats(), floats(64, 1)], (8,), {"in_shardings": (None, P("x"))}),
    "uneven": (uneven, [floats(101, 37), floats(37, 3)], (8,), {}),
    "six devices": (training, [(floats(50, 70), floats(70, 11)), floats(97, 50)], (3, 2), {}),
    "reshard": (
        lambda x: x,
        [floats(16, 8, 16)],
        (4, 2),
        {"in_shardings": P("y", None, "x"), "out_shardings": P(None, ("x", "y"))},
    ),
    "merged": (
        small_sums,
        [floats(4096, 3)],
        (8,),
        {"in_shardings": P("x"), "out_shardings": P(), "hardware": SLOW_STARTS},
    ),
    "pairwise exchange": (
        experts,
        [floats(8, 32, 32), floats(16, 8, 32)],
        (8,),
        {"in_shardings": P("x"), "out_shardings": P("x"), "exchange_groups": 4},
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_compiled_collectives_move_the_planned_bytes(name):
    fn, args, shape, options = PROGRAMS[name]
    step = jaxshard.parallelize(fn, mesh_of(*shape), **{"hardware": FREE_LINKS, **options})
    planned, compiled = compare(step.plan(*args), step.lower(*args)).values()
    assert planned.wire_bytes > 0
    # Each launch's bytes are rounded, and XLA may join launches.
    assert compiled.bytes_by_kind == pytest.approx(planned.bytes_by_kind, abs=planned.launches / 2)
    assert 0 < compiled.launches <= planned.launches
