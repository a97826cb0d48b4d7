"""Rewrites of a stencil's slices, so that its halos travel once."""

from collections.abc import Sequence

from jax import lax

from jaxshard.ir.builder import Builder
from jaxshard.ir.program import Op, Program, Shape, Value
from jaxshard.ir.source import Source
from jaxshard.ir.tracing import inline
from jaxshard.rewrites.rewriting import merge_siblings
from jaxshard.rules.slicing import box_of, slices, splice


def covers_most(part: Shape, whole: Shape) -> bool:
    return all(2 * kept > size for kept, size in zip(part, whole))


def share_halos(program: Program) -> Program:
    """Makes one operation of the slices that each cover most of one array."""

    def merged(group: list[Op]) -> Op:
        outputs, first = tuple(op.outputs[0] for op in group), group[0]
        return Op("slices", {"boxes": tuple(map(box_of, group))}, first.inputs, outputs, slices, first.source)

    is_large = lambda op: op.name == "slice" and covers_most(op.outputs[0].shape, op.inputs[0].shape)
    return merge_siblings(program, is_large, merged)


def slice_of_padding(builder: Builder, op: Op) -> Sequence[Value] | None:
    """Slices of a padded array become shifts of the array itself, whose shards line up with the results'."""
    if op.name != "slice" or not builder.made_by(op.inputs[0], "pad", "splice", "concatenate"):
        return None
    starts, limits, strides = box_of(op)
    if set(strides) != {1} or not covers_most(op.outputs[0].shape, op.inputs[0].shape):
        return None
    return [_sliced(builder, op.source, op.inputs[0], starts, limits)]


def _sliced(builder: Builder, source: Source, value: Value, starts: Shape, limits: Shape) -> Value:
    shape = tuple(int(limit - start) for start, limit in zip(starts, limits))
    if shape == value.shape:
        return value
    if joined := builder.made_by(value, "splice", "concatenate"):
        return _of_joined(builder, source, joined, starts, limits, shape)
    if padded := builder.made_by(value, "pad"):
        cases = zip(padded.params["padding_config"], starts, limits, value.shape)
        config = [
            (before - start, after - size + limit, gap) for (before, after, gap), start, limit, size in cases
        ]
        if all(
            not gap and min(before, after) > -size
            for (before, after, gap), size in zip(config, padded.inputs[0].shape)
        ):
            return inline(builder, source, lambda x, fill: lax.pad(x, fill, config), *padded.inputs)[0]
    return inline(builder, source, lambda x: lax.slice(x, starts, limits), value)[0]


def _of_joined(builder: Builder, source: Source, op: Op, starts: Shape, limits: Shape, shape: Shape) -> Value:
    dim = op.params["dimension"]
    parts: dict[Value, int] = {}
    pieces, position = [], 0
    put = lambda row, rest: (*rest[:dim], row, *rest[dim + 1 :])
    for index, start, length in op.params.get("pieces") or [
        (i, 0, v.shape[dim]) for i, v in enumerate(op.inputs)
    ]:
        first, end = max(starts[dim] - position, 0), min(limits[dim] - position, length)
        position += length
        if first < end:
            whole = op.inputs[index]
            part = _sliced(builder, source, whole, put(0, starts), put(whole.shape[dim], limits))
            pieces.append((parts.setdefault(part, len(parts)), int(start + first), int(end - first)))
    if len(pieces) == 1 and part.shape == shape:
        return part
    params, result = {"dimension": dim, "pieces": tuple(pieces)}, Value(shape, op.outputs[0].dtype)
    return builder.add(Op("splice", params, tuple(parts), (result,), splice, source))[0]
