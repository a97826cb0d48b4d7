"""Finds the axes of a Pallas grid along which a kernel splits.

An axis splits if it walks in order through the blocks of one dimension of every result, and if no step needs
what a step on another device left behind. Both are shown by computing, for all steps at once, the integers
that follow from the position in the grid.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend import core

from jaxshard import jax_internals
from jaxshard.rules.kernels.jaxprs import equations
from jaxshard.rules.kernels.steps import Carried, follow

# These keep a state of their own from one step to the next, or share it with other kernels.
_STATEFUL = {"prng_seed", "prng_random_bits", "get_global", "get_barrier_semaphore"}


class Walk(NamedTuple):
    """Step `i` along a grid axis takes block `i // group` of a dimension."""

    dim: int
    group: int


def is_self_contained(kernel: core.Jaxpr) -> bool:
    """Whether it touches nothing but its own references."""
    only_references = all(isinstance(effect, jax_internals.RefEffect) for effect in kernel.effects)
    return only_references and not keeps_state(kernel)


def keeps_state(kernel: core.Jaxpr) -> bool:
    return any(eqn.primitive.name in _STATEFUL for eqn in equations(kernel))


class KernelGrid:
    """`walks[axis]` has a `Walk`, or None, for each operand and result that comes in blocks."""

    def __init__(self, params: Mapping[str, Any]) -> None:
        self.kernel, self.mapping = params["jaxpr"], params["grid_mapping"]
        self.aliases = params["input_output_aliases"]
        self.sizes = [size if isinstance(size, int) else None for size in self.mapping.grid]
        # `program_id` does not count the axes that `vmap` added.
        self.own_axes = [axis for axis in range(len(self.sizes)) if axis not in self.mapping.vmapped_dims]
        self.shape = tuple(size or 1 for size in self.sizes)
        positions = np.indices(self.shape, np.int32, sparse=True)
        self.ids = [ids if size else None for ids, size in zip(positions, self.sizes)]
        found = [self._walks_of(block) for block in self.mapping.block_mappings]
        walks = {axis: [each.get(axis) for each in found] for axis in range(len(self.sizes))}
        self.walks = {axis: each for axis, each in walks.items() if self._separates(axis, each)}

    def part_counts(self, axis: int) -> list[int]:
        """The numbers of devices that `axis` can split over."""
        groups = math.lcm(*(walk.group for walk in self.walks[axis] if walk))
        units = self.shape[axis] // groups
        counts = [count for count in range(2, units + 1) if units % count == 0]
        if axis in self.mapping.vmapped_dims or not self.mapping.num_scratch_operands:
            return counts
        if not all(self.sizes[own] for own in self.own_axes):
            return []
        owners = lambda count: self.ids[axis] // (self.shape[axis] // count)
        return [count for count in counts if self._carried.stays_with(owners(count))]

    @functools.cached_property
    def _carried(self) -> Carried:
        scratch = self.kernel.invars[self.mapping.slice_scratch_ops]
        return Carried(self.kernel, scratch, [self.ids[axis] for axis in self.own_axes])

    def _walks_of(self, block: Any) -> dict[int, Walk]:
        kinds = [type(size).__name__ for size in block.block_shape]
        if not {"Blocked", "Squeezed", "Element"}.issuperset(kinds):
            return {}
        walks: dict[int, Walk] = {}
        for dim, index in enumerate(follow(block.index_map_jaxpr, self.ids)):
            spec, length = block.block_shape[dim], block.array_aval.shape[dim]
            rows = getattr(spec, "block_size", 1)
            axes = [axis for axis, size in enumerate(np.shape(index)) if size > 1]
            if len(axes) != 1 or length % rows or length <= rows or any(getattr(spec, "padding", ())):
                continue
            steps = self.shape[axes[0]]
            group, left_over = divmod(steps, length // rows)
            starts = np.ravel(index) * (1 if kinds[dim] == "Element" else rows)
            if not left_over and np.array_equal(starts, np.arange(steps) // group * rows):
                walks.setdefault(axes[0], Walk(dim, group))
        return walks

    def _separates(self, axis: int, walks: Sequence[Walk | None]) -> bool:
        """Whether the devices along `axis` would each write only what they alone hold."""
        tables, inputs = self.mapping.num_index_operands, self.mapping.num_inputs
        by_reference = [*[None] * tables, *walks]
        results = walks[inputs:]
        written = {e.input for e in self.kernel.effects if not isinstance(e, jax_internals.ReadEffect)}
        return (
            bool(results)
            and all(results)
            and all(walk or ref not in written for ref, walk in zip(self.kernel.invars, by_reference))
            and all((walk := by_reference[i]) and walk == results[j] for i, j in self.aliases)
            and not self._is_read_out_of_reach(axis)
        )

    def _is_read_out_of_reach(self, axis: int) -> bool:
        """Only a `program_id` at the top level of the kernel can be given the global position."""
        maps = [block.index_map_jaxpr for block in self.mapping.block_mappings]
        nested = [eqn for inner in (*maps, *core.subjaxprs(self.kernel)) for eqn in equations(inner)]
        ids = [self.own_axes[eqn.params["axis"]] for eqn in nested if eqn.primitive.name == "program_id"]
        return axis in ids or any(eqn.primitive.name == "axis_index" for eqn in nested)
