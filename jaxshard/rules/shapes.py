"""Transposes, broadcasts, stacks and tiles; arrays made from nothing; and copies to and from the host."""

from collections.abc import Sequence
from typing import Any

from jaxshard.ir.program import Op
from jaxshard.ir.traits import Trait
from jaxshard.rules.rule import Rule, Work, builtin, dims
from jaxshard.rules.site import Site, with_local_shape

REARRANGES = Trait.MOVES | Trait.REARRANGES | Trait.KEEPS_ZEROS | Trait.ODD


@builtin("broadcast_in_dim", traits=REARRANGES)
def _broadcast(op: Op, *, broadcast_dimensions: Sequence[int], **_: Any) -> Rule:
    factors = [broadcast_dimensions], [dims(op.outputs[0])]
    return Rule(factors, linear=[0], work=Work.VIEW, run=with_local_shape("shape"))


@builtin("transpose", traits=REARRANGES)
def _transpose(op: Op, *, permutation: Sequence[int]) -> Rule:
    return Rule(([dims(op.inputs[0])], [permutation]), linear=[0], work=Work.FUSED)


@builtin("squeeze", traits=REARRANGES)
def _squeeze(op: Op, *, dimensions: Sequence[int]) -> Rule:
    names = dims(op.inputs[0])
    return Rule(([names], [[dim for dim in names if dim not in dimensions]]), linear=[0], work=Work.VIEW)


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
