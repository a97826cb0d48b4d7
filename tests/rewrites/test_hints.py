import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from support import integers, normal, split_like_one_device


def of_svd(use):
    return lambda a: use(*jnp.linalg.svd(a, full_matrices=False))


@pytest.mark.parametrize(
    ("fn", "is_split"),
    [
        (of_svd(lambda u, s, vt: u @ vt), True),
        (of_svd(lambda u, s, vt: (u[:, :5] * s[:5]) @ vt[:5]), True),
        (of_svd(lambda u, s, vt: jnp.sum(u * u, 1)), True),
        (lambda a: jnp.linalg.lstsq(a, jnp.sin(a[:, :2]))[0], True),
        (lambda a: jnp.linalg.pinv(a).T, True),
        (of_svd(lambda u, s, vt: u), False),
        (of_svd(lambda u, s, vt: u @ s), False),
        (of_svd(lambda u, s, vt: u @ vt.T), False),
        (of_svd(lambda u, s, vt: u[:, 1:6] @ vt[:5]), False),
        (of_svd(lambda u, s, vt: jnp.tanh(u + 1) @ vt), False),
    ],
)
def test_a_tall_svd_splits_by_rows_only_where_its_signs_cancel(fn, is_split):
    a = normal(0, 4096, 24) * np.linspace(1, 9, 24, dtype=np.float32)
    plan = split_like_one_device(fn, a, in_shardings=P("x"), hardware="cpu", tolerance=1e-3)
    assert (plan.wire_bytes < a.nbytes / 4) == is_split


@pytest.mark.parametrize("size", [4096, 4003])
def test_an_argsort_sends_no_more_than_a_sort(size):
    keys, rows = integers(0, 50, 4096), {"in_shardings": P("x"), "out_shardings": P()}
    ranked, ordered = (
        split_like_one_device(lambda x, f=f: f(x[:size]), keys, **rows) for f in (jnp.argsort, jnp.sort)
    )
    assert any("sort across" in collective.reason for collective in ranked.collectives)
    assert ranked.wire_bytes <= 1.2 * ordered.wire_bytes
