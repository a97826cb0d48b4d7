"""Turns a schedule into JAX: an interpreter of its steps inside one `shard_map`. It decides nothing."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxshard import jax_internals
from jaxshard.collectives.blocks import added, block_of, run_in_blocks, with_block
from jaxshard.collectives.exact import exact_pmax
from jaxshard.collectives.hops import take_hop
from jaxshard.collectives.packing import take_hops
from jaxshard.collectives.rounds import resized
from jaxshard.ir.layout import Grid
from jaxshard.ir.offloading import offload
from jaxshard.ir.regions import Control, Region
from jaxshard.rules.site import BLOCKS, BlockSite, Site
from jaxshard.schedule.steps import (
    Blockwise,
    Buffer,
    Marker,
    OnBlock,
    Reshard,
    Schedule,
    Step,
    TakeBlock,
    Verdict,
)


class Emitter:
    """A back end may override `operation`, `wait` and `split`, with code that computes the same."""

    split = staticmethod(lax.split)

    def __init__(self, mesh: Any) -> None:
        self.mesh, self.grid = mesh, Grid.of(mesh)

    def __call__(self, schedule: Schedule) -> Callable[..., tuple[Any, ...]]:
        in_specs, out_specs = (
            tuple(b.layout.spec for b in side) for side in (schedule.inputs, schedule.outputs)
        )
        body = lambda *shards: tuple(self.run(schedule, *shards))
        return jax.shard_map(body, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    def run(self, schedule: Schedule, *shards: Any) -> list[Any]:
        held = dict(zip(schedule.inputs, shards, strict=True))
        read = lambda buffer: held[buffer] if buffer in held else _literal(buffer.value.constant)
        for step in schedule.steps:
            with step.source.restored(), _annotated(step):
                held.update(zip(step.outputs, self.step(step, *map(read, step.inputs)), strict=True))
        return [read(buffer) for buffer in schedule.outputs]

    def step(self, step: Step, *shards: Any) -> Sequence[Any]:
        bodies = [functools.partial(self.run, body) for body in step.bodies]
        match step.action:
            case Site() as site:
                return self.operation(site, shards)
            case Reshard([hop]):
                value = step.inputs[0].value
                (shard,) = offload(shards[0], to_host=False) if value.on_host else shards
                moved = take_hop(shard, hop, value.shape, self.grid)
                return offload(moved, to_host=True) if value.on_host else [moved]
            case Reshard(hops):
                return take_hops(shards, hops, [buffer.shape for buffer in step.outputs], self.split)
            case Control() as control:
                return control(*bodies, *shards)
            case Verdict(axes):
                holds = jnp.any(shards[0] & _is_real(step.inputs[0]))
                return [exact_pmax(holds, axes) if axes else holds]
            case Blockwise() as blocks:
                return _in_blocks(step, blocks, bodies[0], shards)
            case TakeBlock(count, dim, stripes):
                return [block_of(shards[0], shards[1], count, dim, stripes)]
            case OnBlock(site):
                with jax_internals.named_axes([(BLOCKS, site.grid.sizes[-1])]):  # a rule may ask for its size
                    return BlockSite.runner(site)(*shards)
            case Marker.BARRIER:
                return lax.optimization_barrier(shards)
            case Marker.WAIT:
                return [self.wait(*shards)]
            case Marker.PIN:
                return shards

    def operation(self, site: Site, shards: Sequence[Any]) -> Sequence[Any]:
        return site(*shards)

    def wait(self, shard: Any, earlier: Any) -> Any:
        return lax.optimization_barrier((shard, earlier))[0]


def _annotated(step: Step) -> contextlib.AbstractContextManager[Any]:
    """Annotations go on the user's own operations. The collectives that we add are not theirs to place."""
    annotations = step.source.annotations
    if not annotations or isinstance(step.action, Reshard | Blockwise):
        return contextlib.nullcontext()
    is_local = step.site and not step.transfers
    return (annotations if is_local else annotations._replace(compute_type=None)).applied()


def _literal(constant: Any) -> Any:
    return jnp.asarray(constant) if constant.ndim else constant


def _is_real(buffer: Buffer) -> Any:
    """Where a shard holds no padding."""
    is_real = jnp.ones(buffer.shape, bool)
    for dim, axes in enumerate(buffer.layout.dims):
        if axes:
            row = lax.broadcasted_iota(int, buffer.shape, dim) + lax.axis_index(axes) * buffer.shape[dim]
            is_real &= row < buffer.value.shape[dim]
    return is_real


def _in_blocks(step: Step, blocks: Blockwise, body: Region, shards: Sequence[Any]) -> list[Any]:
    kept, shared, devices = blocks.kept, shards[len(blocks.arrivals) :], lax.axis_size(blocks.axes)

    def work(wholes: Any, number: Any, arrived: list[Any]) -> tuple[Any, Sequence[Any]]:
        made = body(*arrived, *shared, number)
        wholes = [
            added(whole, block) if dim < 0 else with_block(whole, block, number, blocks.trips, dim, stripes)
            for whole, block, (dim, stripes) in zip(wholes or [None] * len(kept), made, kept)
        ]
        return wholes, list(zip(made[len(kept) :], blocks.departures))

    padded = [
        x if dim is None else resized(x, devices * block.shape[dim], dim)
        for x, block, (dim, _) in zip(shards, step.bodies[0].inputs, blocks.arrivals)
    ]
    wholes, departed = run_in_blocks(work, padded, blocks.arrivals, blocks.axes, blocks.trips)
    return [x.astype(buffer.value.dtype) for x, buffer in zip(wholes, step.outputs)] + [
        x if dim is None else resized(x, buffer.shape[dim], dim)
        for x, buffer, (_, dim) in zip(departed, step.outputs[len(kept) :], blocks.departures)
    ]
