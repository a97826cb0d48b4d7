"""Reshapes. A split stays wherever each device's block of elements is the same before and after.

Think of an element's row-major position as a number with mixed digits. Each edge between two dimensions, of
the operand or of the result, cuts that number, and the pieces between the cuts are its *factors*. A factor
can be split if it leads its dimension on both sides, or if earlier mesh axes split those before it
completely: on a mesh of 4 by 2, `[8192@x*y]` becomes `[4@x, 2048@y]` with nothing sent. Where the devices
do not divide a leading factor, the rows at the edges of the shards are exchanged.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from jaxshard.collectives.halo import Piece, fetch_rows
from jaxshard.ir.program import Op, Shape
from jaxshard.rules.rule import Rule, Way, Work, all_whole, builtin
from jaxshard.rules.shapes import REARRANGES
from jaxshard.rules.site import Site


@builtin("reshape", traits=REARRANGES)
def _reshape(op: Op, *, dimensions: Sequence[int] | None, **_: Any) -> Rule:
    """Each factor is named by its start: the product of the sizes before it."""
    (x,), (result,) = op.inputs, op.outputs
    before, after = _spans(x.shape, dimensions or range(x.ndim)), _spans(result.shape, range(result.ndim))
    cuts = sorted({start for start, _ in (*before.values(), *after.values())}) if x.size else []
    ways, follows = [], dict[Hashable, dict[Hashable, int]]()
    fits: dict[Hashable, Callable[[int], bool]] = {}
    for start in cuts:
        old, new = (next(dim for dim, (a, b) in spans.items() if a <= start < b) for spans in (before, after))
        first, ends = min(before[old][0], after[new][0]), (before[old][1], after[new][1])
        majors = list(itertools.pairwise(cut for cut in cuts if first <= cut <= start))
        if any(b % a for a, b in majors) or any(end % start for end in ends):
            continue
        ways.append(Way((old, new), start))
        follows[start] = {a: b // a for a, b in majors}
        if before[old] != after[new]:
            size = math.gcd(*ends) // start
            fits[start] = _dividing(size)
            if not majors and size == min(ends) // start and not dimensions:
                ways.append(Way((old, new), (start, "uneven"), exchanges=True))
                fits[start, "uneven"] = _leaving_a_remainder(size)
    return all_whole(op, others=ways, fits=fits, follows=follows, linear=[0], work=Work.VIEW, run=_run)


def _spans(shape: Shape, order: Sequence[int]) -> dict[int, tuple[int, int]]:
    """For each dimension longer than 1: the product of the sizes before it, without and with its own."""
    products = itertools.accumulate((shape[dim] for dim in order), lambda a, b: a * b, initial=1)
    return {dim: span for dim, span in zip(order, itertools.pairwise(products)) if shape[dim] > 1}


def _dividing(size: int) -> Callable[[int], bool]:
    return lambda parts: size % parts == 0


def _leaving_a_remainder(size: int) -> Callable[[int], bool]:
    return lambda parts: size > parts and size % parts > 0


def _run(site: Site, x: Any) -> Sequence[Any]:
    """An uneven factor is padded, so the longer dimension's shards must move to match the shorter one's."""
    shapes, merged = (site.shape(0), site.shape(1)), list(site.local_shape(1))
    leaving = []
    for old, new in itertools.product(site.split_dims(0), site.split_dims(1)):
        sizes, parts = (shapes[0][old], shapes[1][new]), site.parts(0, old)
        if site.axes(0, old) == site.axes(1, new) and sizes[0] != sizes[1] and min(sizes) % parts:
            rows = -(-min(sizes) // parts) * (max(sizes) // min(sizes))
            if sizes[0] > sizes[1]:
                x = _dealt(x, sizes[0], rows, old, parts, site.axes(0, old))
            else:
                leaving.append((sizes[1], merged[new], new, parts, site.axes(1, new)))
                merged[new] = rows
    (x,) = site.bind(x, new_sizes=tuple(merged))
    for case in leaving:
        x = _dealt(x, *case)
    return [x]


def _dealt(x: Any, size: int, rows: int, dim: int, parts: int, axes: tuple[str, ...]) -> Any:
    """In shards of `rows` rows."""
    return fetch_rows([x], [Piece(0, 0, size)], range(0, rows * parts, rows), rows, dim, axes)
