"""What JAX hides in a jaxpr, and what loops and branches need once they are split."""

import contextlib
import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import checkify
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from rules.shards import assert_rows_stay_apart
from support import FREE_LINKS, assert_same, kinds, mesh_of, normal, split_like_one_device

import jaxshard
from jaxshard.ir.tracing import to_jaxpr, to_program

X = normal(0, 8, 4)


def by_rows(fn, *args, **options):
    return split_like_one_device(fn, *args, mesh=mesh_of(4), in_shardings=P("x"), strict=True, **options)


def newton_root(x):
    solve = lambda f, y: lax.fori_loop(0, 8, lambda _, y: y - f(y) / (3 * y**2), y)
    return lax.custom_root(lambda y: y**3 - 1 - x**2, jnp.ones_like(x), solve, lambda g, y: y / g(1.0))


def linear_call(x):
    return jax.custom_derivatives.linear_call(lambda r, t: r * t * X[0], lambda r, t: r * t, x + 1, x)


def custom_vmap(x):
    double = jax.custom_batching.custom_vmap(lambda x: 2 * x)
    double.def_vmap(lambda size, batched, x: (3 * x, True))
    return double(x)


HIDDEN = {
    "searchsorted": lambda x: jnp.searchsorted(jnp.sort(x), x / 2),
    "nonzero": lambda x: jnp.nonzero(x > 0, size=3),
    "frexp": jnp.frexp,
    "custom_root": jax.vmap(jax.value_and_grad(newton_root)),
    "custom_linear_solve": jax.grad(lambda x: jnp.linalg.solve(jnp.outer(x, x) + jnp.eye(4), x).sum()),
    "custom_jvp": jax.grad(lambda x: jax.nn.softplus(0 * x + x - lax.stop_gradient(x)).sum()),
    "custom_vmap": custom_vmap,
    "checkpoint_name": lambda x: checkpoint_name(x, "x") + 1,
    "platform_dependent": lambda x: lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_rows_split_through_a_call_that_hides_a_jaxpr(name):
    assert_rows_stay_apart(jax.vmap(HIDDEN[name]), X)


@pytest.mark.parametrize("fn", [linear_call, lax.composite(lambda x: x * x, "test.square")])
def test_rows_split_through_a_call_that_has_no_vmap(fn):
    assert_rows_stay_apart(fn, X)


def test_a_mesh_that_leaked_into_a_jaxpr_is_cleared():
    mesh = jax.make_mesh((2,), ("other",), axis_types=(AxisType.Explicit,))
    with jax.set_mesh(mesh):
        closed = to_jaxpr(lambda x: jnp.ones((8, 4), out_sharding=P("other")) + x, X)
    params = [value for op in to_program(closed).ops for value in op.params.values()]
    assert not any(isinstance(value, NamedSharding) for value in params)


def test_an_operation_has_the_users_line_and_not_the_librarys():
    layer = nn.Dense(4)
    weights = layer.init(jax.random.key(0), X)
    fn = lambda x: jax.nn.softmax(layer.apply(weights, x))
    sources = {str(op.source) for op in to_program(to_jaxpr(fn, X)).ops}
    assert sources == {f"{__file__}:{fn.__code__.co_firstlineno}"}


def test_a_reference_from_outside_is_refused():
    ref = jax.new_ref(X)
    with pytest.raises(jaxshard.ShardingError, match="is not an array"):
        by_rows(lambda x: x + ref[...], X)
    with pytest.raises(jaxshard.ShardingError, match="is not an array"):
        by_rows(lambda ref: ref[...], ref)


def halvings(x):
    return lax.while_loop(lambda c: c[0] > 1, lambda c: (c[0] / 2, c[1] + 1), (x, 0))[1]


def test_a_while_loop_of_independent_rows_needs_no_collective():
    assert_rows_stay_apart(jax.vmap(halvings), np.float32(3) ** np.arange(8, dtype=np.float32))


def test_padding_cannot_keep_a_loop_alive():
    """Zeros in the padding become infinite, which no halving ends."""
    fn = lambda x: jax.vmap(halvings)(lax.with_sharding_constraint(1 / x, P("x")))
    step = jaxshard.parallelize(fn, mesh=mesh_of(4), hardware=FREE_LINKS)
    assert step(np.float32(0.5) ** np.arange(7, dtype=np.float32)).tolist() == list(range(7))


def test_a_sum_stays_pending_through_nested_loops():
    def fn(x):
        inner = lambda total, step: lax.fori_loop(0, 3, lambda i, t: t + jnp.sin(x + i + step).sum(0), total)
        return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, inner(c[1], c[0])), (0, jnp.zeros(4)))

    slow_links = jaxshard.Hardware(flops=1e9, memory_bandwidth=1e9, link_bandwidth=1e9, link_latency=1e-6)
    plan = by_rows(fn, normal(0, 512, 4), hardware=slow_links)
    assert [found.count for found in plan.collectives] == [1]


