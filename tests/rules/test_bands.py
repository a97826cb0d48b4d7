"""Indices that are known, and stay near a line, move only halos."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from support import kinds, mesh_of, normal, split_like_one_device

import jaxshard

SLOW = jaxshard.Hardware(flops=1e9, memory_bandwidth=1e9, link_bandwidth=1e6, link_latency=0.0)
BY_ROWS = {"in_shardings": P("x"), "out_shardings": P("x"), "hardware": SLOW, "strict": True}
N = 256


def earlier():
    return jnp.arange(N)[:, None] - jnp.arange(4)


def in_a_loop(x):
    near = jnp.clip(earlier(), 0)
    return lax.scan(lambda x, _: (x[near].mean(1), None), x, length=2)[0]


# Each with the rows that cross a border.
READS = {
    "clipped": (lambda x: x[jnp.clip(earlier(), 0)], 3),
    "periodic": (lambda x: x[(earlier() + 1) % N], 3),
    "filled": (lambda x: x.at[jnp.where(earlier() < 0, N, earlier())].get(mode="fill", fill_value=2), 3),
    "constant": (lambda x: x[np.minimum(np.arange(N) + 5, N - 1)], 5),
    "upsampled": (lambda x: x[jnp.arange(2 * N) // 2], 0),
    "frames": (lambda x: jax.vmap(lambda i: lax.dynamic_slice_in_dim(x, i, 6))(4 * jnp.arange(N // 4)), 2),
    "in a loop": (in_a_loop, 6),
}


@pytest.mark.parametrize("name", READS)
def test_a_lookup_and_its_gradient_move_only_the_rows_that_cross(name):
    (read, crossing), x = READS[name], normal(0, N, 3)
    with_gradient = lambda x: (rows := read(x), jax.vjp(read, x)[1](jnp.sin(rows)))
    plan = split_like_one_device(with_gradient, x, **BY_ROWS)
    launches = 3 if name == "in a loop" else 2  # the two forward loops are not merged
    assert plan.wire_bytes <= launches * crossing * x[0].nbytes


def test_indices_into_two_dimensions_fetch_halos_with_corners():
    u, near = normal(0, 64, 64), lambda: (jnp.arange(64)[:, None] + jnp.arange(-1, 2)) % 64
    patches = lambda u: u[near()[:, None, :, None], near()[None, :, None, :]].max((2, 3))
    tiles = {"in_shardings": P("x", "y"), "out_shardings": P("x", "y"), "mesh": mesh_of(4, 2)}
    plan = split_like_one_device(patches, u, **BY_ROWS | tiles)
    assert kinds(plan) == {"ppermute"}
    assert plan.wire_bytes <= (2 * 32 + 2 * 18) * 4


def test_rows_that_nothing_is_added_to_keep_their_bits():
    x, rows = np.full((N, 3), -0.0, np.float32), normal(0, N // 2, 3)
    add = lambda x, rows: x.at[2 * jnp.arange(N // 2) + 3].add(rows)
    step = jaxshard.parallelize(add, mesh=mesh_of(8), **BY_ROWS)
    assert kinds(step.plan(x, rows)) == {"ppermute"}
    assert np.asarray(step(x, rows)).tobytes() == np.asarray(jax.jit(add)(x, rows)).tobytes()
