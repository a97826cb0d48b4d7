"""Rewrites that show the structure hidden in gathers, scatters and slices."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshard.ir.builder import Builder
from jaxshard.ir.program import Op, Value
from jaxshard.ir.tracing import inline
from jaxshard.rules.dynamic import known_start
from jaxshard.rules.indexing import SCATTERS
from jaxshard.rules.slicing import box_of, splice


def static_position(builder: Builder, op: Op) -> Sequence[Value] | None:
    """An access at one known, valid position is a slice or a slice update."""
    if op.name == "dynamic_slice" and all(start.constant is not None for start in op.inputs[1:]):
        (x, *starts), sizes = op.inputs, op.params["slice_sizes"]
        first = [known_start(start, n - size) for start, n, size in zip(starts, x.shape, sizes)]
        return inline(builder, op.source, lambda a: lax.slice(a, first, np.add(first, sizes).tolist()), x)
    overwrites = op.name == "scatter" and op.params["update_jaxpr"] is None  # `.at[].apply` has a function
    if not (overwrites or op.name in ("gather", "scatter-add")):
        return None
    if op.inputs[1].constant is None or op.inputs[1].ndim != 1:
        return None
    x, (_, dropped, indexed, *_) = op.inputs[0], op.params["dimension_numbers"]
    rows = op.outputs[0] if op.name == "gather" else op.inputs[2]
    sizes = iter(rows.shape)
    window = [1 if dim in dropped else next(sizes) for dim in range(x.ndim)]
    first = [dict(zip(indexed, op.inputs[1].constant.tolist())).get(dim, 0) for dim in range(x.ndim)]
    limits = np.add(first, window).tolist()
    if not x.ndim or min(first) < 0 or any(limit > size for limit, size in zip(limits, x.shape)):
        return None
    if op.name == "gather":
        return inline(builder, op.source, lambda a: lax.slice(a, first, limits).reshape(rows.shape), x)

    def update(a: Any, patch: Any) -> Any:
        patch = patch.reshape(window)
        return lax.dynamic_update_slice(
            a, patch if overwrites else lax.slice(a, first, limits) + patch, first
        )

    return (
        None
        if op.name == "scatter-add" and x.dtype == np.bool_
        else inline(builder, op.source, update, x, rows)
    )


def counting_index(builder: Builder, op: Op) -> Sequence[Value] | None:
    """In `x[arange(n), i]`, the first index only pairs rows of `x` with rows of `i`: a batch dimension."""
    if op.name != "gather" and op.name not in SCATTERS:
        return None
    x, indices, *rows = op.inputs
    numbers, joined = op.params["dimension_numbers"], builder.made_by(indices, "concatenate")
    window_dims, dropped, indexed, table_batch, index_batch = numbers
    if joined is None or joined.params["dimension"] != indices.ndim - 1 or len(joined.inputs) != len(indexed):
        return None
    paired: dict[int, int] = {}
    for dim, part in zip(indexed, joined.inputs):
        along = _counts_along(builder, part)
        if along is None or along in (*paired.values(), *index_batch, indices.ndim - 1):
            continue
        if dim in dropped and indices.shape[along] == x.shape[dim] and len(paired) < len(indexed) - 1:
            paired[dim] = along
    if not paired:
        return None
    kept = [part for dim, part in zip(indexed, joined.inputs) if dim not in paired]
    (indices,) = inline(builder, op.source, lambda *parts: jnp.concatenate(parts, -1), *kept)
    paired = dict(sorted([*paired.items(), *zip(table_batch, index_batch)]))
    without = lambda dims: tuple(dim for dim in dims if dim not in paired)
    numbers = type(numbers)(
        window_dims, without(dropped), without(indexed), tuple(paired), tuple(paired.values())
    )
    params = {**op.params, "dimension_numbers": numbers, "indices_are_sorted": False}
    return builder.add(dataclasses.replace(op, inputs=(x, indices, *rows), params=params))


def _counts_along(builder: Builder, value: Value) -> int | None:
    """The dimension along which `value` is 0, 1, 2, ..., if it is the same along all others."""
    if value.constant is not None:
        grids = np.indices(value.shape, sparse=True)
        return next((dim for dim, grid in enumerate(grids) if (value.constant == grid).all()), None)
    op = builder.producers.get(value)
    if op is None or not jnp.issubdtype(value.dtype, jnp.integer) or value.dtype.itemsize < 4:
        return None
    if op.name == "iota":
        return op.params["dimension"]
    if op.name == "select_n":  # the wrapping of negative indices, of which there are none
        test = builder.made_by(op.inputs[0], "lt")
        is_wrapping = (
            test is not None and test.inputs[0] is op.inputs[1] and builder.fill_of(test.inputs[1]) == 0
        )
        return _counts_along(builder, op.inputs[1]) if is_wrapping else None
    if op.name not in ("broadcast_in_dim", "convert_element_type"):
        return None
    along = _counts_along(builder, op.inputs[0])
    if along is None or op.name == "convert_element_type":
        return along
    dim = op.params["broadcast_dimensions"][along]
    return dim if value.shape[dim] == op.inputs[0].shape[along] else None


def spliced_slices(builder: Builder, op: Op) -> Sequence[Value] | None:
    """A concatenation of slices, such as a roll, takes its rows straight from what was sliced."""
    if op.name != "concatenate":
        return None
    splicing = _splicing(builder, op, op.inputs, op.params["dimension"])
    return builder.add(splicing) if splicing.inputs not in (op.inputs, ()) else None


def joined_paddings(builder: Builder, op: Op) -> Sequence[Value] | None:
    """The gradient of a roll adds two parts, each padded with zeros where the other lies: a concatenation."""
    if op.name != "add_any" or not jnp.issubdtype(op.outputs[0].dtype, jnp.floating):
        return None
    pads = [pad for term in op.inputs if (pad := builder.made_by(term, "pad"))]
    if len(pads) < 2 or any(builder.fill_of(pad.inputs[1]) != 0 for pad in pads):
        return None
    first, second = sorted(pads, key=lambda pad: pad.params["padding_config"])
    parts, ndim = (first.inputs[0], second.inputs[0]), op.outputs[0].ndim
    for dim in range(ndim):
        only = lambda before, after: [(before, after, 0) if d == dim else (0, 0, 0) for d in range(ndim)]  # noqa: B023
        configs = [list(map(tuple, pad.params["padding_config"])) for pad in (first, second)]
        if all(part.size for part in parts) and configs == [
            only(0, parts[1].shape[dim]),
            only(parts[0].shape[dim], 0),
        ]:
            (joined,) = builder.add(_splicing(builder, op, parts, dim))
            return inline(builder, op.source, lambda x: jnp.where(x == 0, 0, x), joined)  # -0.0 + 0.0 is 0.0
    return None


def _splicing(builder: Builder, op: Op, parts: Sequence[Value], dim: int) -> Op:
    """An operation that joins `parts` into the result of `op`."""
    sources, pieces = {}, []  # type: ignore[var-annotated]
    for part in parts:
        source, start = part, 0
        if (cut := builder.made_by(part, "slice")) and set(box_of(cut)[2]) == {1}:
            whole = cut.inputs[0]
            if all(a == b for d, (a, b) in enumerate(zip(whole.shape, part.shape)) if d != dim):
                source, start = whole, cut.params["start_indices"][dim]
        elif (cut := builder.made_by(part, "split")) and cut.params["axis"] == dim:
            source, start = cut.inputs[0], sum(cut.params["sizes"][: cut.outputs.index(part)])
        if part.shape[dim]:
            pieces.append((sources.setdefault(source, len(sources)), int(start), part.shape[dim]))
    params = {"dimension": dim, "pieces": tuple(pieces)}
    return Op("splice", params, tuple(sources), op.outputs, splice, op.source)
