"""Learns what a function of shards sends, by tracing it."""

from collections.abc import Callable, Iterator, Sequence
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


def transfers_of(fn: Callable[..., Any], shards: Sequence[Any], grid: Grid) -> tuple[Transfer, ...]:
    """The collectives of `fn`, in order, on shards with the shapes and dtypes of `shards`."""
    return tuple(transfers_in(trace_on_shards(fn, shards, grid), grid))


def trace_on_shards(fn: Callable[..., Any], shards: Sequence[Any], grid: Grid) -> core.Jaxpr:
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return jax.make_jaxpr(fn, axis_env=list(zip(grid.names, grid.sizes)))(*shards)


def transfers_in(jaxpr: Any, grid: Grid) -> Iterator[Transfer]:
    for eqn in jaxpr.eqns:
        kind = "psum_scatter" if (name := name_of(eqn.primitive)) == "reduce_scatter" else name
        if kind in RECEIVED:
            named = eqn.params.get("axis_name") or eqn.params["axes"]
            axes = named if isinstance(named, tuple) else (named,)
            sent = sum(atom.aval.size * atom.aval.dtype.itemsize for atom in eqn.invars)
            yield Transfer(kind, axes, round(sent * RECEIVED[kind](grid.count(axes))))
        for inner in core.jaxprs_in_params(eqn.params):
            yield from transfers_in(inner, grid)
