"""Rewrites that need no mesh."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from jaxshard.builder import Builder
from jaxshard.program import Op, Program, Value
from jaxshard.simplify.accumulate import accumulate_in_place
from jaxshard.simplify.chains import stack_chains
from jaxshard.simplify.fourier import separate_transform
from jaxshard.simplify.frames import align_stencils
from jaxshard.simplify.hints import add_hints
from jaxshard.simplify.increments import add_in_place
from jaxshard.simplify.indexing import counting_index, spliced_slices, static_position
from jaxshard.simplify.loops import independent_trips
from jaxshard.simplify.one_hot import one_hot_as_lookups
from jaxshard.simplify.precision import widen_half_sums
from jaxshard.simplify.products import swap_transposed_products
from jaxshard.simplify.rewriting import in_regions, rewrite, where_named
from jaxshard.simplify.sparse import RowUpdate, update_by_rows
from jaxshard.simplify.spectra import halve_spectrum
from jaxshard.simplify.stencils import share_halos, slice_of_padding

# A saved plan names the rewrites that it took, and replays only on the same operations. So what `simplify`
# and these names give must not change: a new rewrite joins under a new name.
# The pipeline takes each of these wherever it applies.
IMPROVEMENTS: dict[str, Callable[[Program], Program]] = {
    "additions in place": where_named(["scatter"], add_in_place),
}
# These pay on some meshes only. The pipeline keeps each if the search then finds a faster plan.
ALTERNATIVES: dict[str, Callable[[Program], Program]] = {
    "independent trips": where_named(["scan"], independent_trips),
    "aligned stencils": align_stencils,
    "one-hot lookups": one_hot_as_lookups,
    "stacked chains": lambda program: in_regions(program, stack_chains),
    "half spectra": where_named(["real"], halve_spectrum),
    "separated transforms": where_named(["fft"], separate_transform),
    "transforms separated again": where_named(["fft"], separate_transform),
}
REWRITES = IMPROVEMENTS | ALTERNATIVES


def simplify(program: Program) -> tuple[Program, tuple[RowUpdate, ...]]:
    program, row_updates = update_by_rows(program)
    program = in_regions(rewrite(program, _local_rewrites), share_halos)
    return in_regions(in_regions(program, swap_transposed_products), add_hints), row_updates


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
