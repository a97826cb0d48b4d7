"""Finds what a call spends on moving values out of, or into, the layouts that the caller fixed."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from jaxshard.plan.places import portable
from jaxshard.plan.records import PinCost
from jaxshard.rules.rule import Work
from jaxshard.schedule.steps import Buffer, Step


def pin_costs(
    steps: Sequence[tuple[Step, int]], arguments: Mapping[Buffer, str], results: Mapping[Buffer, str]
) -> tuple[PinCost, ...]:
    """`arguments` and `results` name the buffers whose layouts are fixed."""
    inner = {s: portable(str(s.source)) for s, _ in steps if s.name == "sharding_constraint"}
    if not (arguments or results or inner):
        return ()
    after = _followed(steps, {**arguments, **{s.outputs[0]: name for s, name in inner.items()}}, True)
    before = _followed(steps[::-1], {**results, **{s.inputs[0]: name for s, name in inner.items()}}, False)
    costs: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for step, trips in steps:
        if step.transfers and step.site is None and not step.bodies:
            total = sum(buffer.nbytes for buffer in step.inputs) or 1
            for old, new in _passed_on(step):
                if name := before.get(new) or after.get(old):
                    share = trips * old.nbytes / total
                    costs[name][0] += share * sum(transfer.bytes for transfer in step.transfers)
                    costs[name][1] += share * step.seconds
    return tuple(PinCost(name, round(count), seconds) for name, (count, seconds) in costs.items())


def _followed(
    steps: Iterable[tuple[Step, int]], names: dict[Buffer, str], is_forward: bool
) -> dict[Buffer, str]:
    for step, _ in steps:
        for old, new in _passed_on(step):
            known, other = (old, new) if is_forward else (new, old)
            if known in names:
                names.setdefault(other, names[known])
    return names


def _passed_on(step: Step) -> list[tuple[Buffer, Buffer]]:
    """The operands that a step only moves, casts or maps. A pending sum is due whatever is pinned."""
    arrays = [buffer for buffer in step.inputs if buffer.value.ndim]
    if step.site is None:
        pairs = [(old, new) for old, new in zip(step.inputs, step.outputs) if old.value is new.value]
    elif len(arrays) == 1 and step.work in (Work.VIEW, Work.FUSED):
        pairs = [(arrays[0], new) for new in step.outputs]
    else:
        pairs = []
    return [(old, new) for old, new in pairs if not old.layout.pending]
