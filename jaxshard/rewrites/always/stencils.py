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
    """Slices of a padded array become shifts of the array itself, whose shards line up with the results'.

    The gradient of a stencil has the same form: a `pad` that only crops, of a sum of padded arrays.
    """
    if op.name not in ("slice", "pad") or not covers_most(op.outputs[0].shape, op.inputs[0].shape):
        return None
    whole = op.inputs[0]
    if op.name == "slice":
        starts, limits, strides = box_of(op)
        applies = set(strides) == {1} and builder.made_by(whole, "pad", "splice", "concatenate")
        return [_sliced(builder, op.source, whole, starts, limits)] if applies else None
    if any(max(widths) > 0 for widths in op.params["padding_config"]):
        return None
    starts = tuple(-int(before) for before, *_ in op.params["padding_config"])
    limits = tuple(start + size for start, size in zip(starts, op.outputs[0].shape))
    if not (summation := _sum_of_padded(builder, whole)):
        return None
    cropped: dict[Value, Value] = {}
    for step in summation:
        (value,) = step.outputs
        if step.name == "pad":
            cropped[value] = _sliced(builder, op.source, value, starts, limits)
        else:
            (cropped[value],) = inline(builder, step.source, lax.add, *map(cropped.__getitem__, step.inputs))
    return [cropped[whole]]


def _sum_of_padded(builder: Builder, value: Value) -> list[Op]:
    """The pads and additions that make `value`, in order. Empty if it has another term, or one twice."""
    found: dict[Op, None] = {}
    values = [value]
    for term in values:
        if (op := builder.made_by(term, "pad", "add_any")) is None or op in found:
            return []
        found[op] = None
        values += op.inputs if op.name == "add_any" else ()
    return list(reversed(found))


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
