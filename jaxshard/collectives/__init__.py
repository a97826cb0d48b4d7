"""Exchanges between devices, for use inside any `shard_map`.

All are differentiable. `axis_name` is one mesh axis or a tuple, and ranks are as `lax.axis_index` gives them.
"""

from jaxshard.collectives.attention import ring_attention
from jaxshard.collectives.neighbours import neighbour_exchange
from jaxshard.collectives.overlapped import all_gather_matmul, matmul_psum_scatter, pairwise_exchange
from jaxshard.collectives.ragged import ragged_all_to_all
from jaxshard.collectives.resharding import all_to_all, reshard

__all__ = [
    "all_gather_matmul",
    "all_to_all",
    "matmul_psum_scatter",
    "neighbour_exchange",
    "pairwise_exchange",
    "ragged_all_to_all",
    "reshard",
    "ring_attention",
]
