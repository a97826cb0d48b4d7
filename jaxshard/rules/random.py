"""Random draws that are one device's to the bit."""

import math
from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshard import jax_internals
from jaxshard.ir.program import Op, Value
from jaxshard.ir.tracing import Bind
from jaxshard.ir.traits import Trait
from jaxshard.rules.elementwise import elementwise
from jaxshard.rules.rule import Rule, Work, all_whole, builtin, dims
from jaxshard.rules.site import Site

_FLOPS_A_DRAW = 100


def _is_threefry(keys: Value) -> bool:
    """Other generators draw a whole batch from its first key, so their batches cannot be split."""
    return str(keys.dtype) == "key<fry>"


def _by_key(op: Op, keys: Value, **options: Any) -> Rule:
    names = lambda values: [dims(value, range(keys.ndim, value.ndim)) for value in values]
    return Rule((names(op.inputs), names(op.outputs)), **options)


@builtin("random_wrap", "random_seed", traits=Trait.PURE | Trait.TOTAL)
def _make_keys(op: Op, **_: Any) -> Rule:
    return _by_key(op, op.outputs[0], work=Work.VIEW)


@builtin("random_unwrap", traits=Trait.PURE | Trait.TOTAL)
def _key_data(op: Op) -> Rule:
    return _by_key(op, op.inputs[0], work=Work.VIEW)


@builtin("random_fold_in", traits=Trait.PURE | Trait.TOTAL)
def _fold_in(op: Op, **_: Any) -> Rule:
    return elementwise(op, flops_each=_FLOPS_A_DRAW) if _is_threefry(op.inputs[0]) else all_whole(op)


@builtin("random_gamma", "random_poisson", traits=Trait.PURE)
def _rejection_sampler(op: Op, **params: Any) -> Rule:
    """Each element loops until a draw is accepted. Its draws follow from its position, as plain bits do."""
    (keys, parameter), bind = op.inputs, cast(Bind, op.apply)
    flops = 10 * _FLOPS_A_DRAW * parameter.size
    if not _is_threefry(keys):
        return all_whole(op, flops=flops)
    if not bind.partitionable_threefry or parameter.shape != op.outputs[0].shape:
        return _by_key(op, keys, even=range(keys.ndim), flops=flops)

    def run(site: Site, key: Any, x: Any) -> Sequence[Any]:
        x, rank = site.masked(1, x, site.split_dims(1), 1), x.ndim - keys.ndim  # on NaN the loop need not end
        if all(dim < keys.ndim for dim in site.split_dims(1)):
            return site.bind(key, x)
        with bind.settings():
            if op.name == "random_gamma":
                return [
                    jax_internals.gamma_by_keys(_keys(key, *_hashed(site, key, rank)), x, params["log_space"])
                ]
            counters = tuple(word[(0,) * keys.ndim] for word in _counters(site, rank))
            return [jax_internals.poisson_by_counters(key, x, params["dtype"], counters)]

    return Rule(([dims(keys), dims(parameter)], [dims(parameter)]), flops=flops, run=run)


@builtin("random_bits", "raw_bits", "random_split", traits=Trait.PURE | Trait.TOTAL)
def _hash_of_position(op: Op, *, shape: Sequence[int], **params: Any) -> Rule:
    """Partitionable Threefry hashes each element's row-major position, so a shard needs only its own."""
    (keys,), result = op.inputs, op.outputs[0]
    flops = _FLOPS_A_DRAW * result.size
    if not _is_threefry(keys):
        return all_whole(op, flops=flops)
    # One hash gives two words. Where an element needs more, JAX derives further keys.
    words_each = len(op.outputs) * max(result.dtype.itemsize // 4, 1)
    if not cast(Bind, op.apply).partitionable_threefry or words_each > 2 or params.get("order"):
        return _by_key(op, keys, flops=flops)

    def run(site: Site, key: Any) -> Sequence[Any]:
        if all(dim < keys.ndim for dim in site.split_dims(1)):
            return site.bind(key)
        high, low = _hashed(site, key, len(shape))
        if op.name == "random_split":
            return [_keys(key, high, low)]
        if result.dtype.itemsize == 8:
            return [high.astype(result.dtype) << 32 | low.astype(result.dtype)]
        return [word.astype(result.dtype) for word in ([high, low] if words_each == 2 else [high ^ low])]

    return Rule(([dims(keys)], [dims(result)] * len(op.outputs)), flops=flops, work=Work.FUSED, run=run)


def _hashed(site: Site, key: Any, rank: int) -> tuple[Any, Any]:
    """The two words that `key` gives for each element of the shard of value 1."""
    words, spread = (
        jax.random.key_data(key),
        lambda x: lax.broadcast_in_dim(x, site.local_shape(1), range(key.ndim)),
    )
    return _threefry(spread(words[..., 0]), spread(words[..., 1]), *_counters(site, rank))


def _keys(like: Any, high: Any, low: Any) -> Any:
    return jax.random.wrap_key_data(jnp.stack([high, low], -1), impl=jax.random.key_impl(like))


def _threefry(key0: Any, key1: Any, x0: Any, x1: Any) -> tuple[Any, Any]:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011). On CPU, JAX's primitive is an unfused loop."""
    keys = key0, key1, key0 ^ key1 ^ np.uint32(0x1BD11BDA)
    x0, x1 = x0 + key0, x1 + key1
    for turn in range(1, 6):
        for bits in (13, 15, 26, 6) if turn % 2 else (17, 29, 16, 24):
            x0 = x0 + x1
            x1 = x0 ^ (x1 << np.uint32(bits) | x1 >> np.uint32(32 - bits))
        x0, x1 = x0 + keys[turn % 3], x1 + keys[(turn + 1) % 3] + np.uint32(turn)
    return x0, x1


def _counters(site: Site, rank: int) -> tuple[Any, Any]:
    """The high and low words of each element's position among the last `rank` dimensions."""
    shape = site.shape(1)
    high = low = jnp.zeros(site.local_shape(1), np.uint32)
    for dim in range(len(shape) - rank, len(shape)):
        index = site.positions(1, dim).astype(np.uint32)
        stride_high, stride_low = map(np.uint32, divmod(math.prod(shape[dim + 1 :]), 2**32))
        term = index * stride_low
        low = low + term
        if math.prod(shape[-rank:]) > 2**32:
            carried = lax.mulhi(index, jnp.full_like(index, stride_low)) + (low < term).astype(np.uint32)
            high = high + index * stride_high + carried
    return high, low


@builtin("rng_bit_generator", traits=Trait.PURE | Trait.TOTAL)
def _one_stream(op: Op, **_: Any) -> Rule:
    return all_whole(op, flops=_FLOPS_A_DRAW * op.outputs[-1].size)
