"""The function that runs on the devices: it reads the working sets, runs the step, and writes them back."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util

from jaxshard.api import pins
from jaxshard.api.arguments import Structure, Tree
from jaxshard.api.parallelized import Parallelized
from jaxshard.driver.options import Options
from jaxshard.ir.program import Op, Program
from jaxshard.ir.source import Source
from jaxshard.tables.runtime.cache import row_sharding
from jaxshard.tables.runtime.handle import Handle


@dataclass(frozen=True)
class Roles:
    """What a step does with the tables among its arguments and results, which are numbered as flat arrays."""

    structure: Structure
    results: Tree
    handles: dict[int, Handle]
    used: list[int]
    updated: dict[int, int]  # argument -> the result that replaces it
    successors: dict[int, int]  # result -> argument, for every result that is a table

    @property
    def trained(self) -> list[Handle]:
        return list(dict.fromkeys(self.handles[i] for i in self.updated))

    @property
    def computed(self) -> list[int]:
        """The results that come from the devices."""
        return [
            i
            for i in range(self.results.array_count)
            if i not in self.successors or i in self.updated.values()
        ]

    def arguments(self, arrays: Sequence[Any], slots: Any, missing: Any, extras: Any) -> tuple[Any, ...]:
        """A cache that is only read goes apart from the others, where it cannot be donated."""
        kept = [None if i in self.handles and i not in self.updated else x for i, x in enumerate(arrays)]
        caches = {i: arrays[i] for i in self.used if i not in self.updated}
        lookups = {"cache": caches, "missing": missing, "positions": extras, "slots": slots}
        return (*self.structure.tree.fill(kept, keep_others=False), lookups)


def split_step(
    name: str, roles: Roles, program: Program, order: Sequence[Handle], options: Options, mesh: Any
) -> Parallelized:
    """Takes `roles.arguments`, whose slots are in the order of `order`, and gives the results' tree."""
    program = dataclasses.replace(program, ops=tuple(map(_at_its_line, program.ops)))
    count = len(roles.structure.paths())
    present = [i for i in range(count) if i not in roles.handles or i in roles.updated]

    def step(*args: Any) -> Any:
        *dynamic, lookups = args
        arrays = dict(zip(present, jax.tree.leaves(dynamic))) | lookups["cache"]
        slots = {i: lookups["slots"][order.index(roles.handles[i])] for i in roles.used}
        working = [_working_set(arrays[i], slots[i], lookups["missing"].get(i)) for i in roles.used]
        plain = [arrays[i] for i in present if i not in roles.handles]
        results = dict(zip(roles.computed, program(*plain, *working, *lookups["positions"])))
        for i, result in roles.updated.items():
            results[result] = _written(arrays[i], slots[i], results[result])
        return _tree_of(roles.results, results)

    structure = roles.structure
    names = [n if n.isidentifier() else f"argument{i}" for i, n in enumerate(structure.names)]
    names += ["keywords_"] * structure.has_keywords + ["lookups_"]
    step.__name__ = name
    step.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [inspect.Parameter(n, inspect.Parameter.POSITIONAL_ONLY) for n in names]
    )
    donated = [key for key in structure.donated if isinstance(key, int)]
    if structure.has_keywords and {*structure.tree.fill(range(count))[-1]} <= structure.donated:
        donated.append(len(structure.names))
    return Parallelized(step, _pinned(roles, options, mesh), donated=(donated, ()))


def _working_set(cache: jax.Array, slots: jax.Array, missing: jax.Array | None) -> jax.Array:
    """Spare rows hold 1, from which no optimizer makes a NaN."""
    read = lambda shard, at: shard.at[at].get(mode="fill", fill_value=1, wrap_negative_indices=False)
    rows = _by_groups(read, cache, slots)
    if missing is None:
        return rows
    return jnp.where(lax.broadcast_in_dim(slots.reshape(-1) < 0, rows.shape, (0,)), missing, rows)


def _written(cache: jax.Array, slots: jax.Array, rows: jax.Array) -> jax.Array:
    def write(shard: jax.Array, at: jax.Array, new: jax.Array) -> jax.Array:
        return shard.at[at].set(new, mode="drop", unique_indices=True, wrap_negative_indices=False)

    return _by_groups(write, cache, slots, rows)


def _by_groups(fn: Callable[..., jax.Array], cache: jax.Array, slots: jax.Array, *rows: jax.Array) -> Any:
    if slots.ndim == 1:
        return fn(cache, slots, *rows)
    grouped = lambda x: x.reshape(len(slots), -1, *x.shape[1:])
    return lax.collapse(jax.vmap(fn)(grouped(cache), slots, *map(grouped, rows)), 0, 2)


def _tree_of(tree: Tree, arrays: Mapping[int, Any]) -> Any:
    return tree.fill([arrays.get(i) for i in range(tree.array_count)], keep_others=False)


def _pinned(roles: Roles, options: Options, mesh: Any) -> Options:
    """The user's pins, and the caches' own."""
    ins, outs = pins.of_call(options, roles.structure, roles.results)
    own = {i: row_sharding(mesh, handle.cache_height).spec for i, handle in roles.handles.items()}
    ins = [own.get(i, pin) for i, pin in enumerate(ins)]
    replaced = {i: own[roles.successors[i]] if i in roles.successors else outs[i] for i in roles.computed}
    return dataclasses.replace(
        options,
        mesh=mesh,
        in_shardings=roles.arguments(ins, None, None, None),
        out_shardings=_tree_of(roles.results, replaced),
    )


def _at_its_line(op: Op) -> Op:
    """Keeps the user's line, scopes and annotations when the operation is traced again."""
    source: Source | None = op.source
    while source is not None and not str(Source(source.traceback)):
        source = source.caller
    traceback, apply = source and source.traceback, op.apply

    def applied(*operands: Any, **params: Any) -> Any:
        with (
            source_info_util.user_context(traceback, name_stack=op.source.scopes),
            op.source.annotations.applied(),
        ):
            return apply(*operands, **params)

    regions = tuple(dataclasses.replace(r, ops=tuple(map(_at_its_line, r.ops))) for r in op.regions)
    return dataclasses.replace(op, apply=applied, regions=regions)
