"""The public routines, against one device or plain Python."""

import math
import random
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from support import assert_same, mesh_of, normal

from jaxshard import ShardingError, collectives
from jaxshard.collectives import ragged
from jaxshard.collectives.rounds import fewest_rounds

# One axis of a larger mesh, and two axes against the mesh's order.
AXES = ["y", ("y", "x")]


def mapped(fn, in_specs, out_specs):
    return jax.shard_map(fn, mesh=mesh_of(2, 4), in_specs=in_specs, out_specs=out_specs)


def count_of(axes):
    return 4 if axes == "y" else 8


def assert_same_with_gradients(split, whole, *args):
    def both(fn, *args):
        results, pull_back = jax.vjp(fn, *args)
        return results, pull_back(jax.tree.map(lambda x: normal(5, *x.shape), results))

    compiled = jax.jit(both, static_argnums=0, compiler_options={"xla_backend_optimization_level": 0})
    assert_same(compiled(split, *args), compiled(whole, *args))


@pytest.mark.parametrize("axes", AXES)
def test_all_to_all_moves_the_split_and_equals_a_neighbour_exchange(axes):
    everyone = [range(count_of(axes))] * count_of(axes)

    def both_ways(x):
        pieces = collectives.neighbour_exchange(jnp.split(x, len(everyone), -1), axes, everyone, everyone)
        return collectives.all_to_all(x, axes, -1, -3), jnp.concatenate(pieces)

    split = mapped(both_ways, P(axes), P(None, None, axes))
    assert_same_with_gradients(split, lambda x: (x, x), normal(0, 8, 3, 16))


@pytest.mark.parametrize("axes", AXES)
def test_neighbours_exchange_unequal_shapes_and_some_have_no_partner(axes):
    devices, rng = count_of(axes), random.Random(1)
    arrays = [normal(i, devices, *shape) for i, shape in enumerate([(2, 3), (1, 5), (4, 1)])]
    send_to = [[rng.choice([None, *range(devices - 1)]) for _ in arrays] for _ in range(devices - 1)] + [[]]
    inboxes = [
        [(sender, i) for sender, ranks in enumerate(send_to) for i, rank in enumerate(ranks) if rank == me]
        for me in range(devices)
    ]
    receive_from = [[sender for sender, _ in inbox] for inbox in inboxes]

    def split(*xs):
        return [
            x[None] for x in collectives.neighbour_exchange([x[0] for x in xs], axes, send_to, receive_from)
        ]

    def whole(*xs):
        results = []
        for slot in range(max(map(len, inboxes))):
            arriving = {
                me: xs[box[slot][1]][box[slot][0]] for me, box in enumerate(inboxes) if slot < len(box)
            }
            result = jnp.zeros((devices, *np.max([x.shape for x in arriving.values()], 0)))
            for me, x in arriving.items():
                result = result.at[me, : x.shape[0], : x.shape[1]].set(x)
            results.append(result)
        return results

    assert_same_with_gradients(mapped(split, P(axes), P(axes)), whole, *arrays)


def test_rounds_are_as_few_as_the_busiest_rank_has_messages():
    rng = random.Random(0)
    for _ in range(200):
        pairs = [(rng.randrange(6), rng.randrange(6)) for _ in range(rng.randrange(1, 30))]
        rounds = fewest_rounds(pairs)
        assert sorted(i for turn in rounds for i in turn) == list(range(len(pairs)))
        assert all(len({pairs[i][side] for i in turn}) == len(turn) for turn in rounds for side in (0, 1))
        assert len(rounds) == max(max(Counter(ranks).values()) for ranks in zip(*pairs))


def ragged_case(devices):
    table = np.random.default_rng(0).multinomial(6, [1 / (devices + 1)] * (devices + 1), devices)[:, :-1]
    return normal(0, devices * 6, 3), table.astype(np.int32)


