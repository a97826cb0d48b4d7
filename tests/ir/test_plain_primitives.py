"""A library's primitive that is plain JAX inside splits like the code inside it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import PartitionSpec as P
from rules.shards import assert_rows_stay_apart
from support import integers, kinds, normal, split_like_one_device

import jaxshard

ROWS = {"in_shardings": P("x"), "out_shardings": P("x"), "strict": True, "hardware": "cpu"}


def plain(fn, **kernels):
    made = Primitive("plain")
    made.def_abstract_eval(lambda x, **_: x)
    mlir.register_lowering(made, mlir.lower_fun(fn, multiple_results=False))
    for platform, kernel in kernels.items():
        mlir.register_lowering(
            made, lambda *args, k=kernel: mlir.lower_fun(lambda x: [k(x)])(*args), platform
        )
    return made


def test_one_inside_another_with_parameters():
    inner = plain(lambda x, *, power: jax.nn.softmax(x) ** power)
    outer = plain(lambda x: inner.bind(x, power=2) + 1)
    assert_rows_stay_apart(lambda x: outer.bind(x), normal(0, 8, 4))


def test_a_kernel_for_the_platform_or_a_users_rule_is_kept():
    made = plain(lambda x: x, cpu=lambda x: -x)
    assert split_like_one_device(lambda x: made.bind(x), normal(0, 8, 4)).fallbacks
    ruled = plain(jnp.sin)
    jaxshard.rule(ruled)(lambda x: jaxshard.Rule("_b->_b"))
    assert split_like_one_device(lambda x: ruled.bind(x), normal(0, 8, 8), **ROWS).collectives


def test_a_sparse_product_and_its_gradient_move_only_vectors():
    def loss(data, indices, v):
        return jnp.sin(sparse.BCOO((data, indices), shape=(256, 256)) @ v).sum()

    args = normal(0, 1 << 16) / 16, integers(1, 256, 1 << 16, 2), normal(2, 256)
    assert split_like_one_device(jax.grad(loss, (0, 2)), *args, **ROWS).wire_bytes < 8 * 1024


def test_a_compressed_matrix_and_a_named_vmap_need_no_fallback():
    def fn(x):
        centred = jax.vmap(lambda row: row - lax.pmean(row, "i") + lax.pmax(row, "i"), axis_name="i")(x)
        return sparse.BCSR.fromdense(centred[:8], nse=32) @ x.T

    split_like_one_device(fn, normal(0, 16, 4), strict=True)


def test_references_made_inside_are_plain_values():
    def running_maximum(x):
        best = jax.new_ref(x[:, 0])

        def turn(i, _):
            best[...] = jnp.maximum(best[...], x[:, i])

        lax.fori_loop(0, 4, turn, None)
        return best[...]

    assert_rows_stay_apart(running_maximum, normal(0, 8, 4))


def diffusing(solver):
    diffrax = pytest.importorskip("diffrax")
    term, control = diffrax.ODETerm(lambda t, y, _: jnp.sin(t) - y**3), diffrax.PIDController(1e-4, 1e-6)
    solver = getattr(diffrax, solver)()
    return lambda y: diffrax.diffeqsolve(term, solver, 0, 1, 0.05, y, stepsize_controller=control).ys[0]


def solving(solver):
    lineax = pytest.importorskip("lineax")
    options = {"rtol": 1e-5, "atol": 1e-5} if solver == "CG" else {}
    operator = lambda b: lineax.MatrixLinearOperator(
        jnp.eye(4) + jnp.outer(b, b), lineax.positive_semidefinite_tag
    )
    return lambda b: lineax.linear_solve(operator(b), b, getattr(lineax, solver)(**options)).value


def root_finding(solver):
    optimistix = pytest.importorskip("optimistix")
    solver = getattr(optimistix, solver)(rtol=1e-5, atol=1e-5)
    return lambda b: optimistix.root_find(lambda y, b: y + y**3 - b, solver, b, b).value


SOLVERS = {"LU": solving, "CG": solving, "Newton": root_finding, "Heun": diffusing, "Kvaerno3": diffusing}


@pytest.mark.parametrize("name", SOLVERS)
def test_a_batch_of_solves_keeps_its_rows(name):
    fn = jax.vmap(SOLVERS[name](name))
    if name in ("LU", "Newton"):
        fn = jax.grad(lambda b, fn=fn: jnp.sin(fn(b)).sum())
    plan = split_like_one_device(fn, normal(0, 4096, 4) / 2, tolerance=1e-3, **ROWS)
    assert all(each.bytes <= 4096 * 4 for each in plan.collectives)  # at most a flag or code for each row
    assert name != "Heun" or all(each.count == 1 for each in plan.collectives)


def test_a_run_time_check_sends_one_flag():
    eqx = pytest.importorskip("equinox")
    plan = split_like_one_device(lambda x: eqx.error_if(x, x < -9, "too low"), normal(0, 4096, 64), **ROWS)
    assert kinds(plan) == {"pmax"} and plan.peak_bytes < np.dtype("f4").itemsize * 4096 * 64
