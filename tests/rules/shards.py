"""Runs choices of a rule on shards that are cut on the host, and compares each device's part."""

import math
import os

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P
from support import mesh_of, split_like_one_device

import jaxshard

# The number of seeds in the long mode of the two generic checks. 0 is the quick mode.
LONG = int(os.environ.get("JAXSHARD_LONG", "0"))
# Compiling takes nearly all of the time of these checks.
UNOPTIMIZED = {"xla_backend_optimization_level": 0}


def assert_rows_stay_apart(fn, *args, **options):
    """Where links are this slow, a plan has a collective only if some operation cannot split by rows."""
    slow_links = jaxshard.Hardware(flops=1e9, memory_bandwidth=1e9, link_bandwidth=1e3, link_latency=1.0)
    pins = {"in_shardings": P("x"), "out_shardings": P("x")}
    plan = split_like_one_device(
        fn, *args, mesh=mesh_of(4), hardware=slow_links, strict=True, **pins, **options
    )
    assert not plan.collectives


def is_key(array):
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def bits(array):
    return jax.random.key_data(array) if is_key(array) else array


def typed(array, value):
    return jax.random.wrap_key_data(array, dtype=value.dtype) if is_key(value) else array


def on_one_device(program, args):
    """The contents of every value of the program."""
    values = [*program.inputs, *(value for op in program.ops for value in op.outputs)]
    everything = type(program)(program.inputs, program.ops, tuple(values))
    found = jax.jit(lambda *xs: list(map(bits, everything(*xs))), compiler_options=UNOPTIMIZED)(*args)
    constants = {v: v.constant for op in program.ops for v in op.inputs if v.constant is not None}
    return constants | dict(zip(values, map(np.asarray, found)))


def _blocks(shape, layout, grid):
    """For each device: the slices that it holds, and its number among those that share a pending sum."""
    for place in np.ndindex(*grid.sizes):
        at = dict(zip(grid.names, place))
        rank = lambda axes: sum(at[a] * grid.count(axes[i + 1 :]) for i, a in enumerate(axes))  # noqa: B023
        sizes = layout.local_shape(shape, grid)
        box = tuple(slice(rank(axes) * n, (rank(axes) + 1) * n) for axes, n in zip(layout.dims, sizes))
        yield (*box, ...), rank(layout.pending), tuple(at[a] for a in grid.names if a not in layout.pending)


def _garbage(shape, dtype, rng):
    if jnp.issubdtype(dtype, jnp.inexact):
        return rng.choice([np.nan, np.nan, np.inf, -np.inf, 1e4], shape).astype(dtype)
    return rng.integers(-100, 100, shape).astype(dtype) if dtype != np.bool_ else rng.random(shape) < 0.5


def cut(array, value, layout, grid, rng):
    """Every device's shard, with garbage in the padding, and each element of a pending sum on any device."""
    owners = np.asarray(rng.integers(0, grid.count(layout.pending), array.shape))
    shards = []
    for box, part, _ in _blocks(value.shape, layout, grid):
        block = np.where(owners[box] == part, array[box], np.zeros((), array.dtype))
        local = layout.local_shape(value.shape, grid) + array.shape[value.ndim :]
        shard = np.array(_garbage(local, array.dtype, rng))
        shard[tuple(map(slice, block.shape))] = block
        shards.append(shard)
    return np.stack(shards)


def assert_parts_match(shards, want, value, layout, grid, label):
    assert (shards.shape[1 : 1 + value.ndim], shards.dtype) == (
        layout.local_shape(value.shape, grid),
        want.dtype,
    ), label
    is_inexact = jnp.issubdtype(want.dtype, jnp.inexact)
    wide = (
        (lambda a: a.astype(np.result_type(np.float32, a.dtype.kind == "c" and 1j)))
        if is_inexact
        else np.array
    )
    sums = {}
    for shard, (box, _, group) in zip(shards, _blocks(value.shape, layout, grid)):
        real = wide(shard[(*map(slice, want[box].shape), ...)])
        with np.errstate(invalid="ignore", over="ignore"):
            sums[group] = (box, sums[group][1] + real if group in sums else real)
    for box, got in sums.values():
        if is_inexact:
            share = math.sqrt(jnp.finfo(want.dtype).eps) / 2
            scale = np.abs(wide(want)[np.isfinite(wide(want))]).max(initial=1)
            np.testing.assert_allclose(got, wide(want[box]), rtol=0, atol=share * scale, err_msg=label)
        else:
            np.testing.assert_array_equal(got, want[box], err_msg=label)


def describe(site):
    values = site.op.inputs + site.op.outputs
    layouts = ", ".join(layout.describe(value) for layout, value in zip(site.layouts, values))
    return f"{site.op.name} {layouts} on {site.grid.sizes} with {dict(site.op.params)}"


def check_sites(sites, contents, mesh, rng):
    """All sites run in one program."""

    def run(operands):
        results = []
        for site, shards in zip(sites, operands):
            try:
                found = site(*(typed(shard[0], value) for shard, value in zip(shards, site.op.inputs)))
            except Exception as error:
                error.add_note(describe(site))
                raise
            results.append([bits(jnp.asarray(result))[None] for result in found])
        return results

    operands = [
        [cut(contents[v], v, layout, site.grid, rng) for v, layout in zip(site.op.inputs, site.layouts)]
        for site in sites
    ]
    each = P(mesh.axis_names)
    split = jax.shard_map(run, mesh=mesh, in_specs=each, out_specs=each, check_vma=False)
    for site, results in zip(sites, jax.jit(split, compiler_options=UNOPTIMIZED)(operands)):
        layouts = site.layouts[len(site.op.inputs) :]
        for shards, value, layout in zip(results, site.op.outputs, layouts, strict=True):
            assert_parts_match(np.asarray(shards), contents[value], value, layout, site.grid, describe(site))
