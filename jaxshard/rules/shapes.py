"""Operations that rearrange dimensions without reordering any one of them."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

from jaxshard.ir.program import Op, Shape
from jaxshard.ir.traits import Trait
from jaxshard.rules.rule import Rule, Work, builtin, dims
from jaxshard.rules.site import Site, with_local_shape

_REARRANGES = Trait.MOVES | Trait.REARRANGES | Trait.KEEPS_ZEROS | Trait.ODD


@builtin("broadcast_in_dim", traits=_REARRANGES)
def _broadcast(op: Op, *, broadcast_dimensions: Sequence[int], **_: Any) -> Rule:
    factors = [broadcast_dimensions], [dims(op.outputs[0])]
    return Rule(factors, linear=[0], work=Work.VIEW, run=with_local_shape("shape"))


@builtin("transpose", traits=_REARRANGES)
def _transpose(op: Op, *, permutation: Sequence[int]) -> Rule:
    return Rule(([dims(op.inputs[0])], [permutation]), linear=[0], work=Work.FUSED)


@builtin("squeeze", traits=_REARRANGES)
def _squeeze(op: Op, *, dimensions: Sequence[int]) -> Rule:
    names = dims(op.inputs[0])
    return Rule(([names], [[dim for dim in names if dim not in dimensions]]), linear=[0], work=Work.VIEW)


@builtin("reshape", traits=_REARRANGES)
def _reshape(op: Op, *, dimensions: Sequence[int] | None, **_: Any) -> Rule:
    """Two dimensions split together if the same number of elements lies before each."""
    (x,), (result,) = op.inputs, op.outputs
    order = list(dimensions or range(x.ndim))
    read = tuple(x.shape[dim] for dim in order)
    before, after = _elements_before(read), _elements_before(result.shape)
    sizes = dict(zip(before, read))
    compound = [name for name, size in zip(after, result.shape) if sizes.get(name) != size]
    return Rule(
        ([[before[order.index(dim)] for dim in range(x.ndim)]], [[n if n in sizes else None for n in after]]),
        even=compound,
        linear=[0],
        work=Work.VIEW,
        run=with_local_shape("new_sizes"),
    )


def _elements_before(shape: Shape) -> list[Hashable]:
    return [math.prod(shape[:dim]) if size > 1 else None for dim, size in enumerate(shape)]


@builtin("stack", traits=Trait.MOVES)
def _stack(op: Op, *, axis: int) -> Rule:
    names = dims(op.outputs[0], [axis])
    part = names[:axis] + names[axis + 1 :]
    return Rule(([part] * len(op.inputs), [names]), linear=range(len(op.inputs)), work=Work.FUSED)


@builtin("unstack", traits=Trait.MOVES)
def _unstack(op: Op, *, axis: int) -> Rule:
    names = dims(op.inputs[0], [axis])
    return Rule(([names], [names[:axis] + names[axis + 1 :]] * len(op.outputs)), linear=[0], work=Work.FUSED)


@builtin("tile", traits=Trait.MOVES)
def _tile(op: Op, *, reps: Sequence[int]) -> Rule:
    names = dims(op.inputs[0], [dim for dim, count in enumerate(reps) if count != 1])
    return Rule(([names], [names]), linear=[0], work=Work.FUSED)


@builtin("offload")
def _offload(op: Op, **_: Any) -> Rule:
    return Rule(([dims(op.inputs[0])], [dims(op.inputs[0])]), work=Work.OFFLOAD)


@builtin("iota", traits=Trait.PLAIN | Trait.ANY_WIDTH)
def _iota(op: Op, *, dimension: int, **_: Any) -> Rule:
    def run(site: Site) -> Sequence[Any]:
        if site.axes(0, dimension):
            return [site.positions(0, dimension).astype(op.outputs[0].dtype)]
        return site.bind(shape=site.local_shape(0))

    return Rule(([], [dims(op.outputs[0])]), work=Work.VIEW, run=run)


@builtin("empty", traits=Trait.PURE | Trait.TOTAL)
def _empty(op: Op, **_: Any) -> Rule:
    return Rule(([], [dims(op.outputs[0])]), work=Work.VIEW, run=with_local_shape("shape"))