def ragged_exchange(axes, capacity):
    exchange = lambda rows, sizes: collectives.ragged_all_to_all(rows, sizes[0], axes, capacity)
    return mapped(exchange, P(axes), P(axes))


def documented_ragged_all_to_all(rows, blank, taken_from, sent, put_at, received, axis_name):
    """What JAX's documentation says of the operation that the CPU lacks."""
    rows, taken_from, put_at = (lax.all_gather(x, axis_name) for x in (rows, taken_from, put_at))
    me, place = lax.axis_index(axis_name), jnp.arange(len(blank))
    for sender in range(len(rows)):
        within = place - put_at[sender, me]
        is_written = (within >= 0) & (within < received[sender])
        blank = jnp.where(is_written[:, None], rows[sender][taken_from[sender, me] + within], blank)
    return blank


@pytest.mark.parametrize(
    "axes, is_tight, is_native", [("y", False, False), (AXES[1], True, False), ("y", True, True)]
)
def test_ragged_rows_arrive_in_rank_order(axes, is_tight, is_native, monkeypatch):
    if is_native:
        monkeypatch.setattr(ragged, "_padded", ragged._native)
        monkeypatch.setattr(lax, "ragged_all_to_all", documented_ragged_all_to_all)
    devices = count_of(axes)
    rows, table = ragged_case(devices)
    capacity = int(table.sum(0).max()) if is_tight else len(rows)
    destinations = np.concatenate(
        [np.repeat(range(devices + 1), [*sizes, 6 - sizes.sum()]) for sizes in table]
    )

    def whole(rows):
        inboxes = [rows[np.flatnonzero(destinations == rank)] for rank in range(devices)]
        return jnp.concatenate(
            [jnp.pad(x, [(0, capacity - len(x)), (0, 0)]) for x in inboxes]
        ), table.T.ravel()

    split = lambda rows: ragged_exchange(axes, capacity if is_tight else None)(rows, table)
    as_floats = lambda fn: lambda rows: [jnp.asarray(x, np.float32) for x in fn(rows)]
    assert_same_with_gradients(as_floats(split), as_floats(whole), rows)


