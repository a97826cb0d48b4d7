"""`check` passes what rounding explains, and nothing else."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.interpreters import mlir
from jax.sharding import PartitionSpec as P
from support import FREE_LINKS, assert_same, integers, mesh_of, normal

import jaxshard
from jaxshard import ShardingError
from jaxshard.api import checking
from jaxshard.api.one_device import on_one_device, with_other_rounding
from jaxshard.ir.tracing import to_jaxpr, to_program

parallelize = functools.partial(jaxshard.parallelize, mesh=mesh_of(8), hardware=FREE_LINKS)


@pytest.fixture
def accelerator(request, monkeypatch):
    """Products at the default precision keep only so many bits of their operands, as an accelerator's do."""

    def product(a, b, *, precision, **params):
        if precision is None:
            a, b = (lax.reduce_precision(x, 8, {"tpu": 7, "tf32": 10}[request.param]) for x in (a, b))
        return exact.bind(a, b, precision=precision, **params)

    rules = jax._src.interpreters.mlir._platform_specific_lowerings["cpu"]
    exact = jax.extend.core.Primitive("exact_product")
    exact.def_effectful_abstract_eval(lax.dot_general_p.abstract_eval)
    monkeypatch.setitem(rules, exact, rules[lax.dot_general_p])
    monkeypatch.setitem(rules, lax.dot_general_p, None)
    mlir.register_lowering(lax.dot_general_p, mlir.lower_fun(product, multiple_results=False), "cpu")
    jax.clear_caches()
    yield
    jax.clear_caches()


def lose_a_term(monkeypatch):
    """The last device's part is left out of every sum across devices."""

    def lossy(real, x, axis_name, **options):
        is_kept = lax.axis_index(axis_name) < 7
        return real(jax.tree.map(lambda part: part * is_kept, x), axis_name, **options)

    for name in ("psum", "psum_scatter"):
        monkeypatch.setattr(lax, name, functools.partial(lossy, getattr(lax, name)))


def train(params, x):
    def loss(params):
        hidden, _ = lax.scan(lambda h, w: (jax.nn.relu(h @ w), None), x, params)
        return jnp.mean((hidden - x) ** 2)

    adam, grads = optax.adam(1e-3), jax.grad(loss)(params)
    jax.debug.callback(lambda _: None, grads.sum())
    return adam.update(grads, adam.init(params))[0], grads


def embed(table, ids, w):
    """Split, the one-hot product is a lookup, which rounds nothing."""
    return jnp.tanh(jax.nn.one_hot(ids, len(table)) @ table), jnp.tanh(table @ w)


CASES = {
    "train": (train, (normal(0, 4, 256, 256) / 12, normal(1, 128, 256)), (P(None, "x"), P(None, "x"))),
    "embed": (
        embed,
        (normal(0, 512, 16), integers(1, 512, 64), normal(2, 16, 8)),
        (P(None, "x"), P(), P("x")),
    ),
}


@pytest.mark.parametrize(
    ("name", "accelerator"), [("train", "tpu"), ("embed", "tpu"), ("embed", "tf32")], indirect=["accelerator"]
)
def test_a_low_default_precision_raises_no_alarm_but_a_lost_term_does(name, accelerator, monkeypatch):
    fn, args, pins = CASES[name]
    step = parallelize(fn, in_shardings=pins)
    step.check(*args)
    with pytest.raises(ShardingError, match="differs"):
        step.check(*args, tolerance=1e-4)  # this allows no further runs
    lose_a_term(monkeypatch)
    with pytest.raises(ShardingError, match="differs"):
        parallelize(fn, in_shardings=pins).check(*args)


def tied_columns():
    """Columns 2 and 5 hold the same numbers in another order, and have the largest sums."""
    x = normal(0, 64, 256, 8)
    x[..., 2] += 1
    x[..., 5] = x[:, ::-1, 2]
    return x


def test_an_argmax_may_choose_either_of_two_sums_that_tie():
    def choose(x, labels):
        return (best := x.sum(1).argmax(-1)), labels[best]

    step, args = parallelize(choose, in_shardings=(P(None, "x"), P())), (tied_columns(), normal(1, 8))
    assert (np.asarray(step(*args)[0]) != np.asarray(jax.jit(choose)(*args)[0])).any()
    step.check(*args)


