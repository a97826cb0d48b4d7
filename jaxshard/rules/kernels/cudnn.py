"""cuDNN's fused attention, forward and backward. It splits by batch and by key head.

Each key head goes with the query heads that read it. An operand that a call does not use is an empty array.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxshard.collectives.exact import exact_pmax
from jaxshard.ir.layout import Axes
from jaxshard.ir.program import Op, Value
from jaxshard.ir.traits import NO_TRAITS, Trait
from jaxshard.rules.rule import Factors, Rule, builtin, can_be_pending
from jaxshard.rules.site import Site

_BOTH = ("batch", "heads")
# By JAX's number for the layout: BTNH, then BNTH.
_QKV: tuple[Factors, Factors] = (("batch", None, "heads", None), ("batch", "heads", None, None))
_BIAS: Factors = ("batch", "heads", None, None)
_LOG_SUM_EXP: Factors = ("batch", "heads", None)


def _traits(op: Op) -> Trait:
    return NO_TRAITS if op.params["dropout_rate"] else Trait.PURE


@builtin("dot_product_attention_fwd_wrapper", "dot_product_attention_bwd_wrapper", traits=_traits)
def _attention(op: Op, *, layout: int, mask_type: Any, **params: Any) -> Rule | None:
    # Dropout's random numbers, and a function of the scores, may depend on the position in the whole call.
    if params["dropout_rate"] or params["score_mod"] is not None:
        return None
    query, key, _, bias, *lengths_and_offsets, key_pages, value_pages = op.inputs[:10]
    qkv, is_backward = _QKV[layout], "bwd" in op.name
    operands = [qkv, qkv, qkv, _BIAS if bias.size else _unnamed(bias)]
    operands += [["batch", *_unnamed(v)[1:]] if v.size else _unnamed(v) for v in lengths_and_offsets]
    operands += [_unnamed(key_pages), _unnamed(value_pages), *[_LOG_SUM_EXP, qkv, qkv] * is_backward]
    results = ([qkv, qkv, qkv, _BIAS] if is_backward else [qkv, _LOG_SUM_EXP])[: len(op.outputs)]

    whole = set()
    # A page may lie anywhere in the pool. The log-sum-exp of packed rows is numbered by segment, not by row.
    is_packed = lengths_and_offsets[-1].size > 0
    if key_pages.size or (is_packed and len(results) > 1):
        whole.add("batch")
    if mask_type.name == "ALIBI":  # its slopes follow from the number of heads
        whole.add("heads")
    if len(whole) == len(_BOTH):
        return None

    keys = key.shape[2 if layout else 1] * (key_pages.shape[2] if key_pages.size else 1)
    seen = min(keys / 2 if "CAUSAL" in mask_type.name else keys, params["sliding_window_length"] or keys)
    shared: dict[str, Any] = {"whole": whole, "even": _BOTH, "flops": _flops(op, seen, is_backward)}
    # A bias, or a lone key head, that the devices share gets a part of its gradient from each.
    if all(map(can_be_pending, op.outputs)):
        return Rule((operands, results), summed=_BOTH, **shared)
    total = lambda part, axes: lax.psum(part.astype(jnp.float32), axes).astype(query.dtype)
    return Rule((operands, results), **shared, **_merging(op, results, total))


@builtin("dot_product_attention_fp8_fwd_wrapper", "dot_product_attention_fp8_bwd_wrapper", traits=Trait.PURE)
def _fp8_attention(op: Op, *, layout: int, use_causal_mask: bool, **_: Any) -> Rule:
    """It also takes scales, and gives the largest magnitudes that it saw."""
    qkv, key, is_backward = _QKV[layout], op.inputs[1], "bwd" in op.name
    arrays = [*[qkv] * 5, _LOG_SUM_EXP] if is_backward else [qkv] * 3
    operands = [*arrays, *map(_unnamed, op.inputs[len(arrays) :])]
    largest = [None] * 4
    results = [*[qkv] * 3, *[largest] * 4] if is_backward else [qkv, largest, largest, _LOG_SUM_EXP]
    results = results[: len(op.outputs)]
    has_one_key_head = key.shape[qkv.index("heads")] == 1
    return Rule(
        (operands, results),
        whole=["heads"] * (is_backward and has_one_key_head),  # rounded parts of its gradient do not add up
        even=_BOTH,
        flops=_flops(op, key.shape[2 if layout else 1] / (1 + use_causal_mask), is_backward),
        **_merging(op, results, exact_pmax),
    )


def _unnamed(value: Value) -> Factors:
    return [None] * value.ndim


def _flops(op: Op, keys_seen: float, is_backward: bool) -> float:
    """The forward pass takes two products. The backward pass repeats the first, and takes four more."""
    query, _, value = op.inputs[:3]
    key_width, value_width = query.shape[-1], value.shape[-1]
    widths = 3 * key_width + 2 * value_width if is_backward else key_width + value_width
    return 2 * query.size / key_width * keys_seen * widths


def _merging(op: Op, results: Sequence[Factors], merge: Callable[[Any, Axes], Any]) -> dict[str, Any]:
    """The options of a rule that merges each result over the axes that split the queries and not it."""

    def run(site: Site, *shards: Any) -> list[Any]:
        layouts, split = site.layouts[len(shards) :], site.layouts[0].split_axes
        lacking = [tuple(axis for axis in split if axis not in layout.split_axes) for layout in layouts]
        return [merge(part, axes) if axes else part for part, axes in zip(site.bind(*shards), lacking)]

    def is_lacking(name: Hashable) -> bool:
        return any(
            name not in names or v.shape[names.index(name)] == 1 for names, v in zip(results, op.outputs)
        )

    return {"run": run, "exchanged": list(filter(is_lacking, _BOTH))}
