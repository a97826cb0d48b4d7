"""Linear algebra and Fourier transforms."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxshard.ir.layout import WHOLE
from jaxshard.ir.program import Op
from jaxshard.ir.traits import Trait
from jaxshard.rules.rule import Rule, Way, builtin, dims
from jaxshard.rules.site import Site

_SLOWER_THAN_A_PRODUCT = 10


def _batched(op: Op, core: int = 2, **options: Any) -> Rule:
    """Splits the dimensions that come before the last `core` of the first operand."""
    first = op.inputs[0]
    names = lambda values: [dims(value, range(first.ndim - core, value.ndim)) for value in values]
    flops = _SLOWER_THAN_A_PRODUCT * first.size * (min(first.shape[-2:]) if core == 2 else 1)
    return Rule((names(op.inputs), names(op.outputs)), flops=flops, **options)


@builtin(
    *("cholesky", "cholesky_update", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product"),
    *("lu", "ormqr", "schur", "symmetric_product", "tridiagonal"),
    traits=Trait.PLAIN | Trait.FACTORIZES,
)
def _factorization(op: Op, **_: Any) -> Rule:
    return _batched(op)


@builtin("lu_pivots_to_permutation", "tridiagonal_solve", traits=Trait.PLAIN)
def _on_vectors(op: Op, **_: Any) -> Rule:
    return _batched(op, core=1)


@builtin("triangular_solve", traits=Trait.PLAIN | Trait.FACTORIZES)
def _triangular_solve(op: Op, *, left_side: bool, **_: Any) -> Rule:
    sides = "..._n" if left_side else "...n_"
    return Rule(f"...__,{sides}->{sides}", flops=2 * op.inputs[0].shape[-1] * op.outputs[0].size)


@builtin("qr", "svd", traits=Trait.PLAIN | Trait.FACTORIZES)
def _tall_factorization(op: Op, *, full_matrices: bool, **params: Any) -> Rule:
    """A tall matrix splits by rows, for a thin QR, or for an SVD whose signs cannot be seen.

    Each device reduces its rows to a triangle, and all factorize the stacked triangles. The matrix's
    first rows are stacked on top as they are: Householder's pivots, and so one device's signs in a QR,
    stay. The signs of singular vectors also depend on rounding.
    """
    (value,) = op.inputs
    along, (height, width) = value.ndim - 2, value.shape[-2:]
    is_qr = op.name == "qr"
    has_q, q_at = is_qr or params["compute_uv"], 0 if is_qr else 1
    if has_q and (full_matrices or (params["pivoting"] if is_qr else not params.get("any_signs"))):
        return _batched(op)

    def run(site: Site, x: Any) -> Sequence[Any]:
        if not (axes := site.axes(0, along)):
            return site.bind(x)
        x, is_first = site.masked(0, x, [along]), lax.axis_index(axes) == 0
        stacked = lambda block: lax.all_gather(block, axes, axis=along, tiled=True)
        if not has_q:
            return site.bind(stacked(lax.linalg.qr(x, full_matrices=False)[1]))
        is_top = site.positions(0, along) < width
        local_q, triangle = lax.linalg.qr(jnp.where(is_top, 0, x), full_matrices=False)
        top = lax.psum(jnp.where(is_first, x[..., :width, :], 0), axes)
        factors = list(site.bind(jnp.concatenate([top, stacked(triangle)], along)))
        q = factors[q_at]
        block = lax.dynamic_slice_in_dim(q, (lax.axis_index(axes) + 1) * width, width, along)
        rows = jnp.matmul(local_q, block, precision=lax.Precision.HIGHEST)
        factors[q_at] = rows.at[..., :width, :].set(
            jnp.where(is_first, q[..., :width, :], rows[..., :width, :])
        )
        return factors

    results = [along if has_q and i == q_at else WHOLE for i in range(len(op.outputs))]
    return _batched(
        op,
        others=[Way((along, *results), "rows", exchanges=True)],
        fits={"rows": lambda parts: height >= 2 * width * parts},
        run=run,
    )


@builtin("fft", traits=Trait.PLAIN)
def _fft(op: Op, *, fft_lengths: Sequence[int], **_: Any) -> Rule:
    (value,) = op.inputs
    names = dims(value, range(value.ndim - len(fft_lengths), value.ndim))
    size = min(value.size, op.outputs[0].size)  # of the spectrum, of which a real signal has half
    return Rule(([names], [names]), flops=10 * size * math.log2(max(math.prod(fft_lengths), 2)))
