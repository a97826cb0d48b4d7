"""Arguments as people pass them, and what a call caches."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import FREE_LINKS, assert_same, integers, mesh_of, normal, split_like_one_device

import jaxshard
from jaxshard import ShardingError

parallelize = functools.partial(jaxshard.parallelize, hardware=FREE_LINKS)
X, W = normal(0, 16, 8), normal(1, 8, 24)


def layer(x, w):
    return jnp.tanh(x @ w)


def test_a_bare_decorator_keeps_the_name_and_splits_over_all_devices():
    @jaxshard.parallelize
    def wide(x):
        """Some words."""
        return jnp.sin(x @ x.T)

    x = normal(0, 256, 64)
    result = wide(x)
    assert (wide.__name__, wide.__doc__) == ("wide", "Some words.")
    assert_same(result, jnp.sin(x @ x.T))
    assert result.addressable_shards[0].data.size == result.size // 8
    assert_same(result[0] + result[1], jnp.sin(x[0] @ x.T) + jnp.sin(x[1] @ x.T))


@pytest.mark.parametrize(
    "put",
    [
        lambda x: x.astype(np.float64),
        np.asfortranarray,
        jnp.asarray,
        lambda x: jax.device_put(x, jax.devices()[3]),
        lambda x: jax.device_put(x, NamedSharding(mesh_of(2), P("x"))),
        lambda x: jax.device_put(x, NamedSharding(mesh_of(2, 4, names="ab"), P("b", "a"))),
        lambda x: jax.device_put(x, NamedSharding(jax.make_mesh((8,), ("e",)), P("e"))),
        lambda x: jax.device_put(x, NamedSharding(jax.sharding.Mesh(jax.devices()[::-1], "r"), P("r"))),
    ],
    ids=["float64", "fortran", "uncommitted", "one device", "two devices", "2x4", "explicit", "reversed"],
)
@pytest.mark.parametrize("mesh", [None, mesh_of(4, 2)], ids=["no mesh", "a mesh"])
def test_arrays_may_lie_anywhere(put, mesh):
    step = parallelize(layer, mesh=mesh)
    assert_same(step(put(X), W), layer(X, W))
    step.check(put(X), W)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.complex64, jnp.int8, jnp.bool_])
def test_dtypes(dtype):
    x = (X * 3 + (1j * X if dtype == jnp.complex64 else 0)).astype(dtype)
    split_like_one_device(lambda x: (x * x, x.sum(0)), x, in_shardings=P("x"), tolerance=2e-2)


def test_x64_is_part_of_the_cache_key():
    step, x = parallelize(lambda x: (x * x).sum(0), in_shardings=P("x")), X.astype(np.float64) / 3
    assert step(x).dtype == np.float32
    with jax.enable_x64():
        assert_same(step(x), (x * x).sum(0), tolerance=1e-14)
        step.check(x)


def test_empty_arrays_and_functions():
    split_like_one_device(lambda x, e: (jnp.concatenate([x, e]), e.sum(0), e + 1), X, np.zeros((0, 8), "f"))
    assert_same(parallelize(lambda: jnp.arange(16.0))(), jnp.arange(16.0))
    assert parallelize(lambda x: None)(X) is None


def test_python_scalars_stay_weak_and_are_not_baked_in(compiles):
    fn = lambda x, scale, count, flag: (jnp.where(flag, x * scale, x), count + 1)
    step, x = parallelize(fn), X.astype(jnp.bfloat16)
    step(x, 1.0, 0, False)
    compiles.clear()
    scaled, count = step(x, 2.0, 5, True)
    assert not compiles
    assert count.weak_type
    assert_same((scaled, count), jax.jit(fn)(x, 2.0, 5, True))


def test_typed_keys_go_in_and_out():
    fn = lambda keys: (jax.vmap(jax.random.normal)(keys), jax.vmap(jax.random.fold_in, (0, None))(keys, 1))
    step, keys = parallelize(fn, in_shardings=P("x")), jax.random.split(jax.random.key(0), 16)
    assert_same(step(step(keys)[1]), fn(fn(keys)[1]))
    step.check(*step.place(keys))


def test_keywords_are_bound_to_positions_and_share_a_plan(searches):
    def fn(x, w, shift=1.0, *, scale=1.0, **rest):
        return layer(x, w) * scale + shift + sum(rest.values())

    step = parallelize(fn, mesh=mesh_of(8), in_shardings=(P(None, "x"), None))
    assert_same(step(w=W, x=X), step(X, W))
    assert len(searches) == 1
    assert_same(step(X, W, scale=2.0, extra=W[0]), fn(X, W, scale=2.0, extra=W[0]))
    x, w, keywords = step.place(X, w=W, scale=2.0)
    assert x.sharding.spec == P(None, "x")
    assert_same(step.lower(X, W, scale=2.0).compile()(x, w, **keywords), fn(X, W, scale=2.0))


@pytest.mark.parametrize("option", [{"static_argnums": 1}, {"static_argnums": -1}, {"static_argnames": "n"}])
def test_each_static_value_is_traced_once(option):
    traced = []

    def power(x, n):
        traced.append(n)
        return x**n

    step = parallelize(power, **option)
    (x, _), ones = step.place(X, 2), integers(0, 3, 16, 8)
    for n in (2, 3, 2):
        assert_same(step(x, n), jnp.asarray(X) ** n)
        assert_same(step(x, n=n), jnp.asarray(X) ** n)
    assert traced == [2, 3]
    assert (step(ones, 2).dtype, step(ones, 2.0).dtype) == (np.int32, np.float32)


def test_shapes_dtypes_and_structures_each_get_a_plan():
    fn = lambda tree: jax.tree.map(lambda x: x.sum(0), tree)
    step = parallelize(fn)
    for tree in ({"a": X}, {"a": W}, {"b": W}, {"b": W.astype(np.int32)}, {"a": X}):
        assert_same(step(*step.place(tree)), jax.jit(fn)(tree))


@pytest.mark.parametrize("mesh", [mesh_of(8), jax.make_mesh((8,), ("e",))], ids=["auto", "explicit"])
def test_closed_over_constants_may_be_split(mesh):
    w = jax.device_put(W, NamedSharding(mesh, P(mesh.axis_names[0])))
    step = parallelize(lambda x: layer(x, w) + W[0])
    assert_same(step(X), layer(X, W) + W[0])
    step.check(X)


def test_methods_and_leaves_that_are_not_arrays():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Model:
        w: jax.Array
        activation: object

        @parallelize
        def apply(self, x):
            return self.activation(x @ self.w), "done"

    for activation in (jnp.tanh, jax.nn.relu):
        result, word = Model(W, activation).apply(X)
        assert word == "done"
        assert_same(result, activation(X @ W))
    assert [leaf.path for leaf in Model(W, jnp.tanh).apply.plan(X).arguments] == ["self.w", "x"]


@pytest.mark.parametrize("count", [1, 6])
def test_one_device_and_six(count):
    plan = split_like_one_device(jax.grad(lambda w, x: layer(x, w).sum()), W, X, mesh=mesh_of(count))
    assert np.prod(plan.out_shardings.shard_shape(W.shape)) == W.size // count


def test_callbacks_fire_once():
    seen = []
    step = parallelize(lambda x: jax.debug.callback(seen.append, x.sum()) or x * 2, in_shardings=P("x"))
    jax.block_until_ready(step(X))
    jax.effects_barrier()
    np.testing.assert_allclose(seen, [X.sum()], rtol=1e-5)


@pytest.mark.parametrize(
    "change",
    [
        lambda state: state.update(a=state["a"] + 1),
        lambda state: state.update(a=state["b"], b=state["a"]),
        lambda state: state.setdefault("a2", state["a"]),
    ],
    ids=["written", "swapped", "added"],
)
def test_a_mutated_argument_raises_unless_it_is_returned(change):
    state = {"a": X, "b": X + 1}
    with pytest.raises(ShardingError, match=r"changes state\['a2?'\] in place"):
        parallelize(lambda state: (change(state), state["a"])[1])(state)
    returning = lambda state: (change(state), state)[1]
    assert_same(parallelize(returning)(state), jax.jit(returning)(state))


def test_a_mutable_array_raises():
    def add(ref, x):
        ref[...] += x

    with pytest.raises(ShardingError):
        parallelize(add)(jax.new_ref(jnp.zeros_like(X)), X)


def test_a_shard_map_outside_raises():
    mapped = functools.partial(jax.shard_map, mesh=mesh_of(8), in_specs=P("x"), out_specs=P("x"))
    with pytest.raises(ShardingError, match="inside a shard_map"):
        mapped(parallelize(jnp.sin))(X)


class Settings:
    def __init__(self):
        self.scale = 2.0


@pytest.mark.parametrize(
    ("options", "args", "message"),
    [
        ({"static_argnums": 5}, (), r"static_argnums.*\[5\].*\['x', 'w'\]"),
        ({"donate_argnames": "state"}, (), r"donate_argnames has \['state'\]"),
        ({"donate_argnums": 0, "static_argnames": "x"}, (), "both static and donated"),
        ({"static_argnums": 1}, (X, W), "static argument w is a ndarray, which is not hashable"),
        ({"mesh": (4, 2)}, (), r"mesh is \(4, 2\)"),
        ({"hardware": "h1000"}, (), "h1000.*h100"),
        ({"memory_limit": "lots"}, (), "memory_limit is 'lots'"),
        ({"memory_limit": 0}, (), "memory_limit is 0"),
        ({"exchange_groups": 0}, (), "exchange_groups is 0"),
        ({"plan": 3}, (), "plan is 3"),
        ({}, (X, {"name": np.array(["a"])}), r"w\['name'\] is not a value that JAX can take"),
        ({}, (X, [Settings()]), r"w\[0\] is a Settings.*static_argnames"),
        ({}, (X, jax.ShapeDtypeStruct(W.shape, W.dtype)), "w is a ShapeDtypeStruct"),
    ],
)
def test_bad_input_is_named(options, args, message):
    with pytest.raises(ShardingError, match=message):
        parallelize(layer, **options)(*args)


def test_the_functions_own_errors_pass_through():
    with pytest.raises(TypeError, match="missing a required argument: 'w'"):
        parallelize(layer)(X)
    with pytest.raises(TypeError, match="contracting dimensions"):
        parallelize(layer)(X, X)


def test_a_traced_flag_is_named_in_the_users_terms():
    def forward(x, train):
        return x if train else -x

    with pytest.raises(
        jax.errors.TracerBoolConversionError, match=r"(?s)forward.*argument train.*static_arg"
    ):
        parallelize(forward)(X, True)


def test_a_consumed_argument_is_named():
    step = parallelize(lambda state: {"w": state["w"] + 1}, donate_argnums=0)
    step(state := step({"w": W}))
    with pytest.raises(RuntimeError, match=r"state\['w'\] has been deleted"):
        step(state)


def test_an_empty_batch():
    split_like_one_device(lambda w, x: (w - jax.grad(lambda w: jnp.tanh(x @ w).sum())(w), 2 * x), W, X[:0])


def test_a_plan_for_one_device_says_how_to_get_more():
    assert "JAX_NUM_CPU_DEVICES=8" in str(parallelize(jnp.sin, mesh=mesh_of(1)).plan(X))
