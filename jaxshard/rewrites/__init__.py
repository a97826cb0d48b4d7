"""Changes to a program that keep its results and need no mesh.

A rewrite is a small function that gives an operation's replacement, or None. It is listed here, once.
"""

from collections.abc import Callable, Sequence

from jaxshard.ir.builder import Builder
from jaxshard.ir.program import Op, Program, Value
from jaxshard.rewrites.always.accumulate import accumulate_in_place
from jaxshard.rewrites.always.bands import add_bands
from jaxshard.rewrites.always.hints import add_hints
from jaxshard.rewrites.always.increments import add_in_place
from jaxshard.rewrites.always.indexing import counting_index, joined_paddings, spliced_slices, static_position
from jaxshard.rewrites.always.precision import widen_half_sums
from jaxshard.rewrites.always.products import swap_transposed_products
from jaxshard.rewrites.always.row_loops import loops_by_rows
from jaxshard.rewrites.always.stencils import share_halos, slice_of_padding
from jaxshard.rewrites.by_cost.aligned_stencils import align_stencils
from jaxshard.rewrites.by_cost.chains import stack_chains
from jaxshard.rewrites.by_cost.independent_trips import independent_trips
from jaxshard.rewrites.by_cost.one_hot import one_hot_as_lookups
from jaxshard.rewrites.by_cost.pools import product_at_the_rows
from jaxshard.rewrites.by_cost.recurrences import affine_carries
from jaxshard.rewrites.by_cost.separated_transforms import separate_transform
from jaxshard.rewrites.by_cost.spectra import halve_spectrum
from jaxshard.rewrites.rewriting import in_regions, rewrite, where_named
from jaxshard.rewrites.sparse import RowUpdate, update_by_rows

# Each operation is offered to these, in order.
PEEPHOLES = (
    accumulate_in_place,
    static_position,
    add_in_place,
    counting_index,
    spliced_slices,
    joined_paddings,
    slice_of_padding,
    widen_half_sums,
)
# Then these passes see the program and each of its regions.
PASSES = (loops_by_rows, share_halos, swap_transposed_products, add_hints)
# These pay on some meshes only. Each is applied for as long as the search then finds a faster plan.
ALTERNATIVES: dict[str, Callable[[Program], Program]] = {
    "independent trips": where_named(["scan"], independent_trips),
    "affine carries": where_named(["scan"], affine_carries),
    "aligned stencils": align_stencils,
    "one-hot lookups": one_hot_as_lookups,
    "products at the rows": where_named(["dot_general"], product_at_the_rows),
    "stacked chains": lambda program: in_regions(program, stack_chains),
    "half spectra": where_named(["real"], halve_spectrum),
    "separated transforms": where_named(["fft"], separate_transform),
}


def simplify(program: Program) -> tuple[Program, tuple[RowUpdate, ...]]:
    program, row_updates = update_by_rows(program)
    program = rewrite(program, _first_peephole)
    for change in PASSES:
        program = in_regions(program, change)
    return add_bands(program), row_updates


def _first_peephole(builder: Builder, op: Op) -> Sequence[Value] | None:
    for peephole in PEEPHOLES:
        if (results := peephole(builder, op)) is not None:
            return results
    return None
