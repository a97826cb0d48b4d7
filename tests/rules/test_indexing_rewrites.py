"""The rewrites of gathers, scatters and slices keep results, and let rows split."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from rules.shards import assert_rows_stay_apart
from support import assert_same, integers, mesh_of, normal, split_like_one_device

import jaxshard
from jaxshard.ir.tracing import to_jaxpr, to_program
from jaxshard.rewrites import simplify

X = normal(0, 8, 6)
SLOW = jaxshard.Hardware(flops=1e9, memory_bandwidth=1e9, link_bandwidth=1e6, link_latency=0.0)
STATIC = {
    "apply": lambda x: x.at[2].apply(jnp.sin),
    "set": lambda x: x.at[-1, 1:4].set(7.0),
    "add": lambda x: x.at[1:3].add(x[4:6]),
    "dropped": lambda x: x.at[9].set(7.0),
    "filled": lambda x: x.at[np.int32(9)].get(mode="fill"),
    "clamped": lambda x: lax.dynamic_slice(x, (7, -1), (3, 2)),
    "diagonal": lambda x: x[jnp.arange(6), jnp.arange(6)],
    "square": lambda x: x[:6].at[jnp.arange(6), jnp.arange(6)].mul(2.0),
    "outer": lambda x: x[jnp.arange(8)[:, None], jnp.arange(6)],
    "shifted": lambda x: jnp.concatenate([x[5:], x[:0], x[1:3], -x]),
}


@pytest.mark.parametrize("name", STATIC)
def test_a_rewrite_keeps_the_result(name):
    program = simplify(to_program(to_jaxpr(STATIC[name], X)))[0]
    assert_same(jax.jit(program)(X)[0], jax.jit(STATIC[name])(X))


@pytest.mark.parametrize("pick", [lambda x, i: x[jnp.arange(8), i], lambda x, i: x.T[i, jnp.arange(8)]])
def test_a_counting_index_is_a_batch_dimension(pick):
    with_gradient = lambda x, i: (pick(x, i), jax.grad(lambda x: pick(x, i).sum())(x))
    assert_rows_stay_apart(with_gradient, X, integers(0, 9, 8))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x[-1],
        lambda x: jax.grad(lambda x: jnp.sin(x[5]).sum())(x),
        lambda x: lax.top_k(x[:-3, 0], 4),
        lambda x: jax.grad(lambda x: lax.reduce_window(x, -np.inf, lax.max, (3, 1), (2, 1), "SAME").sum())(x),
    ],
    ids=["a row", "a row's gradient", "an uneven top-k", "a pool's gradient"],
)
def test_a_small_part_of_a_split_array_does_not_gather_it(fn):
    x = normal(0, 4096, 2)
    plan = split_like_one_device(fn, x, mesh=mesh_of(4), in_shardings=P("x"), hardware=SLOW)
    assert plan.wire_bytes < x.nbytes / 50
