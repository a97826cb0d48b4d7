import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxshard.ir.tracing import to_jaxpr, to_program
from jaxshard.rewrites.always.accumulate import accumulate_in_place
from jaxshard.rewrites.rewriting import rewrite

X = np.arange(60, dtype=np.int32).reshape(20, 3)
IDS = np.array([1, 1, -1, 25])


def scattered(x, ids, **options):
    return jnp.zeros_like(x).at[ids].add(x[: len(ids)], **options)


def placed(x, start, rows=2):
    return lax.dynamic_update_slice(jnp.zeros_like(x), x[:rows] + 1, (start, 0))


def arrays_of_zeros(fn, x=X):
    """How many are left after the rewrite, which must not change the result."""
    program = rewrite(to_program(to_jaxpr(fn, x, IDS)), accumulate_in_place)
    np.testing.assert_array_equal(jax.jit(program)(x, IDS)[0], jax.jit(fn)(x, IDS))
    return sum(op.name == "broadcast_in_dim" and op.outputs[0].shape == x.shape for op in program.walk())


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, ids: x + scattered(x, ids),
        lambda x, ids: scattered(x, ids, mode="clip") + x,
        lambda x, ids: x - scattered(x, ids) - scattered(x, ids + 1),
        lambda x, ids: x + placed(x, ids[2]),
        lambda x, ids: x - placed(x, ids[3]) + placed(x, ids[3] - 60),
        lambda x, ids: lax.fori_loop(0, 3, lambda i, x: x + scattered(x, ids + i), x),
    ],
)
def test_sums_need_no_zeros(fn):
    assert arrays_of_zeros(fn) == 0


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, ids: scattered(x, ids) - x,
        lambda x, ids: x[:1] + scattered(x, ids),
        lambda x, ids: x + jnp.ones_like(x).at[ids].add(1),
        lambda x, ids: x + jnp.zeros_like(x).at[ids].set(1),
        lambda x, ids: x + placed(x, ids[0], rows=15),
    ],
)
def test_other_sums_are_kept(fn):
    assert arrays_of_zeros(fn) == 1


@pytest.mark.parametrize(("dtype", "large"), [(jnp.bfloat16, 256), (jnp.float32, 2**24)])
def test_duplicates_are_summed_before_they_meet_an_array_of_floats(dtype, large):
    x = jnp.full((20, 3), large, dtype)
    assert arrays_of_zeros(lambda x, ids: x + jnp.zeros_like(x).at[ids].add(0.75), x) == 1


def picked(x, ids):
    return jnp.take_along_axis(x, jnp.resize(ids, (20, 1)) % 3, 1).sum()


@pytest.mark.parametrize(
    ("fn", "zeros"),
    [
        (lambda x, ids: jax.grad(lambda x: jnp.einsum("ij,ij->", x, 1.0 * X) + picked(x, ids))(x), 0),
        (lambda x, ids: x + scattered(x, ids[1:], unique_indices=True), 0),
        (lambda x, ids: scattered(x, ids) + scattered(x, ids + 1), 1),
    ],
)
def test_floats_need_no_zeros_for_distinct_places_or_in_a_sum_of_such_terms(fn, zeros):
    assert arrays_of_zeros(fn, X.astype(np.float32)) == zeros