def in_a_thread(fn, *args):
    """JAX keeps a thread's failed callback, and would raise it again when Python exits."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: jax.block_until_ready(fn(*args))).result()


def test_a_ragged_overflow_or_bad_sizes_fail_the_program():
    rows, table = ragged_case(4)
    most = int(table.sum(0).max())
    exchange = jax.jit(ragged_exchange("y", most - 1))
    for sizes, message in [
        (table, f"bring {most} rows"),
        (-table, "from 0 up"),
        (table + 2, "which has 6 rows"),
    ]:
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
            in_a_thread(exchange, rows, sizes)
    _, counts = exchange(rows, table // 2)  # the devices are still in step
    np.testing.assert_array_equal(counts, (table // 2).T.ravel())


@pytest.mark.parametrize("axes, groups", [("y", 1), ("y", None), (AXES[1], 2), (AXES[1], 4)])
def test_pairwise_exchange_runs_each_expert_on_its_tokens(axes, groups):
    experts = lambda w, x, gate: {"out": jnp.tanh(jnp.einsum("ebd,edf->ebf", x, w)) * gate[..., None]}

    def split(w, *tokens):
        return collectives.pairwise_exchange(lambda block: experts(w, *block), tokens, axes, 0, 1, groups)

    tokens = P(None, axes)
    args = normal(0, 8, 3, 5), normal(1, 8, 16, 3), normal(2, 8, 16)
    assert_same_with_gradients(mapped(split, (P(axes), tokens, tokens), tokens), experts, *args)


@pytest.mark.parametrize(
    "routine, dim, axes, specs",
    [
        (collectives.all_gather_matmul, -2, AXES[1], lambda a: (P(None, a), P(None, a), P(None, None, a))),
        (collectives.all_gather_matmul, -1, "y", lambda a: (P(None, None, a), P(None, a), P(None, None, a))),
        (collectives.matmul_psum_scatter, 1, AXES[1], lambda a: (P(None, None, a), P(a), P(None, a))),
        (collectives.matmul_psum_scatter, -1, "y", lambda a: (P(None, None, a), P(a), P(None, None, a))),
    ],
)
def test_ring_products(routine, dim, axes, specs):
    *in_specs, out_spec = specs(axes)
    split = mapped(lambda x, w: routine(x, w, axes, dim), tuple(in_specs), out_spec)
    assert_same_with_gradients(split, jnp.matmul, normal(0, 2, 16, 8), normal(1, 8, 24))


@pytest.mark.parametrize("axes, is_causal, keys", [("y", False, 8), (AXES[1], True, 32)])
def test_ring_attention(axes, is_causal, keys):
    split = lambda *qkv: collectives.ring_attention(*qkv, axes, is_causal=is_causal)
    whole = lambda *qkv: jax.nn.dot_product_attention(*qkv, is_causal=is_causal)
    args = 5 * normal(0, 2, 16, 4, 6), normal(1, 2, keys, 2, 6), normal(2, 2, keys, 2, 6)
    assert_same_with_gradients(mapped(split, P(None, axes), P(None, axes)), whole, *args)


def test_ring_attention_makes_nothing_larger_than_one_block_of_scores():
    x, split = jax.ShapeDtypeStruct((4096, 1, 8), np.float32), P(("x", "y"))
    attend = mapped(lambda *qkv: collectives.ring_attention(*qkv, ("x", "y")), split, split)
    shapes = re.findall(r"f32\[([\d,]+)\]", str(jax.make_jaxpr(attend)(x, x, x)))
    assert max(math.prod(map(int, shape.split(","))) for shape in shapes) == 512 * 512


RING = [[(rank + 1) % 4] for rank in range(4)]


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x: collectives.all_to_all(x, "y", 2, 0), "split_dim=2 .* from -2 to 1"),
        (lambda x: collectives.all_to_all(x, "y", 1, 0), "Pad it to 8"),
        (lambda x: collectives.all_to_all(x, "z", 0, 1), r"\['x', 'y'\]"),
        (
            lambda x: collectives.neighbour_exchange([x], "y", RING, RING),
            "rank 0 sends 1 to rank 1, which receives 0",
        ),
        (lambda x: collectives.neighbour_exchange([x], "y", RING[:3], RING), "each of the 4 devices"),
        (lambda x: collectives.neighbour_exchange([x], "y", [[4]] * 4, RING), "from 0 to 3"),
        (lambda x: collectives.neighbour_exchange([x], "y", [[0, 1]] * 4, RING), "got 1 arrays"),
        (lambda x: collectives.neighbour_exchange(x, "y", RING, RING), "a list of arrays"),
        (lambda x: collectives.ragged_all_to_all(x, [1, 1], "y"), "Give 4 integers"),
        (lambda x: collectives.ragged_all_to_all(x, [1] * 4, "y", capacity=0), "1 or more"),
        (lambda x: collectives.pairwise_exchange(abs, x, "y", 0, 1, groups=3), r"\[1, 2, 4\]"),
        (lambda x: collectives.pairwise_exchange(lambda b: b[:, :1], x, "y", 0, 1), "keep the length"),
        (lambda x: collectives.all_gather_matmul(x, x, "y"), "matrix of 6 rows"),
        (lambda x: collectives.matmul_psum_scatter(x.T, x, "y"), "Pad it to 8"),
        (lambda x: collectives.ring_attention(x, x, x, "y"), "sequence, heads, features"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ShardingError, match=message):
        jax.eval_shape(mapped(call, P("y"), P("y")), np.ones((16, 6), np.float32))


def test_a_call_outside_shard_map_is_refused():
    with pytest.raises(ShardingError, match=r"inside jax\.shard_map"):
        collectives.all_to_all(np.ones((8, 8)), "x", 0, 1)
