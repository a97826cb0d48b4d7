"""Takes the same kind of hop for several small arrays in one collective."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxshard.collectives.hops import summed
from jaxshard.collectives.rounds import resized
from jaxshard.collectives.routes import Hop
from jaxshard.ir.program import Shape


def take_hops(
    shards: Sequence[Any], hops: Sequence[Hop], shapes: Sequence[Shape], split: Callable[..., Sequence[Any]]
) -> list[Any]:
    """`shapes` are those of the resulting shards. `split` is `lax.split`, or does the same."""
    hop, cut = hops[0], list(map(_blocks, shards, hops, shapes))
    packed = jnp.concatenate([x.reshape(len(x), -1) for x in cut], 1)
    match hop.kind:
        case "all_to_all":
            moved = lax.all_to_all(packed, hop.axes, 0, 0, tiled=True)
        case "all_gather":
            moved = lax.all_gather(packed, hop.axes, tiled=True)
        case _:
            moved = summed(packed, hop, 0 if hop.kind == "psum_scatter" else None)
    pieces = split(moved, [math.prod(x.shape[1:]) for x in cut], 1)
    return list(
        map(_joined, [piece.reshape(-1, *x.shape[1:]) for piece, x in zip(pieces, cut)], hops, shapes)
    )


def _blocks(x: Any, hop: Hop, shape: Shape) -> Any:
    """[1 or devices, ...]: what goes to all devices, or to each."""
    if hop.kind not in ("psum_scatter", "all_to_all"):
        return x[None]
    dim, parts = hop.split_dim, lax.axis_size(hop.axes)
    padded = resized(x, shape[dim] * parts, dim)
    return jnp.moveaxis(padded.reshape(*x.shape[:dim], parts, shape[dim], *x.shape[dim + 1 :]), dim, 0)


def _joined(x: Any, hop: Hop, shape: Shape) -> Any:
    if hop.kind not in ("all_gather", "all_to_all"):
        return x[0]
    dim = hop.joined_dim
    return resized(lax.collapse(jnp.moveaxis(x, 0, dim), dim, dim + 2), shape[dim], dim)
