"""Rewrites that need no mesh."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from jaxshard.builder import Builder
from jaxshard.program import Op, Program, Value
from jaxshard.simplify.accumulate import accumulate_in_place
from jaxshard.simplify.chains import stack_chains
from jaxshard.simplify.fourier import separate_transform
from jaxshard.simplify.indexing import counting_index, share_halos, spliced_slices, static_position
from jaxshard.simplify.loops import independent_trips
from jaxshard.simplify.precision import widen_half_sums
from jaxshard.simplify.products import swap_transposed_products
from jaxshard.simplify.rewriting import in_regions, rewrite, where_named
from jaxshard.simplify.sparse import RowUpdate, update_by_rows
from jaxshard.simplify.stencils import slice_of_padding

# Rewrites that pay on some meshes only. The pipeline keeps each if the search then finds a faster plan.
ALTERNATIVES: dict[str, Callable[[Program], Program]] = {
    "independent trips": where_named("scan", independent_trips),
    "stacked chains": lambda program: in_regions(program, stack_chains),
    "separated transforms": where_named("fft", separate_transform),
    "transforms separated again": where_named("fft", separate_transform),
}


def simplify(program: Program) -> tuple[Program, tuple[RowUpdate, ...]]:
    program, row_updates = update_by_rows(program)
    program = share_halos(rewrite(program, _local_rewrites))
    return in_regions(program, swap_transposed_products), row_updates


def _local_rewrites(builder: Builder, op: Op) -> Sequence[Value] | None:
    for replacement in (
        accumulate_in_place,
        static_position,
        counting_index,
        spliced_slices,
        slice_of_padding,
        widen_half_sums,
    ):
        if (results := replacement(builder, op)) is not None:
            return results
    return None
