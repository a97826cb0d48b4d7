"""A `shard_map`, or a parallelized function, inside another."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import FREE_LINKS, assert_same, kinds, mesh_of, normal, split_like_one_device

import jaxshard

GRID, X, W = mesh_of(4, 2), normal(0, 16, 8), normal(1, 8, 8)
ROWS, BOTH = P("x"), P("x", "y")


def manual(fn, specs=ROWS, out_specs=None, mesh=GRID, **options):
    return jax.shard_map(
        fn, mesh=mesh, in_specs=specs, out_specs=specs if out_specs is None else out_specs, **options
    )


MANUAL = {
    "mean": manual(lambda x: x - lax.pmean(x.mean(0), "x")),
    "unchecked": manual(lambda x: x * lax.psum(x.sum(), ("x", "y")), BOTH, check_vma=False),
    "ring": manual(
        lambda x: lax.ppermute(x, "x", [(i, (i + 1) % 4) for i in range(4)]) + lax.axis_index("x")
    ),
    "axes out of order": manual(lambda x: x[::-1], P(("y", "x"))),
    "gathered": manual(lambda x: lax.all_gather(x, "x", tiled=True, to="invarying"), ROWS, P()),
    "one manual axis": manual(lambda x: x * lax.psum(x.sum(), "x"), axis_names={"x"}),
    "loop": manual(lambda x: lax.fori_loop(0, 3, lambda _, x: jnp.sin(x) + lax.pmean(x, "x"), x)),
    "our routine": manual(
        lambda x: jaxshard.collectives.reshard(x, ROWS, P(None, "x")), ROWS, P(None, "x"), check_vma=False
    ),
}
AROUND = {
    "plain": lambda layer: layer,
    "grad": lambda layer: jax.grad(lambda w, x: jnp.sin(layer(w, x)).sum(), (0, 1)),
    "vmap": lambda layer: lambda w, x: jax.vmap(layer, (0, None))(jnp.stack([w, -w]), x),
    "scan": lambda layer: lambda w, x: lax.scan(lambda x, w: (layer(w, x), x), x, jnp.stack([w, -w])),
}


@pytest.mark.parametrize("name", MANUAL)
def test_a_shard_map_keeps_its_meaning_and_gives_the_mesh(name):
    layer = lambda w, x: MANUAL[name](jnp.tanh(x @ w))
    everything = lambda w, x: [around(layer)(w, x) for around in AROUND.values()]
    assert split_like_one_device(everything, W, X, mesh=None, strict=True).mesh == GRID


def test_its_collectives_are_in_the_plan_as_xla_compiles_them():
    step = jaxshard.parallelize(lambda x: MANUAL["loop"](x), GRID, in_shardings=ROWS, out_shardings=ROWS)
    (found,) = step.plan(X).collectives
    assert (found.kind, found.axes, found.count) == ("psum", ("x",), 3) and "shard_map" in found.reason
    costs = jaxshard.compare(step.plan(X), step.lower(X))
    assert costs["plan"].wire_bytes == costs["compiled"].wire_bytes > 0
    step.check(X)


def test_a_callback_in_it_fires_on_every_device():
    seen, mesh = [], mesh_of(4, 1)
    noting = lambda x: (jax.debug.callback(lambda x: seen.append(x[0, 0].item()), x), lax.psum(x, "y"))[1]
    jax.block_until_ready(jaxshard.parallelize(manual(noting, mesh=mesh, check_vma=False))(X))
    assert sorted(seen) == sorted(X[::4, 0])


@pytest.mark.parametrize("is_set", [False, True])
def test_explicit_axes_are_as_under_jit(is_set):
    mesh = jax.make_mesh((8,), ("x",))
    fn = lambda x: manual(lambda x: x - lax.pmean(x, "x"), mesh=mesh)(jnp.sin(x))
    x, step = jax.device_put(X, NamedSharding(mesh, ROWS)), jaxshard.parallelize(fn)
    with jax.set_mesh(mesh if is_set else None):
        assert_same(step(x), jax.jit(fn)(x))
        step.check(x)


def test_unreduced_and_symbolic_arguments_are_refused():
    mesh, step = jax.make_mesh((8,), ("x",)), jaxshard.parallelize(jnp.sin)
    parts = jax.jit(lambda x: jnp.dot(x.T, x, out_sharding=NamedSharding(mesh, P(unreduced={"x"}))))
    with pytest.raises(jaxshard.ShardingError, match="unreduced axis"):
        step(parts(jax.device_put(X, NamedSharding(mesh, ROWS))))
    with pytest.raises(jaxshard.ShardingError, match="symbolic size"):
        jax.export.export(jax.jit(step))(jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8"), "f4"))


def test_a_shard_map_with_no_mesh_takes_the_plans():
    fn = lambda x: jax.shard_map(lambda x: lax.pmean(x, "x"), in_specs=ROWS, out_specs=P())(x)
    assert_same(jaxshard.parallelize(fn, GRID)(X), X.reshape(4, 4, 8).mean(0))


def test_another_mesh_or_a_second_level_is_refused():
    with pytest.raises(
        jaxshard.ShardingError, match=r"test_shard_map.py:\d+: this shard_map splits over 'x' of 4"
    ):
        jaxshard.parallelize(lambda x: MANUAL["mean"](x), mesh_of(8))(X)
    inner = lambda x: jax.shard_map(lambda x: x, in_specs=P("y"), out_specs=P("y"), axis_names={"y"})(x)
    with pytest.raises(jaxshard.ShardingError, match="holds another"):
        jaxshard.parallelize(manual(inner, axis_names={"x"}))(X)


@pytest.mark.parametrize("around", AROUND)
def test_a_parallelized_function_joins_the_outer_search(around):
    plain = lambda w, x: jnp.tanh(x @ w)
    step = jaxshard.parallelize(AROUND[around](jaxshard.parallelize(plain)), hardware=FREE_LINKS)
    assert_same(step(W, X), AROUND[around](plain)(W, X))


@pytest.mark.parametrize("given", ["pins", "plan"])
def test_an_inner_functions_pins_or_plan_stand(given):
    product = lambda w, x: x @ w
    inner = jaxshard.parallelize(product, GRID, in_shardings=(ROWS, P(None, "x")), out_shardings=P())
    inner = jaxshard.parallelize(product, plan=inner.plan(W, X)) if given == "plan" else inner
    outer = jaxshard.parallelize(lambda w, x: jnp.sin(inner(w, x)))
    np.testing.assert_allclose(outer(W, X), np.sin(X @ W), atol=1e-5)
    assert outer.plan(W, X).mesh == GRID and kinds(outer.plan(W, X))


def test_specs_that_come_from_a_type_are_as_under_jit():
    def total(x):
        summed = lambda part: lax.psum(part.sum(), "e")
        return jax.shard_map(summed, in_specs=jax.typeof(x).sharding.spec, out_specs=P())(x)

    step = jaxshard.parallelize(total)
    with jax.set_mesh(jax.make_mesh((8,), ("e",))):
        assert step(jax.device_put(np.arange(16.0), P("e"))) == 120
        assert step(jax.device_put(np.arange(16.0), P())) == 8 * 120


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jax.sharding.reshard(x * 2, P(None, "e")),
        lambda x: jnp.einsum("ab,ac->bc", x, x, out_sharding=P("e")),
        lambda x: x + jnp.ones(x.shape, out_sharding=P("e")),
        lambda x: x.at[np.arange(8) * 3 % 16].get(out_sharding=P("e")),
        lambda x: jax.shard_map(lambda part: part - part.max(), out_specs=P("e"))(x),
    ],
)
def test_code_for_explicit_axes(fn):
    with jax.set_mesh(jax.make_mesh((8,), ("e",))):
        x = jax.device_put(np.arange(128.0).reshape(16, 8), P("e"))
        np.testing.assert_allclose(jaxshard.parallelize(fn)(x), jax.jit(fn)(x))
        jaxshard.parallelize(fn).check(x)


def test_check_gives_a_mesh_to_a_shard_map_without_one():
    total = jax.shard_map(lambda x: lax.psum(x, "x"), in_specs=P("x"), out_specs=P())
    step = jaxshard.parallelize(total, mesh=mesh_of(8))
    step.check(np.arange(16.0))
    np.testing.assert_array_equal(step(np.arange(16.0)), [56, 64])


def test_a_jit_traced_inside_still_splits_outside():
    inner = jaxshard.parallelize(lambda x: x * 2, out_shardings=P("x"), mesh=mesh_of(8))
    jitted, x = jax.jit(lambda x: inner(x) + 1), np.arange(16.0)
    jaxshard.parallelize(lambda x: jitted(x) + 1, mesh=mesh_of(8))(x)
    assert "shard_map" in str(jitted.trace(x).jaxpr)


def test_reduced_and_unreduced_values_inside_a_shard_map():
    summed = manual(lambda x: lax.psum(lax.pcast(x, "x", to="unreduced"), "x"), ROWS, P())
    gather = lambda x: lax.all_gather(x, "x", tiled=True, to="reduced")
    gathered = manual(lambda x: lax.pcast(gather(x), "x", to="varying") ** 2)
    fn = jax.value_and_grad(lambda x: jnp.sin(summed(x)).sum() + gathered(x).sum())
    plain = jax.value_and_grad(lambda x: jnp.sin(x.reshape(4, 4, 8).sum(0)).sum() + 4 * (x**2).sum())
    step = jaxshard.parallelize(fn, GRID, in_shardings=ROWS)
    assert_same(step(X), plain(X))
    assert {"psum", "all_gather", "psum_scatter"} <= set(kinds(step.plan(X)))
