"""Attention over a split sequence, with keys and values passed round a ring."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxshard.collectives.blocks import Passage, run_in_blocks
from jaxshard.collectives.checks import device_count
from jaxshard.collectives.rounds import AxisName, axes_of
from jaxshard.errors import ShardingError


def ring_attention(
    query: Any, key: Any, value: Any, axis_name: AxisName, *, is_causal: bool = False, scale: Any = None
) -> jax.Array:
    """`jax.nn.dot_product_attention` on shards `[..., sequence, heads, features]` split along the sequence.

    Keys and values may have fewer heads, each serving a group of query heads. A running softmax keeps one
    block of scores at a time, and the backward pass computes them again.
    """
    devices = device_count("ring_attention", axis_name)
    query, key, value = map(jnp.asarray, (query, key, value))
    _check(query, key, value)
    *batch, rows, heads, features = query.shape
    columns, key_heads = key.shape[-3:-1]
    wide = jnp.promote_types(query.dtype, jnp.float32)
    scale = features**-0.5 if scale is None else scale
    grouped = query.reshape(*batch, rows, key_heads, heads // key_heads, features)
    positions = lax.axis_index(axes_of(axis_name)) * rows + jnp.arange(rows)

    @jax.checkpoint
    def attend(so_far: Any, number: Any, blocks: list[Any]) -> tuple[Any, list[Any]]:
        keys, values = blocks
        scores = jnp.einsum("...qhgd,...khd->...qhgk", grouped, keys, preferred_element_type=wide) * scale
        if is_causal:
            is_seen = positions[:, None, None, None] >= number * columns + jnp.arange(columns)
            scores = jnp.where(is_seen, scores, -jnp.inf)
        # A finite floor, so that a row which has seen no key yet has weights of zero, not NaN.
        old_peak, total, output = so_far or (jnp.finfo(wide).min, 0, 0)
        peak = lax.stop_gradient(jnp.maximum(old_peak, scores.max(-1, keepdims=True)))
        weights, fade = jnp.exp(scores - peak), jnp.exp(old_peak - peak)
        mixed = jnp.einsum(
            "...qhgk,...khd->...qhgd", weights.astype(values.dtype), values, preferred_element_type=wide
        )
        return (peak, total * fade + weights.sum(-1, keepdims=True), output * fade + mixed), []

    ring = [Passage(None, key.ndim - 3)] * 2
    (_, total, output), _ = run_in_blocks(attend, [key, value], ring, axis_name, devices)
    return (output / total).reshape(*batch, rows, heads, value.shape[-1]).astype(query.dtype)


def _check(query: jax.Array, key: jax.Array, value: jax.Array) -> None:
    if not (
        query.ndim == key.ndim >= 3
        and key.size
        and key.shape[:-1] == value.shape[:-1]
        and (query.shape[:-3], query.shape[-1]) == (key.shape[:-3], key.shape[-1])
        and query.shape[-2] % key.shape[-2] == 0
        and all(jnp.issubdtype(x.dtype, jnp.floating) for x in (query, key, value))
    ):
        shards = ", ".join(f"{x.dtype}{list(x.shape)}" for x in (query, key, value))
        raise ShardingError(
            f"ring_attention got the shards {shards}. Give floats of shape [..., sequence, heads, features], "
            "with keys as wide as queries, a value for each key, and key heads that divide the query heads."
        )
