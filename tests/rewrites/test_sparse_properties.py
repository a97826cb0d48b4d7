"""Random optimizer chains and ids, against the dense step."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxshard.ir.tracing import to_jaxpr, to_program
from jaxshard.rewrites.always.accumulate import accumulate_in_place
from jaxshard.rewrites.rewriting import rewrite
from jaxshard.rewrites.sparse import untouched, update_by_rows

mapped = lambda fn: optax.stateless(lambda updates, params: jax.tree.map(fn, updates, params))

LEAVE_OTHER_ROWS = {
    "scale": optax.scale(-0.3),
    "schedule": optax.scale_by_schedule(lambda count: 0.5 / (count + 1)),
    "clip": optax.clip(0.4),
    "global norm": optax.clip_by_global_norm(1.5),
    "block rms": optax.clip_by_block_rms(0.05),
    "adagrad": optax.scale_by_rss(),
    "trust ratio": optax.scale_by_trust_ratio(),
    "tanh": mapped(lambda u, p: jnp.tanh(u)),
    "by weights": mapped(lambda u, p: u * jnp.cos(p)),
    "by largest": mapped(lambda u, p: u / (1 + jnp.abs(u).max(0))),
    "by row": mapped(lambda u, p: u / (1 + jnp.abs(u).sum(range(1, u.ndim), keepdims=True))),
    "masked decay": mapped(lambda u, p: jnp.where(u != 0, u + 0.1 * p * jnp.abs(u), 0)),
}
MOVE_EVERY_ROW = {
    "momentum": optax.trace(0.9),
    "adam": optax.scale_by_adam(eps=1e-2),
    "decay": optax.add_decayed_weights(0.01),
    "shift": mapped(lambda u, p: u + 0.01),
    "roll": mapped(lambda u, p: jnp.roll(u, 1, 0)),
}
TRANSFORMS = LEAVE_OTHER_ROWS | MOVE_EVERY_ROW
MODES = ["promise_in_bounds", "clip", "fill"]


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    chain=st.lists(st.sampled_from([*LEAVE_OTHER_ROWS] * 2 + [*MOVE_EVERY_ROW]), min_size=1, max_size=4),
    rows=st.sampled_from([1, 7, 100, 9000]),
    columns=st.sampled_from([(), (3,), (7,), (2, 1)]),
    lookups=st.lists(
        st.tuples(st.sampled_from([(), (1,), (7,), (2, 4)]), st.sampled_from(MODES)), min_size=1, max_size=3
    ),
    seed=st.integers(0, 1 << 16),
)
def test_rows_match_the_dense_step(chain, rows, columns, lookups, seed):
    random, optimizer = np.random.default_rng(seed), optax.chain(*map(TRANSFORMS.get, chain))
    table = random.normal(size=(rows, *columns)).astype(np.float32)
    pool = [0, -1, rows - 1, rows, -rows, -rows - 1, 2**31 - 1, *random.integers(rows, size=4)]
    draw_ids = lambda: [np.int32(random.choice(pool, shape)) for shape, _ in lookups]
    first, tree = jax.tree.flatten((table, jax.jit(optimizer.init)(table)))

    def loss(table, ids):
        found = [table.at[x].get(mode=mode, fill_value=0) for x, (_, mode) in zip(ids, lookups)]
        return sum(jnp.sin(x + position).sum() for position, x in enumerate(found))

    def step(*leaves):
        table, state = tree.unflatten(leaves[: len(first)])
        updates, state = optimizer.update(jax.grad(loss)(table, leaves[len(first) :]), state, table)
        return jax.tree.leaves((optax.apply_updates(table, updates), state))

    program = to_program(to_jaxpr(step, *first, *draw_ids()))
    with mock.patch.object(untouched, "ROWS_PER_ID", 0):  # however many the ids
        sparse, report = update_by_rows(program)
    assert report[0].table is program.inputs[0]
    assert report[0].by_rows or not MOVE_EVERY_ROW.keys().isdisjoint(chain)
    assert all(update.by_rows != bool(update.obstacle) for update in report)

    quickly = {"compiler_options": {"xla_backend_optimization_level": 0}}
    dense, by_rows = jax.jit(step, **quickly), jax.jit(rewrite(sparse, accumulate_in_place), **quickly)
    state = first
    for _ in range(4):
        ids = draw_ids()
        results, state = by_rows(*state, *ids), dense(*state, *ids)
        for got, expected in zip(results, state, strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5)
