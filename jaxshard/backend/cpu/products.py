"""Spares a matrix product the transpose of a large operand, or keeps that out of fused loops.

A transpose on its own runs as a blocked library routine. Fused with elementwise work it becomes a loop that
misses the cache on every element.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxshard.ir.program import Op
from jaxshard.rewrites.always.products import swapped_params, swapping

_SMALL = 1 << 14  # bytes: these fit the nearest cache


def multiply(op: Op, *operands: Any, **params: Any) -> Sequence[Any]:
    """The other way round, a product may transpose a small operand and result instead of a large operand."""
    (summed, batch), order = params["dimension_numbers"], swapping(op)

    def copied(i: int, is_left: bool) -> int:
        """The compiler wants (batch, free, summed) on the left, and (batch, summed, free) on the right."""
        free = [dim for dim in range(operands[i].ndim) if dim not in (*summed[i], *batch[i])]
        return _copied_bytes(
            operands[i], (*batch[i], *((*free, *summed[i]) if is_left else (*summed[i], *free)))
        )

    plain, turned = (copied(0, True), copied(1, False)), (copied(0, False), copied(1, True))
    if order is not None and 2 * sum(turned) < sum(plain):
        (result,) = jax.eval_shape(lambda *xs: op.apply(*xs, **params), *operands)
        if 2 * (sum(turned) + (back := _copied_bytes(result, order))) < sum(plain):
            left, right = map(_apart, operands, turned)
            (product,) = op.apply(right, left, **{**params, **swapped_params(op)})
            return [_apart(jnp.moveaxis(product, range(product.ndim), order), back)]
    return op.apply(*map(_apart, operands, plain), **params)


def _apart(x: Any, is_wanted: object) -> Any:
    return lax.optimization_barrier(x) if is_wanted else x


def _copied_bytes(x: Any, order: Sequence[int]) -> int:
    """Nothing, unless this order of dimensions changes the innermost one of a large array."""
    long, nbytes = [dim for dim in order if x.shape[dim] > 1], x.size * x.dtype.itemsize
    is_float = jnp.issubdtype(x.dtype, jnp.floating)  # complex ones measured slower apart
    return nbytes if is_float and nbytes > _SMALL and long[-1] != max(long) else 0
