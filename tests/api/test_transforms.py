"""jit, grad, jvp and vmap, outside the decorator and inside."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import FREE_LINKS, assert_same, integers, mesh_of, normal

import jaxshard

parallelize = functools.partial(jaxshard.parallelize, hardware=FREE_LINKS)
W, X, IDS = normal(0, 8, 8) / 3, normal(1, 16, 8), integers(2, 8, 16)
X[0] = 0  # where softplus has a derivative only by its custom rule
WS = jnp.stack([W, W.T])


@jax.custom_vjp
def tripled_backward(x):
    return x


tripled_backward.defvjp(lambda x: (x, None), lambda _, g: (3 * g,))


def smooth(w, x=X, ids=IDS):
    return jnp.take_along_axis(jax.nn.softplus(x @ w) ** 2, ids[:, None], 1).sum() + jax.nn.softplus(x).sum()


def custom(w, x, ids):
    return smooth(tripled_backward(w), x, ids)


TRANSFORMS = {
    "jit": lambda f: jax.jit(f)(W, X, IDS),
    "grad": lambda f: jax.value_and_grad(f, (0, 1))(W, X, IDS),
    "jit of grad": lambda f: jax.jit(jax.grad(f))(W, X, IDS),
    "grad of jit": lambda f: jax.grad(jax.jit(f))(W, X, IDS),
    "grad of grad": lambda f: jax.grad(lambda w: (jax.grad(f)(w, X, IDS) ** 2).sum())(W),
    "vmap": lambda f: jax.vmap(f, (1, None, None))(WS.swapaxes(0, 1), X, IDS),
    "vmap of grad": lambda f: jax.vmap(jax.grad(f), (0, None, None))(WS, X, IDS),
    "grad of vmap": lambda f: jax.grad(lambda ws: jax.vmap(f, (0, None, None))(ws, X, IDS).prod())(WS),
    "grad of scan": lambda f: jax.grad(lambda ws: jax.lax.map(lambda w: f(w, X, IDS), ws).sum())(WS),
    "grad of remat": lambda f: jax.grad(jax.checkpoint(f))(W, X, IDS),
}
FORWARD = {
    "jvp": lambda f: jax.jvp(lambda w: f(w, X, IDS), [W], [W.T]),
    "jit of jvp": lambda f: jax.jit(lambda w: jax.jvp(lambda w: f(w, X, IDS), [w], [w.T])[1])(W),
    "hessian": lambda f: jax.hessian(f)(W, X, IDS),
    "jvp of jvp": lambda f: jax.jacfwd(jax.jacfwd(lambda s: f(s * W, X, IDS)))(1.0),
}
PINS = (None, P("x"), P("x"))
SPLIT = {fn: parallelize(fn, in_shardings=PINS) for fn in (smooth, custom)}


@pytest.mark.parametrize("name", [*TRANSFORMS, *FORWARD])
def test_outside_the_decorator(name):
    fn, transform = smooth if name in FORWARD else custom, (TRANSFORMS | FORWARD)[name]
    assert_same(transform(SPLIT[fn]), jax.jit(lambda: transform(fn))())


def test_inside_the_decorator():
    fn = jax.vmap(jax.grad(jax.jit(custom), (0, 1)), (0, None, None))
    assert_same(parallelize(fn, in_shardings=PINS)(WS, X, IDS), jax.jit(fn)(WS, X, IDS))


def test_forward_mode_of_a_custom_vjp_raises_as_on_one_device():
    with pytest.raises(jaxshard.ShardingError, match="no forward-mode derivative"):
        FORWARD["jvp"](SPLIT[custom])


def test_a_second_gradient_is_neither_planned_nor_compiled(searches, compiles):
    gradient = jax.grad(SPLIT[custom])
    gradient(W, X, IDS)
    searches.clear(), compiles.clear()
    gradient(W + 1, X, IDS)
    assert not searches and not compiles


def test_pins_reach_both_passes(searches):
    step = parallelize(lambda w, x: jnp.tanh(x @ w), mesh=mesh_of(8), in_shardings=(None, P(None, "x")))
    assert_same(*(jax.grad(lambda x, f=f: f(W, x).sum())(X) for f in (step, step.__wrapped__)))
    pinned = [
        [op for op in program.walk() if op.name == "sharding_constraint"] for program, *_ in searches[1:]
    ]
    assert [[op.params["sharding"].spec for op in ops] for ops in pinned] == [[P(None, "x")]] * 2


def test_results_that_are_integers_or_unused_leave_the_gradient_alone():
    fn = lambda x, key: ((x * jax.random.normal(key, x.shape)).sum(), (jnp.sqrt(x * x), x.argmax(0), key))
    got, want = (jax.grad(f, has_aux=True)(X, jax.random.key(0)) for f in (parallelize(fn), fn))
    assert np.isfinite(got[0]).all()
    assert_same(got, want)


@pytest.mark.parametrize(
    "outer", [jax.grad, jax.jit, lambda f: jax.jit(jax.grad(f))], ids=["grad", "jit", "both"]
)
def test_closed_over_tracers(outer):
    split = lambda w: parallelize(lambda x: custom(w, x, IDS), in_shardings=P("x"))(X)
    assert_same(outer(split)(W), outer(lambda w: custom(w, X, IDS))(W))


def test_nothing_is_donated_under_a_transformation():
    x = jax.device_put(X, NamedSharding(mesh_of(8), P("x")))
    step = parallelize(jnp.sin, donate_argnums=0)
    assert_same(jax.grad(lambda x: step(x).sum())(x), np.cos(X))
    assert not x.is_deleted()


@pytest.mark.parametrize("mesh", [mesh_of(4, 2), jax.make_mesh((4, 2), ("x", "y"))], ids=["auto", "explicit"])
@pytest.mark.parametrize("context", [jax.set_mesh, contextlib.nullcontext], ids=["set", "not set"])
def test_transformations_of_arguments_on_a_mesh(mesh, context):
    fn = lambda w, x: jax.nn.softplus(x @ tripled_backward(w))
    loss = lambda f: lambda w, x: f(w, x).sum()
    w, x = (jax.device_put(a, NamedSharding(mesh, spec)) for a, spec in ((W, P("y")), (X, P("x"))))
    step = parallelize(fn)
    with context(mesh):
        assert_same(jax.jit(step)(w, x), fn(W, X))
        assert_same(jax.jit(jax.grad(loss(step)))(w, x), jax.grad(loss(fn))(W, X))
        result, pullback = jax.vjp(step, w, x)
        assert_same(pullback(result), jax.vjp(fn, W, X)[1](fn(W, X)))


@pytest.mark.parametrize("pin", [P("data"), NamedSharding(mesh_of(4, 2), P("y", "x"))], ids=["bare", "named"])
def test_intermediate_pins_under_transformations(pin):
    step = parallelize(lambda w: jnp.tanh(jax.lax.with_sharding_constraint(X @ w, pin)).sum())
    assert_same(*(jax.vmap(jax.grad(f))(WS) for f in (step, lambda w: jnp.tanh(X @ w).sum())))


def test_another_mesh_may_be_set_around_jit():
    step = parallelize(jnp.cumsum, mesh=mesh_of(8), in_shardings=P("x"))
    with jax.set_mesh(mesh_of(2, 4, names="ab")):
        assert_same(jax.jit(step)(X), np.cumsum(X))
