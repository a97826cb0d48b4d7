"""Turns products with one-hot arrays, such as the dispatch of tokens to experts, into gathers and scatters.

An array is *hot* along a dimension if it is zero but at one index there, which the other coordinates give.
A sum over such an array needs only those entries.
"""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxshard.ir.builder import Builder
from jaxshard.ir.program import Op, Program, Value
from jaxshard.ir.source import Source
from jaxshard.ir.tracing import inline
from jaxshard.ir.traits import Trait
from jaxshard.rewrites.by_cost.coordinates import Coordinate, summed, taken
from jaxshard.rewrites.rewriting import where_named

_DEEPEST = 12  # operations between a comparison and the product that uses it
_MOST_PARTS = 8  # one-hot arrays in a sum, as when a token goes to several experts
_LEAST_SIZE = 8  # of the hot dimensions together


def one_hot_as_lookups(program: Program) -> Program:
    counters: set[Value] = set()
    for op in program.walk():
        if op.name == "iota" or (op.name == "broadcast_in_dim" and op.inputs[0] in counters):
            counters.update(op.outputs)
        elif op.name == "eq" and not counters.isdisjoint(op.inputs):
            return where_named(("dot_general", "reduce_sum"), _by_lookups)(program)
    return program


def _by_lookups(builder: Builder, op: Op) -> Sequence[Value] | None:
    (result,) = op.outputs
    if not jnp.issubdtype(result.dtype, jnp.floating) or not all(value.size for value in op.inputs):
        return None
    for side, operand in enumerate(op.inputs):
        if parts := _hot_parts(builder, operand):
            entries = [_Entries(builder, op.source, *part) for part in parts]
            # XLA fuses a plain sum well enough; the gain is in the product that is then not taken.
            if op.name == "dot_general" or any(found.has_product for found in entries):
                totals = [_sum(op, e) if op.name == "reduce_sum" else _product(op, side, e) for e in entries]
                total = lambda *xs: functools.reduce(jnp.add, xs).astype(result.dtype)
                return inline(builder, op.source, total, *totals)
    return None


def _sum(op: Op, entries: _Entries) -> Value:
    kept = [place for dim, place in enumerate(entries.at) if dim not in op.params["axes"]]
    (terms,) = entries.call(lambda x: x.astype(_sum_type(op)), entries.weights)
    return summed(entries.builder, op.source, terms, kept, op.outputs[0].shape)


def _product(op: Op, side: int, entries: _Entries) -> Value:
    (contracted, batch), other = op.params["dimension_numbers"], op.inputs[1 - side]
    shared = dict(zip((*batch[1 - side], *contracted[1 - side]), (*batch[side], *contracted[side])))
    at = [entries.at[shared[dim]] if dim in shared else None for dim in range(other.ndim)]
    rows = taken(entries.builder, op.source, other, at, entries.space)
    scale = lambda w, x: w.reshape(w.shape + (1,) * at.count(None)).astype(x.dtype) * x
    (terms,) = entries.call(lambda w, x: scale(w, x.astype(_sum_type(op))), entries.weights, rows)
    own = [place for dim, place in enumerate(entries.at) if dim not in shared.values()]
    whole = [place for place in at if place is None]
    places = [entries.at[dim] for dim in batch[side]] + (whole + own if side else own + whole)
    return summed(entries.builder, op.source, terms, places, op.outputs[0].shape)


def _sum_type(op: Op) -> np.dtype:
    return np.dtype(np.float64 if op.outputs[0].dtype == np.float64 else np.float32)


class _Index(NamedTuple):
    """Where a dimension is hot. `dims` has the hot array's dimension for each of `value`'s longer than 1."""

    value: Value
    dims: tuple[int | None, ...]


type Hot = dict[int, _Index]  # each after those that its index depends on


def _hot_parts(builder: Builder, value: Value) -> list[tuple[Value, Hot, Sequence[int]]]:
    """Hot arrays that add up to `value`, each with the dimensions that stay in the sum; or none."""
    parts, waiting = list[tuple[Value, Hot, Sequence[int]]](), [value]
    is_float = jnp.issubdtype(value.dtype, jnp.floating)  # a sum of integers may wrap
    while waiting and len(parts) + len(waiting) <= _MOST_PARTS:
        part, kept = waiting.pop(), list(range(value.ndim))
        if (
            is_float
            and (op := builder.made_by(part, "add"))
            and all(x.shape == value.shape for x in op.inputs)
        ):
            waiting += op.inputs
            continue
        if is_float and (op := builder.made_by(part, "reduce_sum")):
            (part,) = op.inputs
            kept = [dim for dim in range(part.ndim) if dim not in op.params["axes"]]
        hot = _in_order(_hot(builder, part, _DEEPEST))
        if not part.size or np.prod([part.shape[dim] for dim in hot if dim in kept]) < _LEAST_SIZE:
            return []
        parts.append((part, hot, kept))
    return [] if waiting else parts


def _in_order(hot: Hot) -> Hot:
    """Of dimensions whose indices depend on each other, one is not taken as hot."""
    ordered: Hot = {}
    while hot:
        ready = [dim for dim, index in hot.items() if set(index.dims).isdisjoint(hot)]
        ordered |= {dim: hot[dim] for dim in ready}
        hot = {dim: index for dim, index in hot.items() if dim not in (ready or [min(hot)])}
    return ordered


