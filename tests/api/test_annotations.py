"""What the user tells XLA reaches it: memories, scopes, lines and metadata."""

import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.compute_on import compute_on
from jax.experimental.xla_metadata import set_xla_metadata, xla_metadata_call
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import FREE_LINKS, assert_same, mesh_of, normal, split_like_one_device

import jaxshard
from jaxshard.ir.tracing import to_jaxpr, to_program
from jaxshard.rewrites.by_cost.chains import stack_chains

MESH, X = mesh_of(8), normal(0, 64, 16)
HOST, DEVICE = jax.memory.Space.Host, jax.memory.Space.Device


def on_host(*spec):
    return NamedSharding(MESH, P(*spec), memory_kind="pinned_host")


def update(w, moment):
    moment = 0.9 * jax.device_put(moment, DEVICE) + jnp.sin(w)
    return w - moment, jax.device_put(moment, HOST)


def test_state_stays_in_host_memory_from_step_to_step():
    step = jaxshard.parallelize(update, donate_argnums=(0, 1), hardware=FREE_LINKS)
    state = step.place(X, jax.device_put(X, on_host("x")))
    step.check(*state)
    w, moment = step(*step(*state))
    assert (w.sharding.memory_kind, moment.sharding.memory_kind) == ("device", "pinned_host")
    assert_same((w, moment), jax.jit(lambda w: update(*update(w, jax.device_put(w, HOST))))(X))


def test_pins_name_a_memory_and_a_layout():
    fn = lambda x: (jax.device_put(x, DEVICE) + 1, x)
    pins = {"in_shardings": on_host("x"), "out_shardings": (on_host(), on_host(None, "x"))}
    results = jaxshard.parallelize(fn, **pins)(X)
    assert [result.sharding for result in results] == list(pins["out_shardings"])
    assert_same(results, (X + 1, X))


@pytest.mark.parametrize("is_scanned", [False, True])
def test_offloaded_activations_cost_time_and_no_memory(is_scanned):
    def gradient(policy):
        layer = jax.checkpoint(lambda x, w: jnp.sin(checkpoint_name(x @ w, "kept")), policy=policy)
        scanned = lambda ws, x: lax.scan(lambda x, w: (layer(x, w), None), x, ws, unroll=not is_scanned)[0]
        unrolled = lambda ws, x: [x := layer(x, w) for w in ws][-1]
        return jax.grad(lambda ws, x: (scanned if is_scanned else unrolled)(ws, x).sum())

    policies = jax.checkpoint_policies
    offloading = policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["kept"],
        offload_src="device",
        offload_dst="pinned_host",
    )
    split_like_one_device(gradient(offloading), normal(1, 3, 16, 16) / 4, X)
    large = jax.ShapeDtypeStruct((16, 1024, 1024), "f4"), jax.ShapeDtypeStruct((1 << 17, 1024), "f4")
    options = {"mesh": AbstractMesh((8,), ("x",)), "hardware": "h100", "in_shardings": (P(), P("x"))}
    kept, offloaded = (
        jaxshard.parallelize(gradient(p), **options)
        for p in (policies.save_only_these_names("kept"), offloading)
    )
    assert offloaded.plan(*large).peak_bytes < 0.7 * kept.plan(*large).peak_bytes
    assert offloaded.plan(*large).seconds > 2 * kept.plan(*large).seconds
    assert "pinned_host" in offloaded.lower(*large).as_text()


def test_scopes_and_lines_reach_the_compiled_program():
    def layer(x, w):
        with jax.named_scope("block"):
            return jnp.tanh(x @ w), None

    def loss(ws, x):
        with jax.named_scope("model"):
            return lax.scan(layer, x, ws)[0].sum()

    step = jaxshard.parallelize(jax.grad(loss), MESH, in_shardings=(P(), P("x")), hardware=FREE_LINKS)
    text = step.lower(normal(1, 3, 16, 16), X).compile().as_text()
    names = set(re.findall(r'op_name="([^"]*)"', text))
    for way in (r"jvp\(model\)", r"transpose\(jvp\(model\)\)"):
        assert any(re.search(rf"/{way}/while/body/(closed_call/)?block/dot_general", name) for name in names)
    assert "test_annotations.py" in text and f"line={layer.__code__.co_firstlineno + 2}" in text


def marked(x):
    with set_xla_metadata(mark="mine"):
        return jnp.sin(x)


