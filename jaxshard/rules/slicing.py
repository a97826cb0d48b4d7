"""Static slices, padding, concatenation and reversal. Along a split dimension they exchange halos."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshard.collectives.halo import Piece, fetch_rows
from jaxshard.collectives.rounds import rows_at
from jaxshard.ir.program import Op, Shape
from jaxshard.ir.traits import Trait
from jaxshard.rules.rule import Rule, Work, builtin, dims
from jaxshard.rules.site import Site

Box = tuple[Shape, Shape, Shape]  # starts, limits, strides


def fetch_window(
    site: Site,
    index: int,
    x: Any,
    dim: int,
    start: int,
    step: int,
    length: int,
    fill: Any = None,
    stop: int | None = None,
) -> Any:
    """`length` rows of operand `index` from row `start + rank * step`; rows from `stop` on are not needed."""
    size, starts = site.shape(index)[dim], [start + rank * step for rank in range(site.parts(index, dim))]
    piece = Piece(0, 0, size if stop is None else stop)
    return fetch_rows([x], [piece], starts, length, dim, site.axes(index, dim), fill)


def fetch_dilated(
    site: Site, x: Any, dim: int, start: int, step: int, span: int, dilation: int, fill: Any
) -> tuple[Any, tuple[int, int]]:
    """A window of the first operand as if its rows were `dilation` apart, which must divide `step`.

    Gives the rows, and the padding at each end that makes `span` rows of them once they are dilated.
    """
    first = -(-start // dilation)
    count = max((start + span - 1) // dilation - first + 1, 1)
    before = first * dilation - start
    rows = fetch_window(site, 0, x, dim, first, step // dilation, count, fill)
    return rows, (before, span - before - (count - 1) * dilation - 1)


def box_of(op: Op) -> Box:
    """What a `slice` operation takes."""
    params = op.params
    return params["start_indices"], params["limit_indices"], params["strides"] or (1,) * op.inputs[0].ndim


@builtin("slice", traits=Trait.MOVES | Trait.ODD)
def _slice(op: Op, **_: Any) -> Rule:
    return _slices(op, boxes=[box_of(op)])


@builtin("split", traits=Trait.MOVES)
def _split(op: Op, *, sizes: Sequence[int], axis: int) -> Rule:
    shape, ends = op.inputs[0].shape, [0, *itertools.accumulate(sizes)]
    put = lambda row, rest: (*rest[:axis], row, *rest[axis + 1 :])
    ones, zeros = (1,) * len(shape), (0,) * len(shape)
    return _slices(op, boxes=[(put(a, zeros), put(b, shape), ones) for a, b in itertools.pairwise(ends)])


@builtin("slices", traits=Trait.MOVES | Trait.READS_NEIGHBOURS)
def _slices(op: Op, *, boxes: Sequence[Box]) -> Rule:
    """Several slices of one array. Those that overlap along a split dimension share their halo.

    A single row cannot be split: it comes from the device that holds it, as a pending sum.
    """
    (value,) = op.inputs
    cut = [dim for dim in range(value.ndim) if any(out.shape[dim] != value.shape[dim] for out in op.outputs)]

    def run(site: Site, x: Any) -> Sequence[Any]:
        crossed = [dim for dim in site.split_dims(0) if dim in cut]
        shapes = [site.local_shape(1 + i) for i in range(len(boxes))]
        starts = [list(box[0]) for box in boxes]
        # How far each device's part is from the last one's; 0 for a single row.
        steps = lambda i: tuple(shapes[i][d] * boxes[i][2][d] * bool(site.axes(1 + i, d)) for d in crossed)
        owners = lambda i: tuple(boxes[i][0][dim] // x.shape[dim] for dim in crossed)
        results: dict[int, Any] = {}
        key = lambda i: (steps(i), owners(i))
        for (moves, ranks), grouped in itertools.groupby(sorted(range(len(boxes)), key=key), key):
            group, window = list(grouped), x
            for dim, step, owner in zip(crossed, moves, ranks):
                if step:
                    first = min(starts[i][dim] for i in group)
                    end = max(starts[i][dim] + step - boxes[i][2][dim] + 1 for i in group)
                    stop = max(boxes[i][1][dim] for i in group)
                    window = fetch_window(site, 0, window, dim, first, step, end - first, stop=stop)
                else:
                    first = owner * x.shape[dim]
                    window = jnp.where(lax.axis_index(site.axes(0, dim)) == owner, window, 0)
                for i in group:
                    starts[i][dim] -= first
            for i in group:
                strides = boxes[i][2]
                limits = [a + max((n - 1) * s + 1, 0) for a, n, s in zip(starts[i], shapes[i], strides)]
                results[i] = lax.slice(window, starts[i], limits, strides)
        return [results[i] for i in range(len(boxes))]

    is_row = lambda dim: [out.shape[dim] == 1 for out in op.outputs]
    return Rule(
        ([dims(value)], [dims(value)] * len(boxes)),
        exchanged=[dim for dim in cut if not all(is_row(dim))],
        summed=[dim for dim in cut if any(is_row(dim))],
        linear=[0],
        work=Work.FUSED,
        touches=range(1, 1 + len(boxes)),
        run=run,
    )


@builtin("concatenate", traits=Trait.MOVES)
def _concatenate(op: Op, *, dimension: int) -> Rule:
    pieces = [(i, 0, value.shape[dimension]) for i, value in enumerate(op.inputs)]
    return _splice(op, dimension=dimension, pieces=pieces)


@builtin("splice", traits=Trait.MOVES | Trait.READS_NEIGHBOURS)
def _splice(op: Op, *, dimension: int, pieces: Sequence[tuple[int, int, int]]) -> Rule:
    """A concatenation of row ranges of the operands, each given as (operand, start, length)."""
    names = dims(op.outputs[0])

    def run(site: Site, *shards: Any) -> Sequence[Any]:
        if not (axes := site.axes(-1, dimension)):
            return site.bind(*shards)
        rows = site.local_shape(-1)[dimension]
        located = [Piece(*piece, is_split=bool(site.axes(piece[0], dimension))) for piece in pieces]
        starts = range(0, rows * site.parts(-1, dimension), rows)
        return [fetch_rows(shards, located, starts, rows, dimension, axes)]

    return Rule(
        ([names] * len(op.inputs), [names]),
        exchanged=[dimension],
        linear=range(len(op.inputs)),
        work=Work.FUSED,
        run=run,
    )


@builtin("pad", traits=Trait.MOVES | Trait.READS_NEIGHBOURS)
def _pad(op: Op, *, padding_config: Sequence[tuple[int, int, int]]) -> Rule:
    value, (result,) = op.inputs[0], op.outputs
    changed = [dim for dim, widths in enumerate(padding_config) if any(widths)]

    def run(site: Site, x: Any, fill: Any) -> Sequence[Any]:
        config = list(padding_config)
        for dim in set(site.split_dims(-1)).intersection(changed):
            (before, _, gap), rows = config[dim], site.local_shape(-1)[dim]
            if site.axes(0, dim):
                x, widths = fetch_dilated(site, x, dim, -int(before), rows, rows, int(gap) + 1, fill)
                config[dim] = (*widths, gap)
            else:  # a single row, which every device has
                along = [rows if d == dim else 1 for d in range(x.ndim)]
                row = lax.broadcasted_iota(np.int32, along, dim) + site.offset(-1, dim)
                x, config[dim] = jnp.where(row == before, x, fill), (0, 0, 0)
        return site.bind(x, fill, padding_config=tuple(config))

    in_phase = lambda dim: lambda parts: -(-result.shape[dim] // parts) % (padding_config[dim][2] + 1) == 0
    return Rule(
        ([dims(value), []], [dims(result)]),
        exchanged=[dim for dim in changed if value.shape[dim] > 1],
        whole=[dim for dim in changed if result.shape[dim] == 1],
        fits={dim: in_phase(dim) for dim in changed if value.shape[dim] > 1},
        linear=[0, 1],
        work=Work.FUSED,
        run=run,
    )


@builtin("rev", traits=Trait.MOVES)
def _reverse(op: Op, *, dimensions: Sequence[int]) -> Rule:
    (value,) = op.inputs

    def run(site: Site, x: Any) -> Sequence[Any]:
        for dim in set(site.split_dims(0)).intersection(dimensions):
            rows = x.shape[dim]
            x = fetch_window(site, 0, x, dim, value.shape[dim] - rows, -rows, rows)
        return site.bind(x)

    return Rule(([dims(value)], [dims(value)]), exchanged=dimensions, linear=[0], work=Work.FUSED, run=run)


def splice(*arrays: Any, dimension: int, pieces: Sequence[tuple[int, int, int]]) -> list[Any]:
    return [
        lax.concatenate(
            [rows_at(arrays[i], start, length, dimension) for i, start, length in pieces], dimension
        )
    ]


def slices(array: Any, *, boxes: Sequence[Box]) -> list[Any]:
    return [lax.slice(array, *box) for box in boxes]
