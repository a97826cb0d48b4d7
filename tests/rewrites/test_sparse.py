import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from jaxshard.ir.tracing import to_jaxpr, to_program
from jaxshard.rewrites.sparse import untouched, update_by_rows

ROWS = 200
IDS = np.array([[3, 7, 3], [-1, 199, 0], [7, 250, -300]], np.int32)


def table(*columns, rows=ROWS, dtype=jnp.float32):
    return jnp.asarray(np.random.default_rng(rows).normal(size=(rows, *columns)), dtype)


def indexed(params, ids):
    return jnp.sin(params[ids]).sum()


def training(optimizer, loss=indexed):
    def step(state, ids):
        params, optimizer_state = state
        value, grads = jax.value_and_grad(loss)(params, ids)
        updates, optimizer_state = optimizer.update(grads, optimizer_state, params)
        return (optax.apply_updates(params, updates), optimizer_state), value

    return step


def traced(fn, *args):
    leaves, tree = jax.tree.flatten(args)
    return to_program(to_jaxpr(lambda *xs: jax.tree.leaves(fn(*tree.unflatten(xs))), *leaves)), leaves


def run(fn, *args):
    return jax.jit(fn, compiler_options={"xla_backend_optimization_level": 0})(*args)


def rewritten(fn, *args, tolerance=1e-5, force=False):
    """Also checks that the results are those of `fn`."""
    program, leaves = traced(fn, *args)
    with mock.patch.object(untouched, "ROWS_PER_ID", 0 if force else untouched.ROWS_PER_ID):
        sparse, report = update_by_rows(program)
    assert sparse.inputs == program.inputs
    for got, expected in zip(run(sparse, *leaves), jax.tree.leaves(run(fn, *args)), strict=True):
        assert got.dtype == expected.dtype
        np.testing.assert_allclose(np.float32(got), np.float32(expected), rtol=tolerance, atol=tolerance)
    return sparse, report


def trained(optimizer, params, loss=indexed, ids=IDS, **options):
    return rewritten(training(optimizer, loss), (params, optimizer.init(params)), ids, **options)


def whole_table_ops(program, rows=ROWS):
    tall = lambda value: value.shape[:1] == (rows,) and value.dtype != np.int32
    return {op.name for op in program.walk() if any(map(tall, op.outputs))}


def assert_by_rows(program, report, tables, rows=ROWS):
    assert [(update.by_rows, update.obstacle) for update in report] == [(True, "")] * tables
    assert whole_table_ops(program, rows) <= {"scatter", "scatter-add", "scan", "while", "cond"}


clipped = lambda optimizer: optax.chain(optax.clip_by_global_norm(0.5), optimizer)
SPARSE_OPTIMIZERS = {
    "sgd": (optax.sgd(0.1), 1),
    "schedule": (optax.sgd(optax.cosine_decay_schedule(0.1, 10)), 1),
    "injected rate": (optax.inject_hyperparams(optax.sgd)(0.1), 1),
    "sign": (optax.sign_sgd(0.1), 1),
    "adagrad": (optax.adagrad(0.1), 2),
    "adagrad from zero": (optax.adagrad(0.1, initial_accumulator_value=0.0, eps=0.0), 2),
    "clipped sgd": (clipped(optax.sgd(0.1)), 1),
    "clipped adagrad": (clipped(optax.adagrad(0.1)), 2),
    "zeroed nans": (optax.chain(optax.zero_nans(), optax.clip(0.5), optax.sgd(0.1)), 1),
}


@pytest.mark.parametrize("name", SPARSE_OPTIMIZERS)
def test_optimizers_that_leave_other_rows_go_by_rows(name):
    optimizer, tables = SPARSE_OPTIMIZERS[name]
    assert_by_rows(*trained(optimizer, table(4)), tables)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adam(0.1),
        optax.sgd(0.1, momentum=0.9),
        optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1)),
    ],
)
def test_optimizers_that_move_every_row_stay_dense_without_a_table_of_zeros(optimizer):
    program, report = trained(optimizer, table(4))
    assert report
    for update in report:
        assert not update.by_rows
        assert re.fullmatch(
            r".*test_sparse.py:\d+: add changes rows that were not looked up", update.obstacle
        )
    zeros = [op for op in program.ops if op.name == "broadcast_in_dim" and op.outputs[0].shape == (ROWS, 4)]
    assert not zeros


