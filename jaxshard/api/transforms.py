"""`grad` and `vmap` outside the decorator: transform the single-device function, then parallelize that.

Differentiating the split program instead would lose custom derivatives, which tracing has inlined.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_batching import custom_vmap

Flat = Callable[..., Sequence[Any]]


def transformable(alone: Flat, split: Flat, parallelize: Callable[[Callable[..., Any]], Any]) -> Flat:
    """`split`, with the derivative and the batching of `alone`, which computes the same on one device."""
    batchable = custom_vmap(lambda *arrays: split(*arrays))

    @batchable.def_vmap
    def batched(size: int, is_batched: Sequence[bool], *arrays: Any) -> tuple[Any, Any]:
        results = parallelize(jax.vmap(alone, [0 if flag else None for flag in is_batched], axis_size=size))(
            *arrays
        )
        return results, [True] * len(results)

    differentiable = jax.custom_vjp(lambda *arrays: batchable(*arrays))

    def forward(*arrays: Any) -> tuple[Any, Any]:
        return parallelize(lambda *xs: jax.vjp(alone, *xs))(*arrays)

    def backward(pullback: Any, cotangents: Sequence[Any]) -> Any:
        # Integer arrays have cotangents of a dtype, float0, that no program can take or give.
        is_real = lambda x: x.dtype != jax.dtypes.float0

        def pull(pullback: Any, real: list[Any]) -> Any:
            (*found,) = pullback([given if r is None else r for given, r in zip(cotangents, real)])
            return tuple(x if is_real(x) else None for x in found)

        return parallelize(pull)(pullback, [x if is_real(x) else None for x in cotangents])

    differentiable.defvjp(forward, backward)
    return differentiable