@pytest.mark.parametrize(
    ("fn", "attribute"),
    [
        (marked, 'mark = "mine"'),
        (xla_metadata_call(jnp.sin, mark="mine"), 'mark = "mine"'),
        (
            compute_on(jnp.sin, compute_type="device_host", out_memory_spaces=DEVICE),
            '_xla_compute_type = "host"',
        ),
    ],
)
def test_metadata_stays_on_its_own_operations(fn, attribute):
    both = lambda x: jnp.cos(jnp.sin(x)) + jax.vmap(fn)(x)
    step = jaxshard.parallelize(both, MESH, in_shardings=P("x"), out_shardings=P("x"), strict=True)
    (line,) = (line for line in step.lower(X).as_text().splitlines() if attribute in line)
    assert "sine" in line and "cosine" not in line and "8x16" in line
    assert_same(step(X), np.cos(np.sin(X)) + np.sin(X))


CACHED = """
import sys, jax, jax.numpy as jnp, numpy as np, optax, jaxshard
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.rpartition("/")[2]))

def step(params, ids):
    layer = lambda x, w: (jnp.tanh(jnp.roll(x, 1, 0) @ w), None)
    loss = lambda p: jax.lax.scan(layer, p["table"][ids], p["layers"])[0].max(0).sum()
    return optax.apply_updates(params, jax.grad(loss)(params))

params = {"table": np.ones((4096, 64), "f4"), "layers": np.ones((3, 64, 64), "f4")}
jaxshard.parallelize(step, hardware=jaxshard.Hardware(1e9, 1e9, 1e12, 0.0))(params, np.arange(256))
print(events.count("cache_hits") > 0, events.count("cache_misses") > 0)
"""


def test_the_persistent_cache_hits_in_another_process(tmp_path):
    def run(seed):
        environment = os.environ | {
            "JAX_NUM_CPU_DEVICES": "8",
            "JAX_PLATFORMS": "cpu",
            "PYTHONHASHSEED": seed,
        }
        return subprocess.check_output(
            [sys.executable, "-c", CACHED, tmp_path], env=environment, text=True
        ).split()

    assert run("1")[1] == "True"
    assert run("2") == ["True", "False"]


@pytest.mark.parametrize(
    ("around", "is_stacked"),
    [
        (lambda i: jax.named_scope(f"layer{i}"), True),
        (lambda i: set_xla_metadata(tag="same"), True),
        (lambda i: set_xla_metadata(tag=f"layer{i}"), False),
    ],
)
def test_chains_are_stacked_only_with_the_same_metadata(around, is_stacked):
    def chains(*matrices):
        results = []
        for i, matrix in enumerate(matrices):
            with around(i):
                results.append(matrix @ matrix @ matrix @ matrix)
        return results

    program = to_program(to_jaxpr(chains, *[X[:16]] * 4))
    assert (stack_chains(program) is not program) == is_stacked


def test_derivatives_from_outside_keep_the_memory_of_arguments_and_results():
    x, sine = jax.device_put(X, on_host("x")), lambda x: jnp.sin(jax.device_put(x, DEVICE))
    gradient = jax.grad(jaxshard.parallelize(lambda x: sine(x).sum()))(x)
    _, tangent = jax.jvp(jaxshard.parallelize(lambda x: jax.device_put(sine(x), HOST)), (x,), (x,))
    assert gradient.sharding.memory_kind == tangent.sharding.memory_kind == "pinned_host"
    assert_same((gradient, tangent), (np.cos(X), X * np.cos(X)))


def test_a_step_with_a_table_keeps_scopes_and_metadata(monkeypatch):
    def step(table, ids):
        with jax.named_scope("tower"), set_xla_metadata(tag="mine"):
            return jnp.sin(table[ids])

    programs, build = [], jaxshard.api.cache.compile_task
    recording = lambda task, *rest: programs.append(task.program) or build(task, *rest)
    monkeypatch.setattr(jaxshard.api.cache, "compile_task", recording)
    assert_same(jaxshard.parallelize(step)(jaxshard.Table.from_array(X, 32), np.arange(16)), np.sin(X[:16]))
    (sine,) = (op for op in programs[-1].ops if op.name == "sin")
    assert "tower" in str(sine.source.scopes) and sine.source.annotations.metadata == {"tag": "mine"}