LOSSES = {
    "take": lambda t, ids: jnp.nansum(jnp.sin(jnp.take(t, ids, axis=0))),
    "clip": lambda t, ids: jnp.sin(jnp.take(t, ids, axis=0, mode="clip")).sum(),
    "wrap": lambda t, ids: jnp.sin(jnp.take(t, ids, axis=0, mode="wrap")).sum(),
    "fill": lambda t, ids: jnp.sin(t.at[ids].get(mode="fill", fill_value=1)).sum(),
    "unsigned": lambda t, ids: indexed(t, ids.astype(jnp.uint8)),
    "bags": lambda t, ids: jnp.sin((t[ids] * (ids != 0)[..., None]).mean(1)).sum(),
    "several": lambda t, ids: indexed(t, ids) * indexed(t, ids[0] + 4) + (t[ids[1]] ** 2).sum(),
    "one id": lambda t, ids: indexed(t, ids[0, 0]) * indexed(t, ids[2, 1]) + indexed(t, ids),
    "some columns": lambda t, ids: jnp.sin(t[ids, 1:3]).sum() * indexed(t, ids),
    "elements": lambda t, ids: jnp.sin(t[ids, ids % 4]).sum(),
    "vmap": lambda t, ids: jax.vmap(indexed, (None, 0))(t, ids[:, 0]).sum(),
}


@pytest.mark.parametrize("optimizer", ["sgd", "clipped adagrad"])
@pytest.mark.parametrize("loss", LOSSES)
def test_ways_to_look_up(loss, optimizer):
    optimizer, tables = SPARSE_OPTIMIZERS[optimizer]
    assert_by_rows(*trained(optimizer, table(4), LOSSES[loss]), tables)


def test_weakly_typed_table():
    assert_by_rows(*trained(optax.adagrad(0.1), jnp.full((ROWS, 4), 0.1)), 2)


def test_flax_embed():
    embed = pytest.importorskip("flax.linen").Embed(ROWS, 4)
    params = embed.init(jax.random.key(0), IDS)
    loss = lambda params, ids: jnp.sin(embed.apply(params, ids % ROWS)).sum()
    assert_by_rows(*trained(optax.adagrad(0.1), params, loss), 2)


def test_several_tables_of_any_rank_beside_dense_weights():
    params = {"bias": table(), "cube": table(2, 3), "tall": table(4, rows=5000), "w": jnp.ones(4)}

    def loss(params, ids):
        score = params["bias"][ids] + params["cube"][ids].sum((2, 3)) + params["tall"][ids] @ params["w"]
        return jnp.sin(score).sum()

    program, report = trained(clipped(optax.adagrad(0.1)), params, loss)
    assert_by_rows(program, report, 6)
    assert_by_rows(program, report, 6, rows=5000)
    assert "sort" in {op.name for op in program.ops}


@pytest.mark.parametrize(("dtype", "rate"), [(jnp.bfloat16, 2.0**-10), (jnp.float32, 2.0**-26)])
def test_duplicates_add_up_before_they_meet_the_table(dtype, rate):
    step = lambda t, ids: t - rate * jax.grad(lambda t: t[ids].sum())(t)
    program, report = rewritten(step, jnp.ones((ROWS, 4), dtype), jnp.zeros(32, int), tolerance=0)
    assert_by_rows(program, report, 1)


def totals(ids, values):
    return jax.ops.segment_sum(values, ids.ravel(), ROWS)


