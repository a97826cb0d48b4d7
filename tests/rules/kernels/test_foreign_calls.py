"""Calls through `jax.ffi`, and functions with `custom_partitioning`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxlib import lapack
from support import kinds, mesh_of, normal, split_like_one_device

import jaxshard
from jaxshard.ir.tracing import to_jaxpr, to_program
from jaxshard.rules import rule
from jaxshard.rules.registry import rule_for

BY_ROWS = {"in_shardings": P("x"), "out_shardings": P("x")}


def cholesky(x):
    """By one of JAX's own targets, which takes any number of batch dimensions."""
    target = lapack.prepare_lapack_call("potrf_ffi", x.dtype)
    results = jax.ShapeDtypeStruct(x.shape, x.dtype), jax.ShapeDtypeStruct(x.shape[:-2], np.int32)
    return jax.ffi.ffi_call(target, results, vmap_method="expand_dims")(x, uplo=np.uint8(ord("L")))[0]


@pytest.mark.parametrize("run", [None, lambda site, x: site.bind(x)])
def test_a_rule_for_one_target(run, monkeypatch):
    x = normal(0, 8, 2, 4, 4)
    x, fn = x @ x.mT + np.eye(4, dtype=np.float32), lambda x: lax.map(jax.vmap(cholesky), x[None])[0]
    assert [each.name for each in split_like_one_device(fn, x, **BY_ROWS).fallbacks] == ["ffi_call"]

    monkeypatch.setitem(rule.USERS_RULES, "lapack_spotrf_ffi", None)

    @jaxshard.rule("lapack_spotrf_ffi")
    def cholesky_rule(x, *, uplo):
        return jaxshard.Rule("...__ -> ...__, ...", flops=int(uplo), run=run)

    assert not split_like_one_device(lambda x: fn(x), x, strict=True, **BY_ROWS).collectives
    assert rule_for(*to_program(to_jaxpr(cholesky, x)).ops).flops == ord("L")
    other = lambda x: jax.ffi.ffi_call("another_target", x)(x)
    assert rule_for(*to_program(to_jaxpr(other, x)).ops).is_fallback


def partitioned(fn, on_shards=None, **options):
    """It takes the layouts that it is offered."""

    def partition(mesh, operands, results):
        shardings = jax.tree.map(lambda x: x.sharding, (results, operands))
        return mesh, on_shards(operands) if on_shards else fn, *shardings

    wrapped = custom_partitioning(fn)
    wrapped.def_partition(partition, **options)
    return wrapped


def ways_of(fn, *args):
    (op,) = to_program(to_jaxpr(fn, *args)).ops
    return {way.states for way in rule_for(op).ways(op)[1:]}


@pytest.mark.parametrize(
    "options",
    [
        {"sharding_rule": "... d -> ... d", "need_replication_factors": ("d",)},
        {"sharding_rule": "...1 d -> ...1 d", "need_replication_factors": ("d",)},
        {"sharding_rule": SdyShardingRule(*[(ArrayMapping(*"abd"),)] * 2, need_replication_factors=("d",))},
        {"sharding_rule": lambda mesh, *types: ("a b d -> a b d", {"need_replication_factors": ("d",)})},
    ],
)
def test_each_form_of_sharding_rule(options):
    fn, x = partitioned(lambda x: jnp.cumsum(x, -1), **options), normal(0, 8, 8, 8)
    assert ways_of(fn, x) == {(0, 0), (1, 1)}
    assert not split_like_one_device(lambda x: fn(x), x, strict=True, **BY_ROWS).collectives


def test_only_the_major_factor_of_a_dimension_splits():
    fn = partitioned(lambda x: x.reshape(-1, 4), sharding_rule="(a b) -> a b")
    assert ways_of(fn, normal(0, 64)) == {(0, 0)}
    assert not split_like_one_device(lambda x: fn(x), normal(0, 64), **BY_ROWS).collectives


def test_the_collectives_of_partition_are_in_the_plan():
    summed = lambda operands: lambda a, b: lax.psum(a @ b, operands[0].sharding.spec[1] or ())
    product = partitioned(
        lambda a, b: a @ b, summed, sharding_rule="m k, k n -> m n", reduction_factors=("k",)
    )
    pins = {"in_shardings": (P(None, "x"), P("x")), "out_shardings": P()}
    plan = split_like_one_device(lambda a, b: product(a, b), normal(0, 3, 256), normal(1, 256, 3), **pins)
    assert kinds(plan) == {"psum"}


def test_partition_gets_the_layouts_that_it_asks_for():
    def partition(axis, mesh, operands, result):
        rows = NamedSharding(mesh, P(operands[0].sharding.spec[0]))
        return mesh, lambda x: jnp.cumsum(x, axis), rows, (rows,)

    fn = custom_partitioning(lambda x, axis: jnp.cumsum(x, axis), static_argnums=(1,))
    fn.def_partition(partition, sharding_rule="a b -> a b")
    pins = dict.fromkeys(BY_ROWS, P("x", "y"))
    assert split_like_one_device(lambda x: fn(x, 1), normal(0, 2, 64), mesh=mesh_of(2, 4), **pins).collectives
    split_like_one_device(lambda x: fn(x, 1), normal(0, 3, 5))


def test_a_gradient_inside_scan():
    double = partitioned(lambda x: 2 * x, sharding_rule="... -> ...")
    layer = jax.custom_vjp(lambda x: double(x))
    layer.defvjp(lambda x: (double(x), None), lambda _, cotangent: (double(cotangent),))
    loss = lambda x: lax.scan(lambda x, _: (jnp.sin(layer(x)), None), x, length=3)[0].sum()
    assert not split_like_one_device(jax.grad(loss), normal(0, 16, 4), strict=True, **BY_ROWS).collectives


def test_with_no_sharding_rule_the_function_itself_splits():
    fn = partitioned(lambda x: jnp.sin(x))
    assert not split_like_one_device(lambda x: fn(x), normal(0, 16, 4), strict=True, **BY_ROWS).collectives


def test_a_partition_that_gives_other_shapes_is_refused():
    fn = partitioned(lambda x: x, lambda _: lambda x: jnp.zeros((16, 4)), sharding_rule="a b -> a b")
    with pytest.raises(jaxshard.ShardingError, match="give shards of shapes"):
        jaxshard.parallelize(lambda x: fn(x), mesh=mesh_of(8), **BY_ROWS)(normal(0, 16, 4))


def test_empty_operands_of_jax_s_own_operations():
    def fn(x, empty):
        joined = jnp.concatenate([x, empty], 1) + empty @ empty.T[:, :4] + empty.sum(1, keepdims=True)
        return joined.at[1:3].set(x[3:5]).at[:, np.zeros(0, int)].add(empty) + jnp.pad(
            empty, ((0, 0), (1, 3))
        )

    split_like_one_device(fn, normal(0, 16, 4), normal(0, 16, 0), **BY_ROWS)
