"""No primitive of JAX is forgotten, and JAX's own functions run split."""

import contextlib
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import jax.scipy.signal
import jax.scipy.special
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from rules.shards import LONG, assert_rows_stay_apart
from support import normal, split_like_one_device

from jaxshard.ir.tracing import ABSORBED
from jaxshard.rules.rule import RULES
from jaxshard.rules.unsplit import WHY_NO_RULE

# In a process of its own, since other tests import libraries that define more.
LIST_PRIMITIVES = """
import gc, jax.ad_checkpoint, jax.experimental, jax.image, jax.scipy.linalg, jax.scipy.signal, jax.scipy.stats
from jax.extend.core import Primitive
print(*{found.name for found in gc.get_objects() if isinstance(found, Primitive)})
"""
NEVER_IN_A_PLAN = {
    "it names a mesh axis, which a single-device function does not have": """
        all_gather all_gather_done all_gather_invariant all_gather_reduced all_gather_reduced_start
        all_gather_start all_to_all all_to_all_done all_to_all_start axis_index pbroadcast pbroadcast_done
        pbroadcast_dynamic pbroadcast_start pmax pmax_scatter pmin pmin_scatter ppermute ppermute_done
        ppermute_start precv psend psum psum_done psum_invariant psum_invariant_start psum_start
        pxor ragged_all_to_all reduce_scatter reduce_scatter_done reduce_scatter_start
        reduced_vary_cast_p unreduced_pmax unreduced_pmin unreduced_psum
        unreduced_psum_start unreduced_reduce_scatter unreduced_reduce_scatter_start
        vary_unreduced_cast_p core_map global_array_to_host_local_array host_local_array_to_global_array
    """,
    "it works on a reference or a token, which tracing refuses": """
        accum_grad_in_ref addupdate after_all box_get box_set create_linear create_token empty_ref free_ref
        freeze get log_extend log_read new_box new_log new_ref pin run_state swap unpin
    """,
    "JAX uses it only while it transforms or lowers a function": """
        broadcast_to call_hi_primitive_linearized check custom_jvp_call_jaxpr custom_lin dim_as_value
        dimension_size dynamic_update_slice_async_done dynamic_update_slice_async_start from_edtype
        iota_2x32_shape shape_assertion tie to_edtype unreachable zeros_like
        dot_product_attention_bwd dot_product_attention_fwd
        dot_product_attention_fp8_bwd dot_product_attention_fp8_fwd
    """,
}
MODULES = [jnp, jnp.linalg, jnp.fft, jax.nn, jax.lax, jax.scipy.linalg, jax.scipy.special, jax.scipy.signal]
LEFT_OUT = {
    *("empty", "empty_like", "ndarray", "rng_uniform"),  # their results are not defined
    *("load", "save", "savez", "set_printoptions"),  # they act on the disk or the process
    *("bcomplex32", "complex32"),  # XLA lacks these types
}
FUNCTIONS = {
    f"{module.__name__}.{name}": found
    for module in MODULES
    for name, found in sorted(vars(module).items())
    if callable(found) and not name.startswith("_") and name not in LEFT_OUT
}


def test_each_primitive_has_a_rule_or_a_reason_for_none():
    names = set(subprocess.check_output([sys.executable, "-c", LIST_PRIMITIVES], text=True).split())
    handled = {*RULES, *ABSORBED, "scan", "while", "cond", "optimization_barrier", "sharding_constraint"}
    assert len(names) > 250
    never = {*each.split() for each in NEVER_IN_A_PLAN.values()}
    assert names - handled - never - WHY_NO_RULE.keys() == set()
    assert never & {*handled, *WHY_NO_RULE} == set()


def first_use(fn):
    """`fn` over a batch, with the first arguments that it takes among a few that suit most functions."""
    x = abs(normal(0, 8, 4, 4))
    matrices, whole = (x @ x.mT / 9 + np.eye(4, dtype=np.float32)) / 2, (4 * x).astype(np.int32)
    for a in (matrices, x[:, 0], whole, whole[:, 0]):
        for args in ([a], [a, a[::-1]], [a, a[::-1], a]):
            with contextlib.suppress(Exception), warnings.catch_warnings(action="error"):
                if jax.tree.leaves(jax.jit(jax.vmap(fn)).lower(*args).out_info):
                    return jax.vmap(lambda *xs: fn(*xs)), args
    return None


@pytest.mark.parametrize("name", list(FUNCTIONS)[:: 1 if LONG else 60])
def test_a_function_of_jax_runs_split(name):
    if (use := first_use(FUNCTIONS[name])) is None:
        pytest.skip("it needs other arguments")
    assert_rows_stay_apart(use[0], *use[1], tolerance=1e-3)


def test_resizing_splits_by_rows():
    resize = lambda x: [jax.image.resize(x, (24, 6), method) for method in ("nearest", "cubic")]
    split_like_one_device(resize, normal(0, 16, 4), in_shardings=P("x"), strict=True)