def test_equinox_loops_and_errors_run_split():
    def grow(x):
        x = eqx.error_if(x, x[0] > 100, "too large")
        return eqx.internal.while_loop(
            lambda y: abs(y).sum() < 50, lambda y: 2 * y, x, max_steps=8, kind="lax"
        )

    by_rows(jax.vmap(grow), X)
    with pytest.raises(Exception, match="too large"):
        by_rows(jax.vmap(grow), X + 200)
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # JAX keeps the error for the next barrier
        jax.effects_barrier()


def test_a_float16_sum_does_not_overflow_in_its_parts():
    x = np.repeat(np.array([3e4, -3e4], np.float16), 32)[:, None] * np.ones(2, np.float16)
    fn = lambda x: (lax.reduce_sum(x, (0,)), x.T @ jnp.ones_like(x))
    step = jaxshard.parallelize(fn, mesh=mesh_of(4), hardware=FREE_LINKS, in_shardings=P("x"))
    assert_same(step(x), (np.zeros(2, np.float16), np.zeros((2, 2), np.float16)))
    assert kinds(step.plan(x)) & {"psum", "psum_scatter"}


def test_remat_saves_as_much_memory_as_on_one_device():
    """The barriers are counted too, since a compiler may keep the two passes apart by chance."""

    @jax.checkpoint
    def layer(x, w):
        for _ in range(4):
            x = jnp.sin(x @ w)
        return x

    gradient = jax.grad(lambda weights, x: functools.reduce(layer, weights, x).sum())
    struct = lambda *shape: jax.ShapeDtypeStruct(shape, np.float32)
    step = jaxshard.parallelize(gradient, mesh=mesh_of(4), in_shardings=(P(), P("x")))
    split = step.lower([struct(32, 32)] * 8, struct(8192, 32))
    alone = jax.jit(gradient).lower([struct(32, 32)] * 8, struct(8192 // 4, 32))
    held = lambda lowered: lowered.compile().memory_analysis().temp_size_in_bytes
    assert held(split) <= 1.1 * held(alone)
    assert split.as_text().count("optimization_barrier") >= 8


def test_a_debug_check_acts_only_when_checkified():
    def fn(x):
        checkify.debug_check((x > 0).all(), "not positive")
        return jnp.sin(x)

    by_rows(fn, X)
    assert "not positive" in jaxshard.parallelize(checkify.checkify(fn))(X)[0].get()


def test_64_bit_types_must_be_on_around_the_call():
    def fn(x):
        with jax.enable_x64():
            return ((x.astype(np.float64) + 1e8).sum(0) - 8e8).astype(np.float32)

    step = jaxshard.parallelize(fn, mesh_of(4), in_shardings=P("x"))
    with pytest.raises(jaxshard.ShardingError, match=r"float64.*around the call"):
        step(X)
    with jax.enable_x64():
        assert_same(step(X), X.sum(0))
