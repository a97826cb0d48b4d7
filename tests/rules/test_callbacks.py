"""Callbacks and prints fire once, with whole operands."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback
from jax.sharding import PartitionSpec as P
from support import FREE_LINKS, mesh_of, normal

import jaxshard

X = normal(0, 8, 4)
CALLS = {
    "pure": lambda fn, x: jax.pure_callback(fn, jax.ShapeDtypeStruct(x.shape, x.dtype), x),
    "io": lambda fn, x: io_callback(fn, jax.ShapeDtypeStruct(x.shape, x.dtype), x),
    "debug": lambda fn, x: (jax.debug.callback(fn, x), -x)[1],
}


def run(fn, *args):
    step = jaxshard.parallelize(fn, mesh=mesh_of(2, 2), hardware=FREE_LINKS, in_shardings=P("x", "y"))
    return jax.block_until_ready(step(*args))


@pytest.mark.parametrize("kind", CALLS)
def test_a_callback_fires_once(kind):
    seen = []
    negate = lambda x: (seen.append(np.array(x)), -np.asarray(x))[1]
    np.testing.assert_array_equal(run(lambda x: CALLS[kind](negate, 2 * x), X), -2 * X)
    np.testing.assert_array_equal(seen, [2 * X])


def test_an_effect_with_no_rule_is_refused():
    call = buffer_callback(lambda *_: None, jax.ShapeDtypeStruct(X.shape, X.dtype), has_side_effect=True)
    with pytest.raises(jaxshard.ShardingError, match=r"test_callbacks.py:\d+: buffer_callback has a side"):
        run(lambda x: call(2 * x), X)


def test_a_print_in_a_loop_fires_once_a_trip(capsys):
    def turn(total, row):
        jax.debug.print("trip {} {total}", row[0], total=total)
        return total + row.sum(), None

    run(lambda x: lax.scan(turn, 0.0, x)[0], np.arange(8.0, dtype=np.float32).reshape(2, 4))
    assert capsys.readouterr().out == "trip 0.0 0.0\ntrip 4.0 6.0\n"


def test_a_key_can_be_printed(capsys):
    run(lambda x: (jax.debug.print("{}", jax.random.key(5)), x)[1], X)
    assert capsys.readouterr().out.count("[0 5]") == 1


@pytest.mark.parametrize("kind", CALLS)
def test_a_callback_that_raises_stops_all_devices(kind):
    def refuse(_):
        raise ValueError("not today")

    with pytest.raises(Exception, match="not today"):
        run(lambda x: jnp.cumsum(CALLS[kind](refuse, x) * x, 0).sum(), X)
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # JAX keeps the error for the next barrier
        jax.effects_barrier()


def test_an_ordered_print_is_refused():
    with pytest.raises(jaxshard.ShardingError, match=r"test_callbacks.py:\d+.*ordered=True"):
        run(lambda x: jax.debug.print("{}", x, ordered=True), X)


def test_a_stateful_generator_gives_all_devices_one_draw():
    shards = run(lambda x: lax.rng_uniform(0.0, 1.0, (3,)), X).addressable_shards
    assert len({np.asarray(shard.data).tobytes() for shard in shards}) == 1
