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
    "rolled back": lambda x: jax.vjp(lambda x: jnp.roll(x, (3, -1), (0, 1)), x)[1](x)[0],
    "cropped sum": jax.grad(
        lambda x: jnp.sin((p := jnp.pad(x, 1))[2:, 1:] * p[:-2, :-1] + p[1:-1, 1:]).sum()
    ),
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


def by_rows(fn, *args, **options):
    pins = {"in_shardings": P("x"), "out_shardings": P("x"), "hardware": SLOW, "strict": True}
    return split_like_one_device(fn, *args, **pins | options)


def three_points(x):
    padded = jnp.pad(x, [(1, 1), (0, 0)])
    return padded[2:] + padded[:-2] * padded[1:-1]


@pytest.mark.parametrize(
    ("shift", "rows"),
    [
        (lambda x: jnp.pad(x, [(1, 0), (0, 0)])[:-1], 2),
        (lambda x: jnp.roll(x, 8, 0), 16),
        (three_points, 4),
    ],
    ids=["padded", "rolled", "stencil"],
)
def test_the_gradient_of_a_shift_sends_only_the_rows_that_cross(shift, rows):
    x = normal(0, 256, 3)
    assert by_rows(jax.grad(lambda x: jnp.sin(shift(x)).sum()), x).wire_bytes <= rows * x[0].nbytes


def test_long_messages_of_a_concatenation_share_their_rounds():
    a, b = normal(0, 192, 1), normal(1, 64, 1)
    assert by_rows(lambda a, b: jnp.concatenate([a, b]), a, b).wire_bytes <= (24 + 16 + 8 + 8) * 4


def test_windows_at_mapped_positions_keep_their_other_dimensions_split():
    def step(cache, new, at):
        cache = lax.dynamic_update_slice(cache, new, (at, 0))
        return lax.dynamic_slice(cache, (at - 1, 0), (4, 16))

    heads, args = P(None, None, "x"), (normal(0, 3, 20, 16), normal(1, 3, 2, 16), np.int32([0, 7, 30]))
    assert not by_rows(
        jax.vmap(step), *args, in_shardings=(heads, heads, P()), out_shardings=heads
    ).collectives


SUMMARIES = {
    "max": lambda v, i: jax.ops.segment_max(v, i, 6),
    "min": lambda v, i: jax.ops.segment_min(v, i, 9),
    "product": lambda v, i: jax.ops.segment_prod(1 + v / 64, i, 6),
    "any": lambda v, i: jnp.zeros(6, bool).at[i].max(v > 3),
    "max's gradient": lambda v, i: jax.grad(lambda s: jax.ops.segment_max(s * jnp.round(v), i, 6).sum())(2.0),
    "histogram": lambda v, i: jnp.histogram(v, 6)[0],
    "bincount": lambda v, i: jnp.bincount(i, v, length=6),
    "nonzero": lambda v, i: jnp.nonzero(v > 3, size=6, fill_value=-1)[0],
}


@pytest.mark.parametrize("name", SUMMARIES)
def test_a_summary_of_split_inputs_sends_only_summaries(name):
    v = normal(0, 8192)
    assert by_rows(SUMMARIES[name], v, integers(1, 7, 8192), out_shardings=P()).wire_bytes < v.nbytes / 50