COUNTS = {
    "summed": lambda ids: totals(ids, jnp.ones((9, 1))),
    "integers": lambda ids: jnp.bincount(ids.ravel() % ROWS, length=ROWS)[:, None],
    "compared": lambda ids: (ids.ravel() == jnp.arange(ROWS)[:, None]).sum(1, keepdims=True),
}
MEANS = {
    "replaced": lambda t, sums, n: jnp.where(jnp.isnan(sums / n), t, 0.5 * t + sums / n),
    "returned": lambda t, sums, n: t + sums / n,
    "by a reciprocal": lambda t, sums, n: t + jnp.nan_to_num(sums * (1 / n), nan=7.0),
    "compared": lambda t, sums, n: jnp.where(sums * (1 / n) == 0, t, 2 * t),
    "returned, by a reciprocal": lambda t, sums, n: t + sums * (1 / n),
    "with a negative guard": lambda t, sums, n: t + sums / jnp.maximum(n, -1),
    "guarded": lambda t, sums, n: t + sums / jnp.maximum(n, 1),
}


@pytest.mark.parametrize("counts", COUNTS)
@pytest.mark.parametrize("use", MEANS)
def test_the_mean_of_an_empty_segment_is_nan(use, counts):
    rewritten(lambda t, ids: MEANS[use](t, totals(ids, t[:9]), COUNTS[counts](ids)), table(4), IDS % ROWS)


@pytest.mark.parametrize(
    "fn",
    [
        lambda g: (g - 1).astype(jnp.uint8).max(),
        lambda g: (g + 1e10).astype(jnp.int32).min(),
        lambda g: jnp.arctan2(-g, -1.0).min(),
        lambda g: lax.div(g.astype(jnp.int32) - 7, 2).max(),
        lambda g: jnp.round(g + 2.5).min() + lax.round(g + 2.5).min(),
    ],
)
def test_untouched_rows_hold_what_xla_computes(fn):
    rewritten(lambda t, ids: fn(totals(ids, 1 + t[:9] ** 2)), table(4), IDS)


def test_narrow_table_updated_in_a_wider_type():
    def step(t, ids):
        grads = jax.grad(indexed)(t, ids).astype(jnp.float32)
        return optax.apply_updates(t, -0.5 * grads)

    assert_by_rows(*rewritten(step, table(4, dtype=jnp.bfloat16), IDS, tolerance=1e-2), 1)


def row_wise_adagrad(state, ids):
    params, squares = state
    grads = jax.grad(indexed)(params, ids)
    squares += jnp.mean(grads**2, axis=1)
    return params - 0.1 * grads / jnp.sqrt(squares + 1e-8)[:, None], squares


def test_state_with_one_number_a_row():
    assert_by_rows(*rewritten(row_wise_adagrad, (table(4), jnp.ones(ROWS)), IDS), 2)


def skip_unless_finite(state, ids):
    params, squares = state
    grads = jax.grad(lambda t: jnp.sqrt(t[ids]).sum())(params)
    new_squares = squares + grads**2
    new = params - grads * lax.rsqrt(new_squares), new_squares
    return jax.tree.map(lambda new, old: jnp.where(jnp.isfinite(grads).all(), new, old), new, state)


@pytest.mark.parametrize("shift", [0, 10])
def test_skipping_a_step_that_is_not_finite(shift):
    assert_by_rows(*rewritten(skip_unless_finite, (table(4) + shift, jnp.ones((ROWS, 4))), IDS), 2)


@pytest.mark.parametrize("ids", [[0, 1, 2, 3], [0, 1, 1, 2], [3, 3, 0, 1, 2, 9], [9]])
def test_extremes_count_untouched_rows_only_if_there_are_any(ids):
    def extremes(t, ids):
        grads = jax.grad(lambda t: jnp.exp(t[ids]).sum())(t)
        return grads.min(), (-grads).max(0), (grads > 0).all(), grads.sum(0)

    program, _ = rewritten(extremes, table(3, rows=4), np.array(ids), force=True)
    assert "scatter-min" in {op.name for op in program.ops}


def in_scan(step):
    return lambda state, ids: lax.scan(step, state, ids)


