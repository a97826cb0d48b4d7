"""Every pair of layouts has a route within the memory bound, and routes carry the right values."""

import itertools
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from support import integers, mesh_of

from jaxshard import ShardingError, collectives
from jaxshard.collectives.routes import route
from jaxshard.cost.hardware import PROFILES, Machine
from jaxshard.ir.layout import Grid, Layout

EVERY = ("x", "y", "z")


def layouts(grid, ndim, with_pending):
    """Each axis is whole, pending, or splits a dimension, in every order."""
    places = [None, *range(ndim), *["pending"] * with_pending]
    found = {}
    for chosen in itertools.product(places, repeat=len(grid.names)):
        for order in itertools.permutations(grid.names):
            at = lambda place: tuple(a for a in order if chosen[grid.names.index(a)] == place)  # noqa: B023
            found[Layout(tuple(map(at, range(ndim))), grid.in_order(at("pending")))] = None
    return list(found)


def spec_of(layout):
    return P(*(axes or None for axes in layout.dims), unreduced=set(layout.pending))


def shards_of(array, layout, grid, padding):
    """[device, ...]. A pending sum's parts all differ: the first makes up for the others."""
    local, shards = layout.local_shape(array.shape, grid), []
    for place in np.ndindex(*grid.sizes):
        rank = lambda axes: np.ravel_multi_index(
            [0, *(place[grid.names.index(a)] for a in axes)],  # noqa: B023
            [1, *(grid.count([a]) for a in axes)],
        )
        part, parts = rank(layout.pending), grid.count(layout.pending)
        held = np.full_like(array, part) if part else array - sum(range(parts))
        held = held[tuple(slice(rank(axes) * n, (rank(axes) + 1) * n) for axes, n in zip(layout.dims, local))]
        shards.append(np.pad(held, [(0, n - m) for n, m in zip(local, held.shape)], constant_values=padding))
    return np.stack(shards)


def summed(shards, layout, grid):
    by_axis = shards.reshape(*grid.sizes, -1)
    return by_axis.sum(tuple(grid.names.index(axis) for axis in layout.pending))


@pytest.mark.parametrize(
    "sizes, ndim, with_pending", [((4, 2), 3, True), ((2, 3), 2, True), ((2, 2, 2), 2, False)]
)
def test_no_route_holds_more_than_the_larger_shard(sizes, ndim, with_pending):
    grid = Grid(EVERY[: len(sizes)], sizes)
    assert_bounded(grid, ndim, itertools.product(layouts(grid, ndim, with_pending), repeat=2))


def test_sampled_routes_with_three_dimensions_three_axes_and_sums_are_bounded():
    grid, rng = Grid(EVERY, (2, 3, 4)), random.Random(0)
    every = layouts(grid, 3, True)
    assert_bounded(grid, 3, [rng.sample(every, 2) for _ in range(200)])


def assert_bounded(grid, ndim, pairs):
    shape, machine = (2 * grid.count(grid.names),) * ndim, Machine.of(PROFILES["h100"], grid)
    held = lambda layout: math.prod(layout.local_shape(shape, grid))
    for source, target in pairs:
        hops = route(shape, 4, source, target, machine).hops
        assert [source, *(hop.after for hop in hops)] == [*(hop.before for hop in hops), target]
        assert all(held(hop.after) <= max(held(source), held(target)) for hop in hops), (source, target)


@pytest.mark.parametrize(
    "sizes, shape, with_pending, count",
    [
        ((4, 2), (8, 16), False, None),
        ((2, 4), (8, 8, 8), True, 15),
        ((2, 3), (7, 10), True, 15),
        ((2, 2, 2), (8, 8, 8), True, 25),
        ((2, 2, 2), (5, 9, 3), True, 15),
    ],
)
def test_values_arrive(sizes, shape, with_pending, count):
    mesh, array = mesh_of(*sizes), integers(0, 1000, *shape)
    grid = Grid.of(mesh)
    pairs = list(itertools.product(layouts(grid, len(shape), with_pending), repeat=2))
    pairs = random.Random(0).sample(pairs, count or len(pairs))

    def move(*shards):
        return [
            collectives.reshard(x[0], spec_of(source), spec_of(target), shape=shape)[None]
            for x, (source, target) in zip(shards, pairs)
        ]

    each = P(grid.names)
    mapped = jax.shard_map(move, mesh=mesh, in_specs=each, out_specs=each, check_vma=False)
    moved = jax.jit(mapped, compiler_options={"xla_backend_optimization_level": 0})(
        *(shards_of(array, source, grid, padding=-7777) for source, _ in pairs)
    )
    for got, (source, target) in zip(moved, pairs):
        want = shards_of(array, target, grid, padding=0)
        is_real = want == shards_of(array, target, grid, padding=1)
        got = np.where(is_real, got, 0)
        assert np.array_equal(summed(got, target, grid), summed(want, target, grid)), (source, target)


def test_a_reshard_that_jit_gathers_stays_split_and_is_differentiable():
    source, target = P("y", None, "x"), P(None, ("x", "y"), None)
    move = jax.shard_map(
        lambda x: collectives.reshard(x, source, target),
        mesh=mesh_of(4, 2),
        in_specs=source,
        out_specs=target,
    )
    x, weights = (integers(seed, 100, 8, 8, 8).astype(np.float32) for seed in (0, 1))
    assert "all_gather" not in jax.jit(move).lower(x).as_text()
    value, gradient = jax.jit(jax.value_and_grad(lambda x: jnp.sum(move(x) * weights)))(x)
    assert value == (x * weights).sum()
    np.testing.assert_array_equal(gradient, weights)


@pytest.mark.parametrize(
    "source, target, options, message",
    [
        (P("x"), P("nope"), {}, "Name one or more"),
        (P("x"), P("y", "y"), {}, "each once"),
        (P("x"), P(None, None, "x"), {}, "at most 2 entries"),
        (P("x"), "y", {}, "Give a PartitionSpec"),
        (P("x"), P(None, "x"), {}, r"pass shape=\(8, 6\)"),
        (P("x"), P(), {"shape": (9, 6)}, "not one of shape"),
    ],
)
def test_bad_layouts_are_refused(source, target, options, message):
    move = lambda x: collectives.reshard(x, source, target, **options)
    with pytest.raises(ShardingError, match=message):
        jax.eval_shape(
            jax.shard_map(move, mesh=mesh_of(4, 2), in_specs=source, out_specs=P()), np.ones((8, 6))
        )
