"""Pins, meshes, and the layouts in which arguments arrive."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.lax import with_sharding_constraint
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import FREE_LINKS, assert_same, kinds, mesh_of, normal

import jaxshard
from jaxshard import ShardingError

parallelize = functools.partial(jaxshard.parallelize, hardware=FREE_LINKS)
X, W = normal(0, 16, 8), normal(1, 8, 24)
MESH = mesh_of(4, 2)


def layer(x, w):
    return jnp.tanh(x @ w)


def pinning(pin):
    return lambda x, w: with_sharding_constraint(layer(x, w), pin).sum(1)


def put(x, mesh, *spec):
    return jax.device_put(x, NamedSharding(mesh, P(*spec)))


@pytest.mark.parametrize(
    "spec", [P(), P("y", "x"), P(("y", "x")), P(None, ("y", "x")), P(("x", "y"))], ids=str
)
def test_arguments_and_results_lie_as_pinned(spec):
    step = parallelize(layer, mesh=MESH, in_shardings=(spec, None), out_shardings=spec)
    x, w = step.place(X, W)
    for got, want in ((x, X), (step(x, w), layer(X, W))):
        assert got.sharding == NamedSharding(MESH, spec)
        for shard in got.addressable_shards:
            np.testing.assert_allclose(shard.data, np.asarray(want)[shard.index], atol=1e-5)


def test_a_pin_is_a_prefix_and_none_is_free():
    fn = lambda params, x: {"y": layer(x, params["w"][0] + params["w"][1]) + params["b"], "x": x}
    pins = {"in_shardings": [{"w": P(None, "y"), "b": None}, None], "out_shardings": {"y": P("x"), "x": None}}
    plan = parallelize(fn, mesh=MESH, **pins).plan({"w": [W, W], "b": W[0]}, X)
    assert [s.spec for s in plan.in_shardings[0]["w"]] == [P(None, "y")] * 2
    assert plan.out_shardings["y"].spec == P("x")
    assert [leaf.note for leaf in plan.arguments] == ["", "pinned", "pinned", ""]


@pytest.mark.parametrize(
    "pin", [P(None, ("y", "x")), NamedSharding(MESH, P("y", "x"))], ids=["bare", "named"]
)
def test_an_intermediate_pin_is_obeyed_and_checked(pin):
    options = {"mesh": MESH, "in_shardings": P(("x", "y")), "out_shardings": P(("x", "y"))}
    assert not parallelize(jnp.sin, **options).plan(X).collectives
    step = parallelize(lambda x: jnp.sin(with_sharding_constraint(x * 2, pin)), **options)
    assert step.plan(X).collectives
    assert_same(step(X), jnp.sin(X * 2))
    step.check(X)


@pytest.mark.parametrize(
    "pin", [P(None, "x"), NamedSharding(mesh_of(8), P(None, "x"))], ids=["bare", "named"]
)
def test_pins_hold_in_loops_and_in_the_backward_pass(pin):
    def loss(ws, x, constrain=with_sharding_constraint):
        return jax.lax.scan(lambda h, w: (constrain(jnp.tanh(h @ w), pin), None), x, ws)[0].sum()

    ws, step = normal(2, 3, 8, 8), parallelize(jax.grad(loss), in_shardings=(P(), P("x")))
    assert_same(step(ws, X), jax.grad(loss)(ws, X, lambda x, _: x))
    assert step.plan(ws, X).collectives
    step.check(ws, X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"in_shardings": (P(),)}, r"in_shardings does not fit.*the arguments \(batch, w\)"),
        ({"in_shardings": ({"y": P()}, None)}, r"for batch, of the form {'x': \*}, it has {'y': \*}"),
        ({"out_shardings": (P(), P())}, "out_shardings does not fit.*for result"),
        ({"in_shardings": (P("z"), None)}, r"batch\['x'\] is pinned.*no axis 'z'.*\['x', 'y'\]"),
        ({"out_shardings": P(None, None, "x")}, r"result is f32\[30, 24\], of rank 2"),
        ({"in_shardings": (P("x"), None)}, r"batch\['x'\] is f32\[30, 8\].*4 devices.*Pad it to 32"),
        ({"in_shardings": (None, P("x", "x"))}, "w is pinned.*at most once"),
        ({"out_shardings": P("x", unreduced={"y"})}, "unreduced axes"),
        ({"in_shardings": ("x", None)}, "in_shardings holds 'x'"),
        ({"out_shardings": NamedSharding(mesh_of(8), P())}, r"result is pinned on the mesh {'x': 8}"),
        ({"out_shardings": NamedSharding(Mesh(MESH.devices[::-1], ("x", "y")), P())}, "another order"),
        ({"mesh": None, "in_shardings": (None, P("a", "b"))}, r"\['a', 'b'\].*needs a `mesh`"),
    ],
)
def test_a_bad_pin_is_named(options, message):
    with pytest.raises(ShardingError, match=message):
        step = parallelize(lambda batch, w: layer(batch["x"], w), **{"mesh": MESH, **options})
        step({"x": normal(0, 30, 8)}, W)


def test_a_bad_intermediate_pin_is_named():
    with pytest.raises(ShardingError, match=r"axis 'z', but the mesh has \['x', 'y'\]"):
        parallelize(pinning(P("z")), mesh=MESH)(X, W)
    with pytest.raises(ShardingError, match=r"'a' and 'b'.*needs a `mesh`"):
        parallelize(pinning(P("a", "b")))(X, W)


def test_the_mesh_comes_from_the_context_then_the_pins_then_the_arguments():
    context, pinned, held = mesh_of(2, 4, names="cd"), mesh_of(4, 2, names="pq"), mesh_of(2, 4, names="ab")
    x = put(X, held, "a")
    with jax.set_mesh(context):
        assert parallelize(layer)(x, W).sharding.mesh == context
        assert parallelize(layer, mesh=MESH)(x, W).sharding.mesh == MESH
    assert parallelize(layer, out_shardings=NamedSharding(pinned, P()))(x, W).sharding.mesh == pinned
    assert parallelize(pinning(NamedSharding(pinned, P("q"))))(x, W).sharding.mesh == pinned
    assert parallelize(layer)(x, W).sharding.mesh == held
    assert parallelize(layer, out_shardings=P("b", "a"))(x, W).sharding.mesh == held
    assert parallelize(pinning(P("b", "a")))(x, W).sharding.mesh == held
    for argument in (X, x):
        assert parallelize(layer, out_shardings=P("data"))(argument, W).sharding.mesh.shape == {"data": 8}
        assert parallelize(pinning(P("data")))(argument, W).sharding.mesh.shape == {"data": 8}
    assert_same(parallelize(pinning(P()))(X, W), layer(X, W).sum(1))


def test_results_have_auto_axes_unless_the_context_is_explicit():
    explicit = jax.make_mesh((4, 2), ("x", "y"))
    gram = lambda x: with_sharding_constraint(x.T @ x, P("y"))  # would not trace under Explicit axes
    x = put(X, explicit, "x")
    for step in (parallelize(gram, mesh=explicit), parallelize(gram)):
        assert step(x).sharding.mesh.axis_types == (AxisType.Auto,) * 2
        with jax.set_mesh(explicit):
            result = step(x)
            step.check(*step.place(X))
            assert step.lower(x).compile()(x).sharding == result.sharding
        assert result.sharding.mesh == explicit
        assert_same(result, X.T @ X)


def test_an_argument_that_arrives_split_is_taken_as_it_is(monkeypatch):
    step, mesh = parallelize(layer, out_shardings=P("x")), mesh_of(8)
    x, by_rows, by_columns = put(X, mesh, "x"), put(W, mesh, "x"), put(W, mesh, None, "x")
    monkeypatch.setattr(jax, "device_put", None)
    for w in (by_rows, by_columns):
        plan = step.plan(x, w)
        assert (plan.in_shardings[1], plan.arguments[1].note) == (w.sharding, "as it arrived")
        assert kinds(plan)
        assert_same(step(x, w), layer(X, W))


def test_a_layout_of_another_mesh_is_translated_or_else_marked():
    step = parallelize(layer, mesh=MESH)
    assert step.plan(X, put(W, mesh_of(8), "x")).in_shardings[1].spec == P(("x", "y"))
    assert step.plan(X, put(W, mesh_of(2, 4), "x")).arguments[1].note == "moved before each call"


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (lambda x: jnp.sort(jnp.sin(x), axis=2), [(2, 4, 501)]),
        (
            lambda q, k: jnp.linalg.cholesky(jnp.einsum("bhgqd,bhkd->bhgqk", q, k)),
            [(2, 2, 2, 9, 9), (2, 2, 9, 9)],
        ),
    ],
    ids=["a batch of 2", "two KV heads"],
)
def test_the_shape_of_the_mesh_is_searched(fn, shapes):
    args = [
        np.broadcast_to(np.eye(*shape[-2:], dtype="f"), shape) * (1 + normal(0, *shape) / 99)
        for shape in shapes
    ]
    step = parallelize(fn)
    result = step(*args)
    assert result.addressable_shards[0].data.size == result.size // 8
    assert list(result.sharding.mesh.devices.flat) == jax.devices()
    step.check(*args)
