"""Pallas kernels split along their grids, and stay whole where that could change a result."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import flash_attention as flash
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P
from rules.shards import LONG, check_sites, on_one_device
from support import FREE_LINKS, integers, mesh_of, normal, split_like_one_device

import jaxshard
from jaxshard.cost.hardware import Machine
from jaxshard.ir.layout import Grid
from jaxshard.ir.tracing import to_jaxpr, to_program
from jaxshard.rules.catalog import Catalog
from jaxshard.rules.registry import rule_for

ROWS = pl.BlockSpec((8, 128), lambda i, *_: (i, 0))
BY_ROWS = {"in_shardings": P("x"), "out_shardings": P("x")}
BY_BOTH = {"in_shardings": P("x", "y"), "out_shardings": P("x", "y")}
POD = AbstractMesh((8,), ("x",))
X = normal(0, 128, 128)


def over_rows(kernel, **options):
    defaults = {"grid": (16,), "in_specs": [ROWS], "out_specs": ROWS, "interpret": True}
    return lambda x: pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), **defaults | options)(x)


def assert_splits(fn, *args, **options):
    assert not split_like_one_device(fn, *args, strict=True, **BY_ROWS | options).collectives


def assert_stays_whole(fn, *args):
    assert [each.name for each in split_like_one_device(fn, *args, **BY_ROWS).fallbacks] == ["pallas_call"]


def double(x, out):
    out[...] = 2 * x[...]


def add_position(x, out):
    out[...] = x[...] + (pl.program_id(0) * pl.num_programs(0)).astype(np.float32)


def running_sum(restart):
    def kernel(x, out, total):
        @pl.when(pl.program_id(0) % restart == 0)
        def _():
            total[...] = jnp.zeros_like(total)

        total[...] += x[...]
        out[...] = total[...]

    return over_rows(kernel, scratch_shapes=[pltpu.VMEM((8, 128), np.float32)])


def test_a_kernel_sees_global_positions():
    assert_splits(over_rows(add_position), X)
    assert_splits(over_rows(add_position), X, mesh=mesh_of(2, 4), **dict.fromkeys(BY_ROWS, P(("x", "y"))))


def test_under_vmap_and_inside_scan():
    layers = lambda x: lax.scan(lambda x, _: (jax.vmap(over_rows(add_position))(x), None), x, length=3)[0]
    assert_splits(layers, normal(0, 4, 128, 128), mesh=mesh_of(2, 4), **BY_BOTH)


def test_on_one_device():
    split_like_one_device(over_rows(add_position), X, mesh=mesh_of(1))


def test_scratch_splits_only_where_it_starts_afresh():
    assert_splits(running_sum(2), X)
    assert_splits(running_sum(8), X, mesh=mesh_of(2))
    assert split_like_one_device(running_sum(8), X, **BY_ROWS).collectives
    assert_stays_whole(running_sum(16), X)
    assert_splits(jax.vmap(running_sum(16)), normal(0, 8, 128, 128))


@pytest.mark.parametrize("restart", ["a part", "by the data"])
def test_scratch_that_may_not_start_afresh_stays_whole(restart):
    def kernel(x, out, total):
        pl.when(pl.program_id(0) == 0)(lambda: total.__setitem__(..., jnp.zeros_like(total)))
        if restart == "a part":
            total[:4] = x[:4]
        else:
            pl.when(x[0, 0] > 1)(lambda: total.__setitem__(..., x[...]))
        total[...] += x[...]
        out[...] = total[...]

    assert_stays_whole(over_rows(kernel, scratch_shapes=[pltpu.VMEM((8, 128), np.float32)]), X)


def test_a_result_that_is_revisited_stays_whole():
    def kernel(x, out):
        out[...] = x[...] + jnp.where(pl.program_id(0) == 0, 0, out[...])

    first = pl.BlockSpec((8, 128), lambda i: (0, 0))
    total = pl.pallas_call(kernel, X[:8], grid=(16,), in_specs=[ROWS], out_specs=first, interpret=True)
    assert_stays_whole(lambda x: total(x), X)


def test_an_alias_splits_only_if_it_walks_with_its_result():
    assert_splits(over_rows(add_position, input_output_aliases={0: 0}), X)
    before = pl.BlockSpec((8, 128), lambda i: (jnp.maximum(i - 1, 0), 0))
    assert_stays_whole(over_rows(double, in_specs=[before], input_output_aliases={0: 0}), X)


def test_a_last_block_that_is_not_full_stays_whole():
    assert_stays_whole(lambda x: jnp.pad(over_rows(double)(x[:124]), ((0, 4), (0, 0))), X)


def test_blocks_indexed_by_element():
    by_element = lambda step: pl.BlockSpec((pl.Element(8), pl.Element(128)), lambda i: (step * i, 0))
    assert_splits(over_rows(double, in_specs=[by_element(8)], out_specs=by_element(8)), X)
    assert_splits(over_rows(double, in_specs=[by_element(3)]), X, in_shardings=P())


def test_a_dynamic_axis_stays_whole_beside_one_that_splits():
    def fn(x, steps):
        block = pl.BlockSpec((8, 64), lambda i, j: (i, j))
        return over_rows(add_position, grid=(16, steps), in_specs=[block], out_specs=block)(x)

    assert_splits(fn, X, np.int32(2), in_shardings=(P("x"), P()))


def test_a_prefetched_table_is_read_at_global_positions():
    def fn(table, x):
        chosen = pl.BlockSpec((8, 128), lambda i, table: (table[i], 0))
        spec = pltpu.PrefetchScalarGridSpec(1, (16,), [chosen], ROWS)
        return pl.pallas_call(lambda _, *refs: double(*refs), X, grid_spec=spec, interpret=True)(table, x)

    assert_splits(fn, integers(0, 16, 16), X, in_shardings=P())


def tpu_calls(fn, *args, mesh=POD, **options):
    """The shapes of the results of each kernel, as it is lowered."""
    text = jaxshard.parallelize(fn, mesh=mesh, hardware="tpu-v5p", **options).lower(*args).as_text()
    calls = [line.rpartition("->")[2] for line in text.splitlines() if "@tpu_custom_call" in line]
    return [re.findall(r"<([\dx]+)x[a-z]", call) for call in calls]


def test_what_has_no_global_value_stays_whole():
    def in_a_branch(x, out):
        pl.when(x[0, 0] > 0)(lambda: add_position(x, out))

    def draws(x, out):
        pltpu.prng_seed(0)
        out[...] = pltpu.prng_random_bits(out.shape).astype(np.float32)

    def prints(x, out):
        pl.debug_print("a step")
        double(x, out)

    lowered = lambda kernel: tpu_calls(over_rows(kernel, interpret=False), X, **BY_ROWS)
    assert lowered(add_position) == [["16x128"]]
    assert [lowered(kernel) for kernel in (in_a_branch, draws, prints)] == [[["128x128"]]] * 3


def gradients(attend):
    return jax.grad(lambda *qkv: jnp.sin(attend(*qkv)).sum(), (0, 1, 2))


def splash_attention(interpret):
    """Each head has a mask of its own."""
    mask = splash.MultiHeadMask([splash.LocalMask((256, 256), (40 + 60 * head, 0), 0) for head in range(4)])
    return lambda *qkv: jax.vmap(splash.make_splash_mha_single_device(mask, interpret=interpret))(*qkv)


def test_splash_attention_with_grouped_queries():
    args = [normal(seed, 2, heads, 256, 128) / 4 for seed, heads in enumerate((4, 2, 2))]
    assert_splits(gradients(splash_attention(True)), *args, mesh=mesh_of(2, 2), **BY_BOTH)
    calls = tpu_calls(gradients(splash_attention(False)), *args, mesh=mesh_of(2, 2).abstract_mesh, **BY_BOTH)
    assert sorted(call[-1] for call in calls) == ["1x1x256x128", "1x2x256x128", "1x2x256x128"]


def test_flash_attention():
    step = gradients(lambda *qkv: flash.flash_attention(*qkv, causal=True))
    args = [normal(seed, 2, 4, 256, 128) / 4 for seed in range(3)]
    calls = tpu_calls(step, *args, mesh=mesh_of(2, 4).abstract_mesh, strict=True, **BY_BOTH)
    assert [set(call) for call in calls] == [{"1x1x256x128"}] * 3
    with pltpu.force_tpu_interpret_mode(True):
        assert_splits(step, *args, mesh=mesh_of(2, 4), **BY_BOTH)


def test_flops_are_stated_or_counted():
    def square(x, out):
        out[...] = x[...] @ jnp.ones((128, 128))

    flops = lambda **options: rule_for(*to_program(to_jaxpr(over_rows(square, **options), X)).ops).flops
    assert flops() == 2 * 128**3
    assert flops(cost_estimate=pl.CostEstimate(flops=7, transcendentals=0, bytes_accessed=0)) == 7


def test_a_rule_for_all_kernels_is_refused():
    with pytest.raises(jaxshard.ShardingError, match="custom_partitioning"):
        jaxshard.rule("pallas_call")


def test_importing_jaxshard_does_not_import_pallas():
    check = "import sys, jaxshard; assert 'jax._src.pallas.pallas_call' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)


# For an axis of n steps: the number of blocks, and the block that step i takes.
WALKS = [
    *[lambda n: (n, lambda i: i)] * 6,
    lambda n: (n // 2, lambda i: i // 2),
    lambda n: (n, lambda i: n - 1 - i),
    lambda n: (2, lambda i: i % 2),
    lambda n: (n + 1, lambda i: i + 1),
    lambda n: (1, lambda i: 0),
]


def random_kernel(seed):
    rng = np.random.default_rng(seed)
    grid, block = rng.choice([2, 4, 8], 2).tolist(), rng.integers(1, 4, 2).tolist()
    restart, axis, weight = int(rng.choice([1, 2, 4, 8])), int(rng.integers(2)), int(rng.integers(2))

    def draw():
        axes = rng.choice(2, 2, replace=rng.random() < 0.2)
        counts, maps = zip(*(WALKS[rng.integers(len(WALKS))](grid[a]) for a in axes))
        spec = pl.BlockSpec(block, lambda *ids: tuple(f(ids[a]) for f, a in zip(maps, axes)))
        return normal(int(rng.integers(99)), *np.multiply(counts, block)), spec

    def kernel(x, _, out, total):
        ids = pl.program_id(0), pl.program_id(1)
        starts = (ids[axis] % restart == 0) & ((ids[1] == 0) | (axis == 1))
        pl.when(starts)(lambda: total.__setitem__(..., jnp.zeros(block)))
        total[...] += x[...] + weight * (ids[0] + 3 * ids[1])
        out[...] = out[...] / 2 + total[...]

    (x, x_spec), (y, y_spec) = draw(), draw()
    options = {"grid": grid, "in_specs": [x_spec, y_spec], "out_specs": y_spec, "interpret": True}
    options |= {"scratch_shapes": [pltpu.VMEM(tuple(block), np.float32)], "input_output_aliases": {1: 0}}
    return lambda x, y: pl.pallas_call(kernel, y, **options)(x, y), x, y


@pytest.mark.parametrize("first", range(0, 20 * (LONG or 1), 20))
def test_every_choice_of_random_kernels(first):
    mesh, splits = mesh_of(2, 2), 0
    for seed in range(first, first + 20):
        fn, *args = random_kernel(seed)
        program = to_program(to_jaxpr(fn, *args))
        choices = Catalog(Machine.of(FREE_LINKS, Grid.of(mesh)))[program.ops[0]]
        if sites := [choices.site(i) for i in range(1, len(choices))]:
            check_sites(sites, on_one_device(program, args), mesh, np.random.default_rng(seed))
            splits += 1
    assert 0 < splits < 20
