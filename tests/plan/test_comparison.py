import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import FREE_LINKS, mesh_of

import jaxshard
from jaxshard.backend.hlo import traffic_of
from jaxshard.plan.comparison import compare

X = jax.ShapeDtypeStruct((64, 32), np.float32)
WHOLE = 64 * 32 * 4


def plan_of(fn, **options):
    return jaxshard.parallelize(fn, **{"mesh": mesh_of(8), "hardware": FREE_LINKS, **options}).plan(X)


def jitted(fn, before, after, mesh):
    shardings = {"in_shardings": NamedSharding(mesh, before), "out_shardings": NamedSharding(mesh, after)}
    return jax.jit(fn, **shardings).lower(X)


@pytest.mark.parametrize(
    ("fn", "before", "after", "received"),
    [
        (lambda x: x, P("x"), P(), {"all_gather": WHOLE * 3 // 4}),
        (lambda x: x, P("x", "y"), P("x"), {"all_gather": WHOLE // 8}),
        (lambda x: x, P("x"), P(None, "x"), {"all_to_all": WHOLE // 4 * 3 // 4}),
        (lambda x: x.sum(0), P("x", "y"), P("y"), {"psum": 16 * 4 * 2 * 3 // 4}),
        (lambda x: x > 0, P("x"), P("x"), {}),
        (
            lambda x: lax.fori_loop(0, 9, lambda _, x: x / x.max(), x),
            P(("x", "y")),
            P(("x", "y")),
            {"psum": 9 * 7},
        ),
    ],
)
def test_what_jit_compiles_is_read(fn, before, after, received):
    cost = compare(jitted(fn, before, after, mesh_of(4, 2)))["compiled"]
    assert cost.bytes_by_kind == received
    assert cost.peak_bytes >= WHOLE // 8


def test_a_plan_beside_jit():
    plan = plan_of(jnp.sin, in_shardings=P("x"), out_shardings=P("x"))
    comparison = compare(plan, **{"<jit>": jitted(jnp.sin, P("x"), P(), mesh_of(8)).compile()})
    assert [(name, cost.launches) for name, cost in comparison.items()] == [("plan", 0), ("<jit>", 1)]
    assert "bytes received 0 B 7.0 KiB" in " ".join(str(comparison).split())
    assert "&lt;jit&gt;" in comparison._repr_html_()


def test_two_plans_show_their_ratio_and_the_layouts_that_differ():
    def total(x):
        return x.sum(0)

    text = " ".join(
        str(compare(plan_of(total, in_shardings=P("x")), plan_of(total, in_shardings=P()))).split()
    )
    assert text.startswith("plan 1 plan 2") and "(0.00x)" in text
    assert text.endswith("x f32[64@x, 32] f32[64, 32]")


def test_a_loop_of_unknown_length_is_named():
    halve = lambda x: lax.while_loop(lambda x: x.max() > 1, lambda x: x / 2, x)
    comparison = compare(jit=jitted(halve, P("x"), P("x"), mesh_of(8)))
    assert comparison["jit"].launches == 16 and "jit: 1 loop of unknown length" in str(comparison)


def test_what_cannot_be_compared_is_refused():
    with pytest.raises(jaxshard.ShardingError, match=r"as 'compiled'.*\.lower\(\*args\)"):
        compare(plan_of(jnp.sin), jax.jit(jnp.sin))
    with pytest.raises(jaxshard.ShardingError, match="given nothing"):
        compare()
    pod = jaxshard.parallelize(jnp.sin, AbstractMesh((64,), ("x",)), hardware="cpu")
    with pytest.raises(jaxshard.ShardingError, match="no devices"):
        compare(pod.lower(X))


ASYNCHRONOUS = """HloModule m, num_partitions=8

%scatter (p: bf16[64]) -> bf16[16] {
  %p = bf16[64]{0} parameter(0)
  ROOT %r = bf16[16]{0} reduce-scatter(%p), replica_groups={{0,1,2,3},{4,5,6,7}}, dimensions={0}
}

ENTRY %main (a: bf16[64], b: f8e4m3fn[10]) -> f8e4m3fn[80] {
  %a = bf16[64]{0:T(1024)(128)} parameter(0), metadata={op_name="calls=%scatter"}
  %b = f8e4m3fn[10]{0} parameter(1)
  %s = ((bf16[64]{0}), bf16[16]{0}) async-start(%a), calls=%scatter
  %d = bf16[16]{0} async-done(%s), calls=%scatter
  %g = (f8e4m3fn[10]{0}, f8e4m3fn[80]{0}) all-gather-start(%b), replica_groups={}, dimensions={0}
  ROOT %h = f8e4m3fn[80]{0} all-gather-done(%g)
}
"""


def test_an_asynchronous_collective_counts_once():
    traffic = traffic_of(ASYNCHRONOUS)
    assert traffic.bytes == {"psum_scatter": 96, "all_gather": 70} and traffic.launches.total() == 2


def test_text_that_cannot_be_read_is_refused_and_not_taken_for_silence():
    for text in ("", ASYNCHRONOUS.replace("replica_groups={}", "replica_groups=new(8)")):
        with pytest.raises(jaxshard.ShardingError, match="be read"):
            traffic_of(text)
