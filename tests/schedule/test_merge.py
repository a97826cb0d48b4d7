import dataclasses

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P
from support import FREE_LINKS, normal, split_like_one_device

SLOW_TO_START = dataclasses.replace(FREE_LINKS, link_latency=1e-3)


@pytest.mark.parametrize(
    ("kind", "before", "after"), [("all_gather", P(None, "x"), P()), ("all_to_all", P("x"), P(None, "x"))]
)
def test_small_reshards_share_one_launch(kind, before, after):
    arrays = [normal(i, 8 * (i + 1), 16, 3) for i in range(5)]
    pins = {"in_shardings": before, "out_shardings": after}
    plan = split_like_one_device(lambda xs: [x + 1 for x in xs], arrays, hardware=SLOW_TO_START, **pins)
    assert [collective.kind for collective in plan.collectives] == [kind]


@pytest.mark.parametrize(("kind", "after"), [("psum", P()), ("psum_scatter", P(None, "x"))])
def test_small_sums_share_one_launch(kind, after):
    arrays = [normal(i, 64, i + 1, 8) for i in range(5)]
    pins = {"in_shardings": P("x"), "out_shardings": after}
    plan = split_like_one_device(lambda xs: [x.sum(0) for x in xs], arrays, hardware=SLOW_TO_START, **pins)
    assert [collective.kind for collective in plan.collectives] == [kind]


def test_a_sum_that_needs_another_waits_for_it():
    def two_rounds(xs):
        return [jnp.sum((x - x.mean()) ** 2) for x in xs]

    arrays = [normal(i, 64, 4096) for i in range(3)]
    plan = split_like_one_device(two_rounds, arrays, hardware=SLOW_TO_START, in_shardings=P("x"))
    assert [collective.kind for collective in plan.collectives] == ["psum", "psum"]


def test_large_collectives_are_not_copied_together():
    arrays = [normal(i, 1024, 1024) for i in range(2)]
    pins = {"in_shardings": P("x"), "out_shardings": P()}
    plan = split_like_one_device(
        lambda xs: jax.tree.map(jnp.negative, xs), arrays, hardware=SLOW_TO_START, **pins
    )
    assert len(plan.collectives) == 2
