"""Two real processes of two CPU devices each, on loopback. Run as a script, this file is one of them."""

import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxshard

HARDWARE = jaxshard.Hardware(flops=1e9, memory_bandwidth=1e9, link_bandwidth=1e15, link_latency=0.0)


def step(state, x):
    params, key, count = state
    key, noise = jax.random.split(key)
    noisy = x + 0.1 * jax.random.normal(noise, x.shape)
    loss, grads = jax.value_and_grad(lambda p: ((jnp.tanh(noisy @ p[0]) @ p[1] - x) ** 2).mean())(params)
    return ([w - 0.1 * g for w, g in zip(params, grads)], key, count + 1), loss


def losses(run, batches):
    draw = np.random.default_rng(0).standard_normal
    state = [jnp.asarray(draw((8, 32), "f")), draw((32, 8), "f") / 6], jax.random.key(0), 0
    found = []
    for batch in batches:
        state, loss = run(state, batch)
        found.append(float(loss))
    return found, state


def take_part(address, rank):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    batches = np.random.default_rng(1).standard_normal((3, 16, 8), "f")
    split = jaxshard.parallelize(step, hardware=HARDWARE, donate_argnums=0)
    got, state = losses(split, batches)
    np.testing.assert_allclose(got, losses(jax.jit(step), batches)[0], rtol=1e-5)
    assert state[0][0].addressable_shards[0].data.size == 8 * 32 // 4
    split.check(state, batches[0])

    measured = jaxshard.Hardware.measure()
    shared = jax.experimental.multihost_utils.process_allgather(np.float32(measured.link_bandwidth))
    assert shared[0] == shared[1]

    pin = jax.P("x") if rank else jax.P(None, "x")
    with pytest.raises(jaxshard.ShardingError, match=r"Processes \[1\] planned sum differently"):
        jaxshard.parallelize(jnp.sum, in_shardings=pin)(batches[0])
    with pytest.raises(jaxshard.ShardingError, match=r"a has other values in processes \[1\]"):
        jaxshard.parallelize(jnp.sum)(batches[rank])
    total = jaxshard.parallelize(jnp.sum, in_shardings=jax.P("x"))
    assert np.isclose(jax.jit(total)(*total.place(batches[0])), batches[0].sum())


def test_two_processes_train_as_one_device_and_refuse_to_differ():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    processes = [subprocess.Popen([sys.executable, __file__, address, rank]) for rank in "01"]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


if __name__ == "__main__":
    take_part(sys.argv[1], int(sys.argv[2]))
