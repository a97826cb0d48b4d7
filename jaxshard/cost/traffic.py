"""Learns what a function of shards sends, by tracing it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from jaxshard.ir.layout import Axes, Grid
from jaxshard.ir.names import name_of


class Transfer(NamedTuple):
    kind: str  # the `jax.lax` name
    axes: Axes
    bytes: int  # received by the busiest device


# Bytes received for each byte of the operand, on a ring of n devices.
RECEIVED: dict[str, Callable[[Any], Any]] = {
    "all_gather": lambda n: n - 1,
    "psum_scatter": lambda n: (n - 1) / n,
    "all_to_all": lambda n: (n - 1) / n,
    "ppermute": lambda n: 1,
    **dict.fromkeys(("psum", "pmax", "pmin"), lambda n: 2 * (n - 1) / n),
}
_KINDS = {  # by primitive
    **{kind: kind for kind in RECEIVED},
    **{"reduce_scatter": "psum_scatter", "psum_invariant": "psum", "all_gather_invariant": "all_gather"},
    **{"ragged_all_to_all": "all_to_all", "pbroadcast": "ppermute"},
}


def transfers_of(fn: Callable[..., Any], shards: Sequence[Any], grid: Grid) -> tuple[Transfer, ...]:
    """The collectives of `fn`, in order, on shards with the shapes and dtypes of `shards`."""
    return tuple(transfers_in(trace_on_shards(fn, shards, grid), grid))


def trace_on_shards(fn: Callable[..., Any], shards: Sequence[Any], grid: Grid) -> core.Jaxpr:
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return jax.make_jaxpr(fn, axis_env=list(zip(grid.names, grid.sizes)))(*shards)


def transfers_in(jaxpr: Any, grid: Grid) -> Iterator[Transfer]:
    for eqn in jaxpr.eqns:
        yield from transfers_by(name_of(eqn.primitive), eqn.params, [atom.aval for atom in eqn.invars], grid)
        for inner in core.jaxprs_in_params(eqn.params):
            yield from transfers_in(inner, grid)


def transfers_by(name: str, params: Mapping[str, Any], shards: Sequence[Any], grid: Grid) -> list[Transfer]:
    """What one primitive sends: nothing, unless it is a collective over more than one device."""
    if (kind := _KINDS.get(name)) is None:
        return []
    named, groups = params.get("axis_name") or params["axes"], params.get("axis_index_groups")
    axes = tuple(axis for axis in (named if isinstance(named, tuple) else (named,)) if axis in grid.names)
    sent = sum(x.size * x.dtype.itemsize for x in (shards[:1] if name == "ragged_all_to_all" else shards))
    received = sent * RECEIVED[kind](len(groups[0]) if groups else grid.count(axes))
    return [Transfer(kind, axes, round(received))] if axes else []
