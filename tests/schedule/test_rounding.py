"""Where a pending sum is taken, and how, must not show in the results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from support import FREE_LINKS, kinds, mesh_of, normal

import jaxshard

IDS = np.array([1, 62, 17, 17, 40, 3, 9, 33], np.int32)
LOOKUPS = {
    "gather": lambda t, i: t[i],
    "take": lambda t, i: jnp.take(t, i, 0).T,
    "dynamic slice": lambda t, i: lax.dynamic_slice_in_dim(t, i[2], 4),
    "row": lambda t, i: t[17],
    "element": lambda t, i: t[i[0], 2],
    "two at once": lambda t, i: (t[i], t[i + 1]),
    "in a scan": lambda t, i: lax.scan(lambda last, j: (t[j], last), t[0], i),
    "in a branch": lambda t, i: lax.cond(i[0] > 0, lambda: t[i], lambda: t[i + 1]),
}


def odd_bits(dtype):
    """Negative zeros and subnormals, and NaNs with a payload where the CPU can move them."""
    words = f"u{jnp.finfo(dtype).bits // 8}"
    sign = 1 << jnp.finfo(dtype).bits - 1
    patterns = [sign, 1, sign + 3, 0] + [sign - 5] * (dtype != jnp.bfloat16)
    return np.resize(np.array(patterns, words), (64, 8)).view(dtype)


@pytest.mark.parametrize("name", LOOKUPS)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.complex64])
def test_a_lookup_keeps_every_bit(name, dtype):
    table = odd_bits(dtype)
    step = jaxshard.parallelize(LOOKUPS[name], mesh_of(8), in_shardings=(P("x"), P()), hardware="cpu")
    large = np.resize(table, (1 << 17, table.shape[1]))
    assert kinds(step.plan(large, IDS)) <= {"psum", "psum_scatter"}
    for got, want in zip(*map(jax.tree.leaves, (step(large, IDS), jax.jit(LOOKUPS[name])(large, IDS)))):
        assert np.asarray(got).tobytes() == np.asarray(want).tobytes()


def test_a_loop_that_adds_lookups_adds_them_as_floats():
    fn = lambda t, i: lax.scan(lambda total, j: (total + t[j], total), t[0], i)
    table = normal(0, 1 << 17, 8)
    step = jaxshard.parallelize(fn, mesh_of(8), in_shardings=(P("x"), P()), hardware="cpu")
    for got, want in zip(step(table, IDS * 2000), fn(jnp.asarray(table), IDS * 2000)):
        np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.parametrize("narrow", [jnp.bfloat16, jnp.float16])
def test_parts_that_cancel_are_summed_before_a_cast(narrow):
    x = np.repeat(np.float32([1000.25, -1000]), 32)[:, None] * np.ones(4096, np.float32)
    slow_links = jaxshard.Hardware(1e9, 1e9, 1e6, 0.0)
    step = jaxshard.parallelize(lambda x: x.sum(0).astype(narrow), in_shardings=P("x"), hardware=slow_links)
    assert (np.asarray(step(x)) == 8).all()


def test_a_bfloat16_products_parts_travel_in_bfloat16():
    x = jax.ShapeDtypeStruct((64, 64), jnp.bfloat16)
    step = jaxshard.parallelize(
        lambda x: x.T @ x, mesh_of(2), in_shardings=P("x"), out_shardings=P(), hardware=FREE_LINKS
    )
    assert step.plan(x).wire_bytes <= 64 * 64 * 2
