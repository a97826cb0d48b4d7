"""Under a tight limit, gradients are scattered as they are made."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import FREE_LINKS, mesh_of, normal, split_like_one_device

import jaxshard
from jaxshard.plan.comparison import compiled_peak

LAYERS, WIDTH = 24, 128
WEIGHTS_BYTES = LAYERS * WIDTH * WIDTH * 4
OPTIMIZERS = {
    "momentum": optax.sgd(0.1, 0.9),
    "clipped": optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1, 0.9)),
    "one reader": optax.sgd(0.1),
}


def training(optimizer):
    """The pins leave the search no way round the sums: each device has its own rows of each layer's input."""

    rows = NamedSharding(mesh_of(8), P("x"))

    def loss(weights, x):
        for w in weights:
            x = jnp.tanh(jax.lax.with_sharding_constraint(x, rows) @ w)
        return (x**2).mean()

    def step(state, x):
        weights, moments = state
        updates, moments = optimizer.update(jax.grad(loss)(weights, x), moments)
        return optax.apply_updates(weights, updates), moments

    weights = [normal(i, WIDTH, WIDTH) / WIDTH**0.5 for i in range(LAYERS)]
    return step, ((weights, optimizer.init(weights)), normal(0, 256, WIDTH))


@pytest.mark.parametrize("latency", [0.0, 1e-3], ids=["apart", "merged"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_step_fits_in_less_than_its_whole_gradients(optimizer, latency):
    step, args = training(OPTIMIZERS[optimizer])
    hardware = dataclasses.replace(FREE_LINKS, link_latency=latency)
    options = {"hardware": hardware, "memory_limit": WEIGHTS_BYTES, "donate_argnums": 0}
    plan = jaxshard.parallelize(step, mesh_of(8), **options).plan(*args)
    assert plan.peak_bytes <= WEIGHTS_BYTES
    scatters = sum(collective.kind == "psum_scatter" for collective in plan.collectives)
    assert scatters >= LAYERS / 2


def test_the_compiled_step_fits_too_and_is_one_devices():
    step, args = training(OPTIMIZERS["clipped"])
    plan = split_like_one_device(step, *args, memory_limit=1.25 * WEIGHTS_BYTES)
    compiled = jaxshard.parallelize(step, plan=plan).lower(*args).compile()
    assert plan.peak_bytes == pytest.approx(compiled_peak(compiled), rel=0.35)


def test_small_scatters_share_launches_without_all_waiting_for_the_last():
    def sums(x):
        parts = []
        for i in range(32):
            x = jnp.tanh(jnp.cumsum(x, 1) + i)
            parts.append(x.T @ x)
        return parts

    hardware = dataclasses.replace(FREE_LINKS, link_latency=1e-3, link_bandwidth=1e9)
    options = {"hardware": hardware, "in_shardings": P("x"), "out_shardings": P("x")}
    x = normal(0, 2048, 64)
    free = split_like_one_device(sums, x, **options)
    tight = jaxshard.parallelize(sums, mesh_of(8), memory_limit=0.7 * free.peak_bytes, **options).plan(x)
    assert [collective.kind for collective in free.collectives] == ["psum_scatter"]
    assert [collective.kind for collective in tight.collectives] == ["psum_scatter"] * 8
