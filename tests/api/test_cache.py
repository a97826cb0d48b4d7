"""A function is traced again whenever `jax.jit` would trace it, and its second step compiles nothing."""

import dataclasses
import enum
import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import FREE_LINKS, assert_same, mesh_of, normal

import jaxshard
from jaxshard import ShardingError, Table

parallelize = functools.partial(jaxshard.parallelize, hardware=FREE_LINKS)
X = normal(0, 16, 8)
GAIN = jax.make_user_context(1.0)

# Each gives a function of no arguments that calls `fn(rows, extra)` in its own way.
CALLERS = {
    "from the host": lambda fn, extra: lambda: fn(X, extra),
    "placed": lambda fn, extra: functools.partial(fn, *fn.place(X, extra)),
    "under jit": lambda fn, extra: lambda: jax.jit(lambda x: fn(x, extra))(X),
    "under grad": lambda fn, extra: lambda: jax.value_and_grad(lambda x: fn(x, extra))(X)[0],
    "with a table": lambda fn, extra: functools.partial(fn, Table.from_array(X, 16), extra),
}
each_caller = pytest.mark.parametrize("caller", CALLERS.values(), ids=CALLERS)


def total(rows):
    return jnp.abs(rows[jnp.arange(8)]).sum()


@dataclasses.dataclass(unsafe_hash=True)
class Rate:
    value: float


@each_caller
@pytest.mark.parametrize("static", [1, ()], ids=["argument", "leaf"])
def test_a_static_value_that_changes_in_place_is_followed(caller, static):
    rate = Rate(1.0)
    call = caller(parallelize(lambda x, rate: total(x) * rate.value, static_argnums=static), rate)
    for rate.value in (1.0, 3.0, 1.0):
        assert_same(call(), total(X) * rate.value)


@each_caller
def test_a_user_context_is_followed(caller):
    call = caller(parallelize(lambda x, _: total(x) * GAIN.value), None)
    for gain in (1.0, 3.0, 1.0):
        with GAIN(gain):
            assert_same(call(), total(X) * gain)


@each_caller
def test_clearing_the_cache_reads_a_closure_again(caller):
    rate = Rate(1.0)
    step = parallelize(lambda x, _: total(x) * rate.value)
    (call := caller(step, None))()
    rate.value = 2.0
    step.clear_cache()
    assert_same(call(), total(X) * 2)


def test_clearing_all_of_jaxs_caches_does_too():
    rate = Rate(1.0)
    step = parallelize(lambda x: x * rate.value)
    step(*(placed := step.place(X)))
    rate.value = 2.0
    assert_same(step(*placed), X)
    jax.clear_caches()
    assert_same(step(*placed), X * 2)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (functools.partial(jax.numpy_rank_promotion, "raise"), "rank_promotion"),
        (functools.partial(jax.numpy_dtype_promotion, "strict"), "dtype_promotion=strict"),
    ],
)
def test_any_setting_that_jit_follows_is_followed(setting, message):
    step = parallelize(lambda x, row: x + row)
    step(*(placed := step.place(X, np.arange(8))))
    with setting(), pytest.raises(ValueError, match=message):
        step(*placed)


def test_equal_values_of_other_types_are_told_apart():
    Word = enum.StrEnum("Word", "a")
    step = parallelize(lambda x, word, number: (x + number, type(word).__name__))
    x = step.place(np.zeros(8, bool), "a", True)[0]
    assert [step(x, word, True)[1] for word in ("a", Word.a, "a")] == ["str", "Word", "str"]
    assert [step(x, "a", number)[0].dtype for number in (1, 1.0, True)] == [np.int32, np.float32, bool]


def test_an_object_with_slots_is_refused_like_any_other():
    class Model:
        __slots__ = ("w",)

    (model := Model()).w = X
    with pytest.raises(ShardingError, match="model is a Model, which is neither an array nor a pytree"):
        parallelize(lambda model: model.w * 2)(model)


@pytest.mark.parametrize("donated", [(), 0], ids=["kept", "donated"])
@pytest.mark.parametrize("pins", [None, (None, P("x"))], ids=["free", "a bare pin"])
def test_state_that_comes_back_whole_keeps_its_mesh(donated, pins, searches, compiles):
    """It was the only argument that named the mesh."""
    hardware = jaxshard.Hardware(1e9, 1e9, 1e6, 1.0)
    fn = lambda state, x: (state + 1, x * jnp.sort(state + 1)[0])
    step = parallelize(fn, in_shardings=pins, donate_argnums=donated, hardware=hardware)
    state, _ = step(jax.device_put(X[:, 0], NamedSharding(mesh_of(2, 4), P("x"))), X)
    assert state.is_fully_replicated
    searches.clear(), compiles.clear()
    state, _ = step(state, X)
    assert not searches and not compiles
    assert_same(state, X[:, 0] + 2)


def test_the_cycle_collector_runs_while_the_function_is_traced():
    seen = []
    parallelize(lambda x: seen.append(gc.isenabled()) or x).plan(X)
    assert seen == [True] and gc.isenabled()
