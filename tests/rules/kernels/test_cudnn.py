"""cuDNN attention splits by batch and heads. On CPU, plain JAX stands in for the two kernels."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.interpreters import mlir
from jax.sharding import PartitionSpec as P
from support import integers, kinds, mesh_of, normal, split_like_one_device

import jaxshard
from jaxshard.ir.tracing import to_jaxpr, to_program
from jaxshard.rules.registry import rule_for

Mask, BOTH = cudnn.MaskType, P("x", None, "y")


def forward(q, k, v, bias, q_lengths, k_lengths, *unused, layout, mask_type, is_training, **params):
    q, k, v = (x.astype(float).swapaxes(1, 2 - layout) for x in (q, k, v))
    k, v = (x.repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = params["scale"] * q @ k.mT + (bias if bias.size else 0)
    row, column = np.indices(scores.shape[2:])
    seen = (column <= row) | ("CAUSAL" not in mask_type.name)
    seen &= row - column < (params["sliding_window_length"] or np.inf)
    if k_lengths.size:
        seen &= column < k_lengths[:, None, None, None]
    scores = jnp.where(seen, scores, -1e4)
    results = (jax.nn.softmax(scores) @ v).swapaxes(1, 2 - layout), jax.nn.logsumexp(scores, -1)
    return results[: 1 + is_training]


def narrow_forward(*operands, **params):
    out, *statistics = forward(*operands, **params)
    return out.astype(operands[0].dtype), *statistics


def backward(*operands, **params):
    attend = lambda *four: narrow_forward(*four, *operands[4:10], is_training=False, **params)[0]
    return jax.vjp(attend, *operands[:4])[1](operands[12])[: 3 + params["variadic_args"][1]]


def fp8_forward(q, k, v, *scales, use_causal_mask, scale, layout, is_training):
    params = {"mask_type": Mask.NO_MASK, "sliding_window_length": None, "scale": scale, "layout": layout}
    out, statistics = forward(q, k, v, *[np.zeros(0)] * 3, is_training=True, **params)
    largest = [abs(x).max().reshape(1, 1, 1, 1) for x in (statistics, out)]
    return [out.astype(q.dtype), *largest, statistics][: 3 + is_training]


def fp8_backward(q, k, v, out, cotangent, *unused, **params):
    attend = lambda *qkv: fp8_forward(*qkv, is_training=False, **params)[0]
    gradients = jax.vjp(attend, *(x.astype(float) for x in (q, k, v)))[1](cotangent.astype(float))
    largest = [abs(x).max().reshape(1, 1, 1, 1) for x in (*gradients, out.astype(float))]
    return [*(x.astype(q.dtype) for x in gradients), *largest]


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 92300)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda _: True)
    kernels = {"fwd": narrow_forward, "bwd": backward, "fp8_fwd": fp8_forward, "fp8_bwd": fp8_backward}
    for name, fn in kernels.items():
        primitive = getattr(cudnn, f"_dot_product_attention_{name}_p")
        mlir.register_lowering(primitive, mlir.lower_fun(fn), platform="cpu")


def qkv(key_heads=2, dtype=jnp.bfloat16):
    return [(normal(i, 4, 16, n, 16) / 2).astype(dtype) for i, n in enumerate((4, key_heads, key_heads))]


def gradients(attend, count=3):
    return jax.grad(lambda *xs: jnp.sin(attend(*xs).astype(float)).sum(), range(count))


def split(fn, *args, pins=BOTH, results=None, tolerance=2e-2):
    options = {"in_shardings": pins, "out_shardings": pins if results is None else results}
    return split_like_one_device(fn, *args, mesh=mesh_of(2, 2), strict=True, tolerance=tolerance, **options)


def rule_of(fn, *args):
    (op,) = (op for op in to_program(to_jaxpr(fn, *args)).ops if "attention" in op.name)
    return rule_for(op), {way.factor for way in rule_for(op).ways(op)} - {None}


@pytest.mark.parametrize("layout", ["BTNH", "BNTH"])
def test_grouped_queries_with_a_window(layout):
    options = {"mask_type": Mask.CAUSAL, "sliding_window_length": 5, "qkv_layout": layout}
    args, pins = (qkv(), BOTH) if layout == "BTNH" else ([x.swapaxes(1, 2) for x in qkv()], P("x", "y"))
    attend = functools.partial(cudnn.dot_product_attention, **options)
    assert not split(gradients(attend), *args, pins=pins).collectives


def test_sequence_lengths_and_a_mask():
    def attend(q, k, v, n, mask):
        return cudnn.dot_product_attention(q, k, v, None, mask, n, n, mask_type=Mask.PADDING)

    args = *qkv(), 4 + integers(0, 12, 4), normal(0, 4, 1, 16, 16) > -1
    assert not split(gradients(attend), *args, pins=(*[BOTH] * 3, P("x"), P("x")), results=BOTH).collectives


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(("batch", "heads"), [(4, 4), (1, 4), (4, 1), (1, 1)])
def test_the_gradient_of_a_shared_bias_is_summed(batch, heads, dtype):
    bias = normal(3, batch, heads, 16, 16).astype(dtype)
    pins = (*[BOTH] * 3, P("x" if batch > 1 else None, "y" if heads > 1 else None))
    plan = split(gradients(cudnn.dot_product_attention, 4), *qkv(dtype=dtype), bias, pins=pins)
    assert bool(plan.collectives) == (batch * heads < 16)


def test_one_key_head_is_shared():
    assert split(gradients(cudnn.dot_product_attention), *qkv(1), pins=(BOTH, P("x"), P("x"))).collectives


def test_under_vmap_and_inside_scan():
    def layers(q, k, v):
        return lax.scan(lambda q, _: (jax.vmap(cudnn.dot_product_attention)(q, k, v), None), q, length=2)[0]

    args = [x.reshape(2, 2, *x.shape[1:]) for x in qkv()]
    assert not split(gradients(layers), *args, pins=P("x", None, None, "y")).collectives


def test_fp8_gives_the_largest_magnitudes_of_all_devices():
    def step(q, k, v):
        scales = dict.fromkeys(cudnn.fp8_params_keys, jnp.ones((1, 1, 1, 1)))
        attend = lambda q, k, v, s: cudnn.dot_product_attention(q, k, v, fp8_params=s, use_fp8=True)
        results, pull_back = jax.vjp(attend, q, k, v, scales)
        *gradients, largest = pull_back(results)
        return [x.astype(float) for x in (results[0], *gradients)], (results[1:], largest["amax_dK"])

    args = [normal(seed, 2, 128, 2, 128).astype(jnp.float8_e4m3fn) for seed in range(3)]
    assert kinds(split(step, *args, results=(BOTH, P()))) == {"pmax"}


def test_what_depends_on_the_whole_call_does_not_split():
    attend = lambda **options: functools.partial(cudnn.dot_product_attention, **options)
    assert rule_of(attend(dropout_rate=0.1), *qkv())[0].is_fallback
    assert rule_of(attend(score_mod=lambda scores: scores), *qkv())[0].is_fallback
    assert rule_of(attend(mask_type=Mask.ALIBI), *qkv())[1] == {"batch"}

    lengths, offsets = np.full((4, 2), 8, np.int32), np.tile(np.int32([0, 8, 16]), (4, 1))
    packed = {"q_seqlen": lengths, "kv_seqlen": lengths, "q_offsets": offsets, "kv_offsets": offsets}
    assert rule_of(attend(**packed), *qkv())[1] == {"batch", "heads"}
    assert rule_of(attend(**packed, return_residual=True), *qkv())[1] == {"heads"}

    pages, lengths = np.arange(4, dtype=np.int32).reshape(4, 1, 1, 1), np.full(4, 8, np.int32)
    assert rule_of(lambda *xs: cudnn.paged_attention(*xs, lengths, lengths, pages, pages), *qkv())[1] == {
        "heads"
    }


def test_a_causal_mask_halves_the_flops():
    flops = lambda mask: (
        rule_of(functools.partial(cudnn.dot_product_attention, mask_type=mask), *qkv())[0].flops
    )
    assert flops(Mask.NO_MASK) == 2 * flops(Mask.CAUSAL) == 4 * 4 * 4 * 16**3


def test_the_kernels_are_lowered_for_shards():
    attend = lambda *qkv: jax.nn.dot_product_attention(*qkv, is_causal=True, implementation="cudnn")
    step = jaxshard.parallelize(gradients(attend), mesh=mesh_of(4, 2), in_shardings=BOTH, out_shardings=BOTH)
    text = jax.jit(step).trace(*qkv()).lower(lowering_platforms=("cuda",)).as_text()
    calls = [line for line in text.splitlines() if "__cudnn$" in line]
    shapes = [re.findall(r"tensor<(\w+)xbf16>", call.rpartition(" : (")[2])[:2] for call in calls]
    assert shapes == [["1x16x2x16", "1x16x1x16"]] * 2
