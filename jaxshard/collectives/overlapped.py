"""The pairwise exchange and ring products, for a user's own `shard_map`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxshard.collectives.blocks import Passage, added, block_of, run_in_blocks, with_block
from jaxshard.collectives.checks import device_count, dimension
from jaxshard.collectives.rounds import AxisName
from jaxshard.errors import ShardingError
from jaxshard.units import is_whole_number


def pairwise_exchange(
    fn: Callable[[Any], Any],
    x: Any,
    axis_name: AxisName,
    split_dim: int,
    joined_dim: int,
    groups: int | None = None,
) -> Any:
    """`all_to_all`, `fn`, and the `all_to_all` back, in `groups` steps (default: one for each device).

    `fn` gets 1 / `groups` of `joined_dim` at a time, so it must treat that dimension as a batch, and keep
    its length. `x` and the result of `fn` may be pytrees.
    """
    name = "pairwise_exchange"
    devices, (shards, tree) = device_count(name, axis_name), jax.tree.flatten(x)
    groups = devices if groups is None else groups
    if not is_whole_number(groups) or groups < 1 or devices % groups or not shards:
        divisors = [count for count in range(1, devices + 1) if devices % count == 0]
        raise ShardingError(
            f"{name} got {len(shards)} arrays and groups={groups!r} for {devices} devices. "
            f"Give at least one array, and groups from {divisors}."
        )
    shards = list(map(jnp.asarray, shards))
    arrivals = [
        Passage(
            dimension(name, "split_dim", split_dim, x, devices), dimension(name, "joined_dim", joined_dim, x)
        )
        for x in shards
    ]
    trees = []

    def work(_: Any, number: Any, blocks: list[Any]) -> tuple[None, list[Any]]:
        results, structure = jax.tree.flatten(fn(jax.tree.unflatten(tree, blocks)))
        trees.append(structure)
        return None, [(result, way_back(result, blocks[0])) for result in results]

    def way_back(result: Any, block: Any) -> Passage:
        cut = dimension(name, "joined_dim", joined_dim, result)
        if result.shape[cut] != block.shape[joined_dim]:
            raise ShardingError(
                f"In {name}, fn turned a block of shape {block.shape} into {result.shape}. "
                f"It must keep the length of dimension {joined_dim}, and treat it as a batch."
            )
        return Passage(cut, dimension(name, "split_dim", split_dim, result))

    _, results = run_in_blocks(work, shards, arrivals, axis_name, groups)
    return jax.tree.unflatten(trees[-1], results)


def all_gather_matmul(x: Any, w: Any, axis_name: AxisName, dim: int = -2) -> jax.Array:
    """`all_gather(x, axis=dim, tiled=True) @ w`, round a ring. `w` is a matrix.

    With `dim=-1`, the summed dimension is gathered, and `w` has all of its rows.
    """
    name = "all_gather_matmul"
    x, devices = jnp.asarray(x), device_count(name, axis_name)
    dim = dimension(name, "dim", dim, x)
    is_summed = dim == x.ndim - 1
    w = _matrix(name, x, w, x.shape[-1] * (devices if is_summed else 1))

    def work(so_far: Any, number: Any, blocks: list[Any]) -> tuple[Any, list[Any]]:
        if is_summed:
            return added(so_far, blocks[0] @ block_of(w, number, devices, 0)), []
        return with_block(so_far, blocks[0] @ w, number, devices, dim), []

    product, _ = run_in_blocks(work, [x], [Passage(None, dim)], axis_name, devices)
    return product.astype(jnp.result_type(x, w))


def matmul_psum_scatter(x: Any, w: Any, axis_name: AxisName, dim: int = -2) -> jax.Array:
    """`psum_scatter(x @ w, scatter_dimension=dim, tiled=True)`, round a ring. `w` is a matrix."""
    name = "matmul_psum_scatter"
    x, devices = jnp.asarray(x), device_count(name, axis_name)
    dim = dimension(name, "dim", dim, x)
    w = _matrix(name, x, w, x.shape[-1])
    dimension(name, "dim", dim, jax.eval_shape(jnp.matmul, x, w), devices)

    def work(_: Any, number: Any, blocks: list[Any]) -> tuple[None, list[Any]]:
        if dim == x.ndim - 1:
            return None, [(x @ block_of(w, number, devices, 1), Passage(dim, None))]
        return None, [(block_of(x, number, devices, dim) @ w, Passage(dim, None))]

    return run_in_blocks(work, [], [], axis_name, devices)[1][0]


def _matrix(routine: str, x: jax.Array, w: Any, rows: int) -> jax.Array:
    if jnp.ndim(w) != 2 or len(w) != rows:
        raise ShardingError(
            f"{routine} got shards of shapes {x.shape} and {jnp.shape(w)}. Give a matrix of {rows} rows as w."
        )
    return jnp.asarray(w)
