"""Ownership of buffers, the layout of state, determinism, and a harmless import."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import FREE_LINKS, assert_same, mesh_of, normal

import jaxshard

parallelize = functools.partial(jaxshard.parallelize, hardware=FREE_LINKS)
X = normal(0, 16, 8)
PARAMS = {"up": normal(1, 8, 32) / 3, "down": normal(2, 32, 8) / 6}
OPTIMIZER = optax.adam(1e-2, eps=1e-3)


def loss(params, x):
    return jnp.mean((jnp.tanh(x @ params["up"]) @ params["down"] - x) ** 2)


def train(state, x):
    params, moments = state
    value, grads = jax.value_and_grad(loss)(params, x)
    updates, moments = OPTIMIZER.update(grads, moments)
    return value, (optax.apply_updates(params, updates), moments)


def pointers(tree):
    return {s.data.unsafe_buffer_pointer() for x in jax.tree.leaves(tree) for s in x.addressable_shards}


def test_what_runs_is_one_shard_map_with_the_plans_collectives():
    step, state = parallelize(train, mesh=mesh_of(4, 2)), (PARAMS, OPTIMIZER.init(PARAMS))
    lowered, launches = step.lower(state, X), step.plan(state, X).collectives
    assert lowered.as_text().count("sdy.manual_computation") == 1
    names = ("all-reduce(", "all-gather(", "reduce-scatter(", "all-to-all(", "collective-permute(")
    compiled = lowered.compile().as_text()
    assert 0 < sum(compiled.count(f" {name}") for name in names) <= len(launches)


@pytest.mark.parametrize("pin", [P(), P("x")], ids=str)
@pytest.mark.parametrize("source", ["host", "one device", "placed"])
def test_place_and_check_leave_their_arguments_alone(pin, source):
    step = parallelize(lambda x: x + 1, mesh=mesh_of(8), in_shardings=pin, donate_argnums=0)
    aligned = np.asarray(jnp.array(X))  # so that JAX could use its memory as it is
    x = {"host": aligned, "one device": jnp.array(X), "placed": step.place(X)[0]}[source]
    (placed,) = step.place(x)
    assert pointers(placed).isdisjoint({x.ctypes.data} if source == "host" else pointers(x))
    step.check(x)
    step(placed)
    assert placed.is_deleted()
    np.testing.assert_array_equal(x, X)


def test_only_donated_arguments_are_consumed():
    fn = lambda a, b: (a + 1, b + 1)
    host, on_device = np.asarray(jnp.array(X)), jnp.array(X)
    step = parallelize(fn, mesh=mesh_of(8), in_shardings=P(), donate_argnames="a")
    a, b = step.place(X, X)
    jax.block_until_ready([step(a, b), step(host, on_device)])
    assert a.is_deleted()
    assert_same([host, b, on_device], [X] * 3)


def test_one_array_may_start_two_donated_leaves_and_be_read_too():
    step = parallelize(lambda state, x: (state[0] + x, state[1] * 2), in_shardings=P(), donate_argnums=0)
    x = jnp.array(X)
    assert_same(step((x, x), x), (X * 2, X * 2))


@pytest.mark.parametrize("donated", [(), 0], ids=["kept", "donated"])
def test_the_second_step_neither_plans_nor_moves_nor_compiles(donated, searches, compiles, monkeypatch):
    step, want = parallelize(train, donate_argnums=donated), (PARAMS, OPTIMIZER.init(PARAMS))
    _, state = step(jax.tree.map(np.asarray, want), X)
    x = step.place(state, X)[1]
    searches.clear(), compiles.clear()
    with monkeypatch.context() as patch, jax.transfer_guard("disallow"):
        patch.setattr(jax, "device_put", None)
        for _ in range(2):
            _, state = step(state, x)
    assert not searches and not compiles
    assert not state[0]["up"].sharding.is_fully_replicated
    for _ in range(3):
        _, want = jax.jit(train)(want, X)
    assert_same(state, want)


def test_state_is_moved_once_but_weights_under_a_gradient_are_not():
    awkward = jax.device_put(PARAMS, NamedSharding(mesh_of(8), P()))
    state = awkward, OPTIMIZER.init(PARAMS)
    assert not parallelize(train).plan(state, X).in_shardings[0][0]["up"].is_fully_replicated
    assert parallelize(jax.grad(loss)).plan(awkward, X).in_shardings[0]["up"].is_fully_replicated


def test_pins_decide_the_layout_of_state_and_then_donation():
    fn, mesh = lambda a, b: a + b, mesh_of(8)
    pins = P("x"), P(None, "x")
    for donated in (0, 1):
        plan = parallelize(fn, mesh=mesh, in_shardings=pins, donate_argnums=donated).plan(X, X)
        assert plan.out_shardings.spec == pins[donated]
    assert parallelize(jnp.sin, mesh=mesh, out_shardings=pins[1]).plan(X).in_shardings[0].spec == pins[1]


PLANNING = """
import sys, jax
settings = dict(jax.config.values)
import jaxshard
assert settings == {name: jax.config.values[name] for name in settings}

def step(params, x):
    loss = lambda p: (jax.nn.gelu(x @ p["up"]) @ p["down"]).var()
    return jax.tree.map(lambda w, g: w - g, params, jax.grad(loss)(params))

shape = lambda *sizes: jax.ShapeDtypeStruct(sizes, "bfloat16")
mesh = jax.sharding.AbstractMesh((16, 4), ("data", "model"))
args = {"up": shape(4096, 16384), "down": shape(16384, 4096)}, shape(65536, 4096)
jaxshard.parallelize(step, mesh=mesh, hardware="h100").plan(*args).save(sys.argv[1])
jax.config.update("jax_num_cpu_devices", int(sys.argv[2]))  # raises once a backend has started
assert len(jaxshard.parallelize(lambda: jax.numpy.arange(12))().devices()) == int(sys.argv[2])
"""


def test_plans_are_the_same_in_every_process_and_need_no_backend(tmp_path):
    for seed in "16":
        command = [sys.executable, "-c", PLANNING, tmp_path / seed, seed]
        subprocess.run(command, check=True, env={**os.environ, "PYTHONHASHSEED": seed})
    assert (tmp_path / "1").read_text() == (tmp_path / "6").read_text()
    assert jaxshard.Plan.load(tmp_path / "1").collectives