def _hot(builder: Builder, value: Value, depth: int) -> Hot:
    op = builder.producers.get(value)
    if op is None or not depth or not (op.name == "eq" or _keeps_zeros(op)):
        return {}
    if op.name == "eq":
        return _compared(builder, *op.inputs) or _compared(builder, *op.inputs[::-1])
    found: Hot = {}
    for operand in op.inputs:
        places = _places(op, operand)
        for dim, (index, dims) in _hot(builder, operand, depth - 1).items():
            found.setdefault(
                places[dim], _Index(index, tuple(None if d is None else places[d] for d in dims))
            )
    return found


def _compared(builder: Builder, index: Value, counter: Value) -> Hot:
    """`index == counter` is hot along a dimension that `counter` counts and `index` does not vary on."""
    found, (counter, counted) = _stripped(builder, index), _stripped(builder, counter)
    iota = builder.made_by(counter, "iota")
    if iota is None or (dim := counted[iota.params["dimension"]]) is None or dim in found.dims:
        return {}
    is_exact = counter.dtype.kind in "iuf" and counter.dtype.itemsize >= 4 and max(counter.shape) < 2**24
    return {dim: found} if is_exact else {}  # a narrow type may hold one number at two places


def _keeps_zeros(op: Op) -> bool:
    """And keeps each dimension as one, so that `_places` can tell where they go."""
    return op.has(Trait.ELEMENTWISE | Trait.KEEPS_ZEROS) or op.name in ("broadcast_in_dim", "transpose")


def _places(op: Op, operand: Value) -> Sequence[int]:
    """The dimension of the result that each of an operand's becomes."""
    if op.name == "transpose":
        return np.argsort(op.params["permutation"]).tolist()
    return op.params.get("broadcast_dimensions", range(operand.ndim))


def _stripped(builder: Builder, value: Value) -> _Index:
    """What `value` is a broadcast of."""
    dims: Sequence[int] = range(value.ndim)
    while op := builder.made_by(value, "broadcast_in_dim"):
        value, dims = op.inputs[0], [dims[dim] for dim in op.params["broadcast_dimensions"]]
    return _Index(value, tuple(dim if size > 1 else None for dim, size in zip(dims, value.shape)))


class _Entries:
    """The entries of a hot array that may not be zero. Its other dimensions are their `space`."""

    def __init__(self, builder: Builder, source: Source, value: Value, hot: Hot, kept: Iterable[int]) -> None:
        self.builder, self.source, self.has_product = builder, source, False
        self.call = functools.partial(inline, builder, source)
        cold, self._hot_count = [dim for dim in range(value.ndim) if dim not in hot], len(hot)
        self.space = tuple(value.shape[dim] for dim in cold)
        at: dict[int | None, Coordinate] = {None: 0, **{dim: axis for axis, dim in enumerate(cold)}}
        for dim, (index, dims) in hot.items():
            found = taken(builder, source, index, [at[d] for d in dims], self.space)
            (at[dim],) = self.call(lambda x: x.astype(np.int32), found)
        # An index out of range is clamped. The comparison is false there, so the weight is zero.
        self.weights = self._entry(value, [at[dim] for dim in range(value.ndim)], _DEEPEST)
        self.at = [at[dim] for dim in kept]

    def _entry(self, value: Value, at: Sequence[Coordinate], depth: int) -> Value:
        """Arrays with all of the hot dimensions are the large ones, so those are computed only at `at`."""
        op = self.builder.producers.get(value)
        is_pointwise = op is not None and (op.name in ("dot_general", "eq") or _keeps_zeros(op))
        indexed = sum(isinstance(place, Value) and size > 1 for place, size in zip(at, value.shape))
        if op is None or not is_pointwise or indexed < self._hot_count or not depth:
            return taken(self.builder, self.source, value, at, self.space)
        if op.name == "dot_general":
            return self._entry_of_product(op, at)
        operands = tuple(self._entry(x, [at[dim] for dim in _places(op, x)], depth - 1) for x in op.inputs)
        if op.has(Trait.REARRANGES):
            return operands[0]
        entry = Value(self.space, value.dtype)
        return self.builder.add(dataclasses.replace(op, inputs=operands, outputs=(entry,)))[0]

    def _entry_of_product(self, op: Op, at: Sequence[Coordinate]) -> Value:
        (contracted, batch), rows = op.params["dimension_numbers"], []
        free = iter(at[len(batch[0]) :])
        for operand, summed_dims, batch_dims in zip(op.inputs, contracted, batch):
            known: dict[int, Any] = dict.fromkeys(summed_dims) | dict(zip(batch_dims, at))
            places = [known[dim] if dim in known else next(free) for dim in range(operand.ndim)]
            rows.append(taken(self.builder, self.source, operand, places, self.space))
        first, self.has_product = len(self.space), True
        trailing = tuple(tuple(first + sorted(dims).index(dim) for dim in dims) for dims in contracted)
        params = {**op.params, "dimension_numbers": (trailing, (tuple(range(first)),) * 2)}
        entry = Value(self.space, op.outputs[0].dtype)
        product = dataclasses.replace(op, params=params, inputs=tuple(rows), outputs=(entry,))
        return self.builder.add(product)[0]