def in_while(step):
    def body(carry, ids):
        return carry[0] + 1, step(carry[1], ids[carry[0]])[0]

    return lambda state, ids: lax.while_loop(lambda c: c[0] < len(ids), lambda c: body(c, ids), (0, state))[1]


def in_cond(step):
    return lambda state, ids: lax.cond(ids[0, 0] > 0, lambda: step(state, ids)[0], lambda: state)


def twice(step):
    return lambda state, ids: step(step(state, ids)[0], ids + 4)


@pytest.mark.parametrize("repeat", [in_scan, in_while, in_cond, twice])
def test_steps_in_loops_and_branches(repeat):
    optimizer, params = optax.adagrad(0.1), table(4)
    assert_by_rows(*rewritten(repeat(training(optimizer)), (params, optimizer.init(params)), IDS), 2)


def test_obstacle_inside_a_loop_is_reported():
    optimizer, params = optax.sgd(0.1, momentum=0.9), table(4)
    _, report = rewritten(in_scan(training(optimizer)), (params, optimizer.init(params)), IDS)
    assert ["add changes rows" in update.obstacle for update in report] == [True, True]


def test_many_ids_stay_dense_for_speed_alone():
    program, _ = traced(training(optax.sgd(0.1)), (table(4, rows=10), optax.sgd(0.1).init(0)), IDS)
    same, (update,) = update_by_rows(program)
    assert same is program and update.table is program.inputs[0]
    assert "9 ids for 10 rows" in update.obstacle
    assert_by_rows(*trained(optax.adagrad(0.1), table(4, rows=10), force=True), 2, rows=10)


@pytest.mark.parametrize(
    ("update", "operation"),
    [
        (lambda t, g: t - jnp.cumsum(g, 0), "cumsum"),
        (lambda t, g: t - g[::-1], "rev"),
        (lambda t, g: t - (g - g.mean(0)), "sub"),
        (lambda t, g: t - jnp.cos(g), "sub"),
        (lambda t, g: g - t, "sub"),
        (lambda t, g: t * g, "mul"),
        (lambda t, g: jnp.maximum(t - g, 0), "max"),
        (lambda t, g: jnp.where(t > 0, t - g, g), "select_n"),
    ],
)
def test_what_is_not_equal_stays_dense(update, operation):
    _, (report,) = rewritten(lambda t, ids: update(t, jax.grad(indexed)(t, ids)), table(4), IDS)
    assert not report.by_rows and f": {operation} " in report.obstacle


def test_a_tied_table_stays_dense():
    _, (update,) = trained(optax.sgd(0.1), table(4), lambda t, ids: jnp.tanh(t[ids] @ t.T).sum())
    assert not update.by_rows and "add_any" in update.obstacle


def test_program_without_lookups_is_returned_as_it_is():
    program, _ = traced(lambda t, ids: t.at[ids].add(1.0) * 2, table(4), IDS)
    assert update_by_rows(program) == (program, ())


def steps_to_compile():
    params = jax.ShapeDtypeStruct((100_000, 16), jnp.float32)
    with_state = lambda optimizer: (params, jax.eval_shape(optimizer.init, params))
    adagrad = clipped(optax.adagrad(0.1))
    return {
        "sgd": (training(optax.sgd(0.1), LOSSES["several"]), with_state(optax.sgd(0.1))),
        "adagrad": (training(adagrad), with_state(adagrad)),
        "scan": (in_scan(training(adagrad)), with_state(adagrad)),
        "twice": (twice(training(adagrad)), with_state(adagrad)),
        "skip": (skip_unless_finite, (params, params)),
    }


@pytest.mark.parametrize("name", steps_to_compile())
def test_donated_tables_are_not_copied(name):
    program, leaves = traced(*steps_to_compile()[name], IDS)
    tables = frozenset(value for value in program.inputs if value.ndim == 2 and value.shape[0] > 3)
    sparse, _ = update_by_rows(program)
    compiled = jax.jit(sparse, donate_argnums=range(len(leaves) - 1)).lower(*leaves).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < next(iter(tables)).nbytes / 20
