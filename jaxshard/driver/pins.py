"""The layouts that the caller fixes: pins, and the layouts in which arguments arrive."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxshard.driver.meshes import same_places
from jaxshard.errors import ShardingError
from jaxshard.ir.layout import WHOLE, Grid, Layout, spec_axes
from jaxshard.ir.program import Value


def each_pin(option: str, pins: Any) -> list[Any]:
    found = jax.tree.leaves(pins)
    for pin in found:
        if not isinstance(pin, PartitionSpec | NamedSharding):
            raise ShardingError(f"{option} holds {pin!r}. A pin is a PartitionSpec, a NamedSharding or None.")
        spec: Any = getattr(pin, "spec", pin)
        if spec.unreduced or spec.reduced:
            raise ShardingError(f"{option} holds {pin!r}. Drop its reduced or unreduced axes.")
    return found


def pinned_layouts(
    pins: Sequence[Any], values: Sequence[Value], paths: Sequence[str], mesh: Any
) -> dict[int, Layout]:
    return {i: _layout(*case, mesh) for i, case in enumerate(zip(pins, values, paths)) if case[0] is not None}


def _layout(pin: Any, value: Value, path: str, mesh: Any) -> Layout:
    spec, grid = getattr(pin, "spec", pin), Grid.of(mesh)
    axes = [axis for entry in spec for axis in spec_axes(entry)]
    if isinstance(pin, NamedSharding) and not same_places(pin.mesh, mesh):
        raise ShardingError(
            f"{path} is pinned on the mesh {dict(pin.mesh.shape)}, but the plan's, {dict(mesh.shape)}, has "
            "other axes, other devices or another order. Use one mesh for `mesh` and for every pin."
        )
    if unknown := [axis for axis in axes if axis not in mesh.shape]:
        raise ShardingError(
            f"{path} is pinned to {spec}, but the mesh has no axis {unknown[0]!r}. "
            f"Use one of {list(mesh.shape)}."
        )
    if len(spec) > value.ndim:
        raise ShardingError(
            f"{path} is {value}, of rank {value.ndim}, but its pin {spec} has {len(spec)} entries. "
            "Shorten the pin, or give this leaf one of its own."
        )
    if len(set(axes)) < len(axes) or PartitionSpec.UNCONSTRAINED in tuple(spec):
        raise ShardingError(
            f"{path} is pinned to {spec}. Name each mesh axis at most once, and use None for the rest."
        )
    layout = Layout.from_spec(spec, value.ndim, grid)
    for dim, (size, parts) in enumerate(zip(value.shape, map(grid.count, layout.dims))):
        if size % parts:
            raise ShardingError(
                f"{path} is {value}, and {parts} devices cannot split the {size} entries of dimension {dim} "
                f"evenly. Pad it to {size + -size % parts}, or leave it unpinned."
            )
    return layout


@functools.lru_cache(maxsize=1024)
def arrival_layout(sharding: Any, ndim: int, mesh: Any) -> Layout | None:
    """The layout on `mesh` that `sharding` amounts to, if any."""
    if sharding.num_devices != mesh.size or mesh.size == 1:
        return None
    grid = Grid.of(mesh)
    if not isinstance(mesh, Mesh) or not isinstance(getattr(sharding, "mesh", mesh), Mesh):
        is_alike = isinstance(sharding, NamedSharding) and sharding.mesh.shape == mesh.shape
        return Layout.from_spec(sharding.spec, ndim, grid) if is_alike else None
    candidates = itertools.chain(
        [Layout.from_spec(sharding.spec, ndim, grid)] if isinstance(sharding, NamedSharding) else [],
        (
            Layout.from_states(s, ndim, grid)
            for s in itertools.product(range(WHOLE, ndim), repeat=len(grid.names))
        ),
    )
    return next((c for c in candidates if sharding.is_equivalent_to(NamedSharding(mesh, c.spec), ndim)), None)