@pytest.mark.parametrize(
    ("scores", "x", "wrong"),
    [
        (lambda x: x.sum(1), tied_columns(), 3),
        (lambda x: x.max(1), tied_columns(), 5),
        (lambda x: x.sum(1), tied_columns().round(), 5),
    ],
    ids=["not one of the tied", "a tie that nothing rounds", "a tie of whole numbers"],
)
def test_an_index_that_rounding_cannot_explain_is_a_fault(scores, x, wrong, monkeypatch):
    real = checking.check
    monkeypatch.setattr(checking, "check", lambda got, *rest: real([got[0].at[7].set(wrong)], *rest))
    with pytest.raises(ShardingError, match=rf"in 1 of 64 entries. At \[7\] it is {wrong}, not"):
        parallelize(lambda x: scores(x).argmax(-1), in_shardings=P(None, "x")).check(x)


def test_check_allows_for_what_adam_makes_of_a_gradient_that_is_only_rounding():
    def step(params, x):
        loss = lambda p: jnp.sin(jax.nn.standardize(x @ p["w"] + p["bias"], 0)).sum()
        adam = optax.adam(1e-3)
        return adam.update(jax.grad(loss)(params), adam.init(params))

    split = jaxshard.parallelize(step, in_shardings=(P(), P("x")), hardware=FREE_LINKS)
    args = {"w": normal(0, 8, 16), "bias": np.zeros(16, np.float32)}, normal(1, 512, 8)
    split.check(*args)
    with pytest.raises(ShardingError, match="bias"):
        split.check(*args, tolerance=1e-3)


def test_check_holds_each_result_to_the_narrowest_float_behind_it():
    fn = lambda x, narrow: (x * narrow[::2], x.astype(jnp.bfloat16) + x, x.argmax())
    program = to_program(to_jaxpr(fn, normal(0, 4), jnp.ones(8, jnp.bfloat16)))
    assert checking._epsilons(program) == [2**-23, 2**-7, 0]


def test_one_noisy_entry_excuses_no_other():
    want, noise = np.ones(4, np.float32), np.array([1.0, 0, 0, 0])
    assert not checking.mismatch(np.float32([-1, 1, 1, 1]), want, "w", 1e-3, noise)
    assert "w differs" in checking.mismatch(np.float32([1, 1, 1, -1]), want, "w", 1e-3, noise)


def test_check_names_the_leaf_that_differs():
    draws = iter([0.0, 1.0, 0.0, 1.0])
    unsteady = lambda x: jax.pure_callback(lambda: np.float32(next(draws)), x[0, 0]) + x
    step = parallelize(lambda x: {"same": x * 2, "other": unsteady(x)})
    with pytest.raises(ShardingError, match=r"result\['other'\] differs"):
        step.check(normal(0, 16, 8))
    step.check(normal(0, 16, 8), tolerance=1.0)


def test_other_rounding_moves_every_kind_of_sum_a_little_and_nothing_else(capsys):
    def sums(x, ids):
        jax.debug.print("once", ordered=True)
        floats = [
            lax.conv(x[None, None], x[None, None, :3, :3], (1, 1), "SAME"),
            lax.cond(ids[0, 0] >= 0, lambda: jax.checkpoint(jnp.matmul)(x, x), lambda: x),
            jnp.fft.fft(x) @ jnp.fft.fft(x),
            jnp.zeros(8).at[ids].add(x),
            x.cumsum(),
        ]
        return floats, [ids @ ids, (ids > 0) @ (ids > 0), x.max(0), x[:0] @ x]

    closed = to_jaxpr(sums, *(args := (normal(0, 8, 8), integers(1, 8, 8, 8))))
    args = args[0].astype(jnp.bfloat16).astype(np.float32), args[1]  # such arguments are not nudged
    want, again = on_one_device(closed)(*args), next(with_other_rounding(closed, args))
    assert [np.array_equal(a, b) for a, b in zip(want, again)] == [False] * 5 + [True] * 4
    assert_same(again, want)
    jax.effects_barrier()
    assert capsys.readouterr().out == "once\n"


def test_other_rounding_differs_by_run_and_by_trip_but_not_by_call():
    x = tied_columns()[0].T[[2, 5]].astype(jnp.bfloat16).astype(np.float32)
    closed = to_jaxpr(lambda x: lax.map(jnp.sum, x), x)
    first, second = (
        np.array([next(runs)[0] for _ in range(32)])
        for runs in (with_other_rounding(closed, [x]), with_other_rounding(closed, [x]))
    )
    np.testing.assert_array_equal(first, second)
    assert set(np.sign(first[:, 0] - first[:, 1])) >= {-1, 1}


def test_a_run_time_assertion_does_not_keep_rounding_from_passing():
    eqx = pytest.importorskip("equinox")
    zero = lambda x: eqx.error_if(x - x.mean(0), x > 99, "too large").sum(0)
    step, x = parallelize(zero, in_shardings=P("x")), normal(0, 16, 8)
    step.check(x)
    with pytest.raises(ShardingError, match="differs"):
        step.check(x, tolerance=1e-3)
