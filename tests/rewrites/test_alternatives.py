"""The optional rewrites keep a program's results, and make the plans that they exist for."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from support import applies, assert_same, integers, kinds, normal, split_like_one_device

from jaxshard.ir.tracing import to_jaxpr, to_program
from jaxshard.rewrites import simplify

ROWS = P("x")
CPU = {"hardware": "cpu"}


def scan_with(body, **options):
    return lambda start, xs: lax.scan(body, start, xs, **options)


@pytest.mark.parametrize(
    ("body", "is_independent"),
    [
        (lambda total, x: (total + jnp.sin(x), x * 2), True),
        (lambda total, x: (x**2 + total - x, None), True),
        (lambda total, x: (total.at[x.argmax()].add(1.0), None), True),
        (lambda total, x: (total + x, total), False),
        (lambda total, x: (total + x, total + x), False),
        (lambda total, x: (total + total * x, None), False),
        (lambda total, x: (x - total, None), False),
        (lambda total, x: (x, None), False),
    ],
)
def test_only_sums_that_the_body_never_reads_leave_trips_independent(body, is_independent):
    assert applies("independent trips", scan_with(body), normal(0, 5), normal(1, 8, 5)) == is_independent


@pytest.mark.parametrize("reverse", [False, True])
def test_a_counter_does_not_tie_trips_together(reverse):
    body = lambda carry, x: ((carry[0] + 3, carry[1] + carry[0] * x), carry[0])
    fn = lambda start, xs: lax.scan(body, (start, jnp.ones(5)), xs, reverse=reverse)
    assert applies("independent trips", fn, np.int32(2), normal(1, 8, 5))


@pytest.mark.parametrize("rows", [512, 509])
def test_a_chunked_map_needs_no_collective_inside(rows):
    fn = lambda w, xs: lax.map(lambda x: jnp.tanh(w @ jnp.tanh(w @ x)), xs)
    plan = split_like_one_device(fn, normal(0, 128, 128) / 12, normal(1, rows, 128), **CPU)
    assert plan.recipe["alternatives"] == ["independent trips"]
    assert all(collective.count == 1 for collective in plan.collectives)


@pytest.mark.parametrize("microbatches", [6, 8])
def test_accumulated_gradients_are_reduced_once(microbatches):
    def accumulate(w, batches):
        gradient = jax.grad(lambda w, x: jnp.sum(jnp.tanh(x @ w) ** 2))
        return lax.scan(lambda total, x: (total + gradient(w, x), None), jnp.zeros_like(w), batches)[0]

    args = normal(0, 64, 64) / 8, normal(1, microbatches, 2048, 64)
    plan = split_like_one_device(accumulate, *args, in_shardings=(P(), None), out_shardings=P(), **CPU)
    assert [(collective.kind, collective.count) for collective in plan.collectives] == [("psum", 1)]


def whitened(g, scale):
    for _ in range(3):
        g = scale * g - 0.01 * g @ (g.T @ g)
    return g


def test_identical_chains_are_dealt_out_whole():
    matrices = [normal(i, 128, 128) / 8 for i in range(8)]
    fn = lambda gs, scale: [whitened(g, scale) + 1 for g in gs]
    plan = split_like_one_device(
        fn, matrices, np.float32(1.1), in_shardings=(ROWS, P()), out_shardings=ROWS, **CPU
    )
    assert kinds(plan) == {"all_to_all"}


def test_chains_that_feed_each_other_or_differ_are_not_mixed():
    def fn(a, b, c, d):
        first = whitened(a, 1.0)
        early = jnp.sum(first)
        return early, whitened(b, 1.0) * early, whitened(whitened(c, 1.0), 1.0), whitened(d, 0.5)

    assert applies("stacked chains", fn, *(normal(i, 8, 8) / 4 for i in range(4)))
    assert not applies("stacked chains", lambda a: whitened(whitened(a, 1.0), 1.0), normal(0, 8, 8) / 4)


@pytest.mark.parametrize(
    "between",
    [
        lambda m: m + lax.rng_bit_generator(m[0, :4].view(np.uint32) >> 31, m.shape)[1] % 2,
        lambda m: jax.pure_callback(np.tanh, jax.ShapeDtypeStruct(m.shape, m.dtype), m),
    ],
)
def test_chains_stop_at_what_vmap_would_change(between):
    chain = lambda m: between(m @ m.T @ m @ m) @ m @ m @ m
    assert applies("stacked chains", lambda a, b: [chain(a), chain(b)], normal(0, 6, 6), normal(1, 6, 6))


def test_muons_loops_are_stacked():
    optimizer = optax.contrib.muon(0.1)
    fn = lambda *grads: optimizer.update(grads, optimizer.init(grads), grads)[0]
    assert applies("stacked chains", fn, normal(0, 16, 8), normal(1, 8, 16), normal(2, 8, 8), normal(3, 8, 8))


@pytest.mark.parametrize("shape", [(6, 10), (4, 5, 7), (4096,), (2, 4100), (4225,)], ids=str)
def test_separated_transforms_are_the_same_transforms(shape):
    axes = (-1,) if shape[-1] > 4000 else tuple(range(len(shape)))
    sizes = [shape[axis] for axis in axes]

    def fn(x, y):
        z, half = x + 1j * y, jnp.fft.rfftn(x, axes=axes)
        return (
            jnp.fft.fftn(z, axes=axes),
            jnp.fft.ifftn(z, axes=axes),
            half,
            jnp.fft.irfftn(half * 1j, sizes, axes),
        )

    assert applies("separated transforms", fn, normal(0, *shape), normal(1, *shape))


@pytest.mark.parametrize("shape", [(64, 32, 30), (1 << 16,)], ids=str)
def test_a_transform_along_the_split_dimension_gathers_nothing(shape):
    fn = lambda x: jnp.fft.ifftn(jnp.fft.fftn(x) ** 2).real
    plan = split_like_one_device(fn, normal(0, *shape), in_shardings=ROWS, out_shardings=ROWS)
    assert kinds(plan) == {"all_to_all"}


def test_a_counting_index_is_a_batch_dimension():
    fn = lambda cache, at, new: cache.at[jnp.arange(16), at].set(new)
    args = normal(0, 16, 9, 4), integers(1, 9, 16), normal(2, 16, 4)
    assert not split_like_one_device(fn, *args, in_shardings=ROWS, out_shardings=ROWS, **CPU).collectives


def test_overlapping_halos_of_a_stencil_travel_once():
    fn = lambda u: u[:-4] + u[1:-3] + u[2:-2] + u[3:-1] + u[4:]
    padded = lambda u: jnp.pad(fn(u), ((0, 4), (0, 0)))
    plan = split_like_one_device(padded, normal(0, 512, 512), in_shardings=ROWS, out_shardings=ROWS, **CPU)
    assert plan.wire_bytes == 4 * 512 * 4


@pytest.mark.parametrize("order", ["bij", "bji", "ibj"])
def test_a_transposed_product_keeps_its_values(order):
    def fn(a, b):
        product = lax.dot_general(a, b, (((1,), (2,)), ((0,), (0,))), precision=("highest", "default"))
        return jnp.einsum(f"bij->{order}", product)

    args = normal(0, 2, 3, 4), normal(1, 2, 5, 3)
    program, _ = simplify(to_program(to_jaxpr(fn, *args)))
    assert_same(jax.jit(program.__call__)(*args), [jax.jit(fn)(*args)])
    assert ("transpose" in [op.name for op in program.ops]) == (order == "ibj")
