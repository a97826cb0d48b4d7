"""Ring products, which the cost model chooses."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import kinds, mesh_of, normal, split_like_one_device

import jaxshard

# Products and transfers of the sizes below take about as long as each other.
BALANCED = jaxshard.Hardware(flops=1e9, memory_bandwidth=1e12, link_bandwidth=1e8, link_latency=0.0)
ROWS, COLUMNS = P("x"), P(None, "x")


def whole(x):
    return lax.with_sharding_constraint(x, NamedSharding(mesh_of(8), P()))


def gathered_product(x, w):
    return whole(x) @ w


def two_layers(x, up, down):
    return jnp.tanh(gathered_product(x, up)) @ down / 8


def ragged_product(x, w):
    """Each block must know the position of its rows, to find their groups."""
    return lax.ragged_dot(whole(x), w, np.array([21, 3, 40], np.int32))


CASES = {
    "ragged": (ragged_product, [(64, 32), (3, 32, 128)], (ROWS, P(None, None, "x")), COLUMNS),
    "gather": (gathered_product, [(64, 32), (32, 128)], (ROWS, COLUMNS), COLUMNS),
    "gather of the summed dimension": (gathered_product, [(64, 32), (32, 128)], (COLUMNS, COLUMNS), COLUMNS),
    "scatter": (lambda x, w: (x @ w).T, [(32, 128), (128, 32)], (COLUMNS, ROWS), ROWS),
    "both": (two_layers, [(32, 64), (64, 256), (256, 64)], (ROWS, COLUMNS, ROWS), ROWS),
}


def case(name):
    fn, shapes, in_shardings, out_shardings = CASES[name]
    args = [normal(seed, *shape) / 4 for seed, shape in enumerate(shapes)]
    return fn, args, {"in_shardings": in_shardings, "out_shardings": out_shardings}


def planned(name, **options):
    fn, args, pins = case(name)
    return jaxshard.parallelize(fn, mesh=mesh_of(8), **pins, **options).plan(*args)


@pytest.mark.parametrize("name", CASES)
def test_a_ring_is_faster_and_moves_the_same_bytes(name):
    fn, args, pins = case(name)
    ring = split_like_one_device(fn, *args, hardware=BALANCED, **pins)
    plain = planned(name, hardware=BALANCED, exchange_groups=1)
    assert kinds(ring) == {"ppermute"}
    assert len(ring.collectives) == 7 * len(plain.collectives)
    assert all("ring in 8 steps" in collective.reason for collective in ring.collectives)
    assert ring.wire_bytes == plain.wire_bytes
    assert ring.seconds < 0.9 * plain.seconds


@pytest.mark.parametrize("changed", [{"overlaps": False}, {"link_latency": 5e-5}, {"link_bandwidth": 1e15}])
def test_no_ring_where_it_would_not_pay(changed):
    assert kinds(planned("gather", hardware=dataclasses.replace(BALANCED, **changed))) == {"all_gather"}


def test_a_gather_that_earlier_work_can_hide_stays_whole():
    def layers(x, first, second):
        return jax.nn.relu(x @ first) @ whole(second)

    step = jaxshard.parallelize(
        layers, mesh=mesh_of(8), hardware=BALANCED, in_shardings=(ROWS, P(), ROWS), out_shardings=ROWS
    )
    found = lambda depth: kinds(step.plan(normal(0, 128, depth), normal(1, depth, 64), normal(2, 64, 32)))
    assert (found(2), found(256)) == ({"ppermute"}, {"all_gather"})
