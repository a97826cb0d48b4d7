"""Kernels made by `plgpu.kernel` split along the axes that only pick rows."""

import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src.pallas.mpmd import mpmd_map_p
from jax._src.state.discharge import discharge_state
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas.ops.gpu import attention_mgpu
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import mlir
from jax.sharding import PartitionSpec as P
from support import mesh_of, normal, split_like_one_device

import jaxshard

X, Y = normal(0, 8, 128), normal(1, 4, 128)


def stand_in(*operands, meshes, jaxprs, out_avals, **_):
    """On CPU, every step of the grid writes into zeros of its own, and the results are added."""

    refs, (scope,) = jaxprs[0].invars, jaxprs[0].eqns

    def step():
        arrays = dict(zip(refs, [*operands, *(jnp.zeros(aval.shape, aval.dtype) for aval in out_avals)]))
        body = discharge_state(scope.params["jaxpr"].with_consts([]), strip_memory_space=True)
        arrays.update(zip(scope.invars, jaxpr_as_fun(body)(*map(arrays.get, scope.invars))))
        return list(arrays.values())[len(operands) :]

    for name, size in meshes[0].shape.items():
        step = jax.vmap(step, axis_name=name, axis_size=size)
    return [parts.sum(range(len(meshes[0].shape))) for parts in step()]


mlir.register_lowering(mpmd_map_p, mlir.lower_fun(stand_in), platform="cpu")


def over_rows(row_of):
    def kernel(x, y, out):
        i = lax.axis_index("rows")

        @pl.loop(0, 2)
        def _(_):
            out[i] = row_of(i, x, y)

    return lambda x, y: plgpu.kernel(
        kernel, out_type=jax.ShapeDtypeStruct(X.shape, X.dtype), grid=(8,), grid_names=("rows",)
    )(x, y)


def test_rows_split_with_their_groups_and_under_vmap():
    fn = over_rows(lambda i, x, y: x[i] * y[lax.div(i, 2)])
    pins = {"in_shardings": P("x"), "out_shardings": P("x")}
    assert not split_like_one_device(fn, X, Y, mesh=mesh_of(4), strict=True, **pins).collectives
    pins, args = dict.fromkeys(pins, P("x", "y")), (normal(0, 2, 8, 128), normal(1, 2, 4, 128))
    assert not split_like_one_device(jax.vmap(fn), *args, mesh=mesh_of(2, 4), strict=True, **pins).collectives


@pytest.mark.parametrize(
    "row_of",
    [
        lambda i, x, y: x[i] + i.astype(np.float32),
        lambda i, x, y: x[i] + x[0],
        lambda i, x, y: x[7 - i],
        lambda i, x, y: x.at[4:][lax.div(i, 2)],
        lambda i, x, y: x[lax.div(i, 2)],
        lambda i, x, y: x[i] + x[...].sum(0),
    ],
)
def test_any_other_use_keeps_it_whole(row_of):
    plan = split_like_one_device(over_rows(row_of), X, Y, mesh=mesh_of(4), in_shardings=P("x"))
    assert [each.name for each in plan.fallbacks] == ["mpmd_map"]


def test_flash_attention_is_lowered_for_shards(monkeypatch):
    versions = types.SimpleNamespace(cuda_runtime_get_version=lambda: 13000)
    monkeypatch.setattr(attention_mgpu, "cuda_versions", versions)
    blocks = dict.fromkeys(["block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq"], 64)
    config = attention_mgpu.TuningConfig(64, 64, 2, **blocks)
    gradients = jax.grad(lambda *qkv: attention_mgpu.attention(*qkv, config).astype(float).sum(), (0, 1, 2))
    pins = dict.fromkeys(["in_shardings", "out_shardings"], P("x", None, "y"))
    mesh = mesh_of(2, 4).abstract_mesh
    step = jaxshard.parallelize(gradients, mesh=mesh, hardware="h100", strict=True, **pins)
    args = [jax.ShapeDtypeStruct((4, 256, heads, 64), jnp.float16) for heads in (16, 8, 8)]
    assert not step.plan(*args).collectives
    calls = [line for line in step.lower(*args).as_text().splitlines() if "@mosaic_gpu" in line]
    shapes = [re.findall(r"tensor<(\w+)xf16>", call.rpartition(" : (")[2])[:2] for call in calls]
    assert shapes == [["2x256x4x64", "2x256x2x64"]] * 3
