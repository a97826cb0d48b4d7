"""Runs collectives in steps beside the work that they feed or follow: pairwise exchanges and rings."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from jaxshard.cost.hardware import Machine
from jaxshard.errors import ShardingError
from jaxshard.schedule.blockwise import blockwise
from jaxshard.schedule.cuts import Cutter
from jaxshard.schedule.segments import Segment, after_arrival, before_departure, is_even, is_heavy
from jaxshard.schedule.steps import Buffer, Schedule, Step

_PAIRWISE, _RINGS = {"all_to_all"}, {"all_gather", "psum_scatter"}
_KINDS = _PAIRWISE | _RINGS
_REACH = 256  # steps from a collective to the end of its segment, which keeps the pass linear
_MOST_GROUPS = 16  # when choosing by cost: the steps are unrolled, and each is compiled
_WORTHWHILE = 0.9  # of the segment's plain time. Transfers slow the work beside them, which is not priced


class NoExchange(ShardingError):
    """A forced number of groups applies nowhere in this schedule, though it may in another candidate."""


class Overlapper:
    """The pass. It is called on each body, and remembers what became of a forced number of groups."""

    def __init__(self, machine: Machine, groups: int | None) -> None:
        self.machine, self.groups = machine, groups
        self.cutter = functools.cache(lambda count: Cutter(machine, count))
        self.has_paired = False
        self.obstacles: list[str] = []

    def __call__(self, schedule: Schedule) -> Schedule:
        seeds = {step for step in schedule.steps if step.hop and self._is_promising(step)}
        if seeds and self.machine.overlaps:
            slack = _slack(schedule.steps)
            seeds = {step for step in seeds if self._is_forced(step) or slack[step] < step.seconds}
        if not seeds:
            return schedule
        steps = list(schedule.steps)
        reads = Counter([*schedule.outputs, *(buffer for step in steps for buffer in step.inputs)])
        i = 0
        while i < len(steps):
            if steps[i] in seeds:
                seeds.remove(steps[i])
                if found := self._best(steps, i, reads):
                    i = _replace(steps, i, *found, reads)
                    continue
            i += 1
        return schedule.with_steps(steps)

    def check(self) -> None:
        if self.groups is None or self.has_paired:
            return
        why = "; ".join(list(dict.fromkeys(self.obstacles))[:3]) or (
            "the plan has no all_to_all. Pin the tokens and the experts' weights to the same mesh axis "
            "with in_shardings, if the search does not split both"
        )
        raise NoExchange(
            f"exchange_groups={self.groups} needs work between two all_to_alls that treats each token alone, "
            f"but {why}. With exchange_groups=None it is used only where it applies."
        )

    def _is_forced(self, step: Step) -> bool:
        return self.groups is not None and step.name == "all_to_all"

    def _is_promising(self, step: Step) -> bool:
        """At best the bytes' time is hidden, and each further launch waits for its latency."""
        if (
            step.name not in _KINDS
            or not step.transfers
            or step.inputs[0].value.on_host
            or not isinstance(step.inputs[0].value.dtype, np.dtype)
        ):
            return False
        if self._is_forced(step):
            return True
        machine, (_, axes, count) = self.machine, step.transfers[0]
        return machine.overlaps and count / machine.bandwidth(axes) > machine.latency(axes)

    def _best(self, steps: list[Step], i: int, reads: Counter[Buffer]) -> tuple[Segment, Step] | None:
        best, most = None, 0.0
        for segment in self._segments(steps, i):
            inside = Counter(buffer for step in segment.steps for buffer in step.inputs)
            step = blockwise(segment, lambda buffer: reads[buffer] > inside[buffer])  # noqa: B023
            if self._is_forced(steps[i]):
                return segment, step
            plain = sum(replaced.seconds for replaced in segment.steps)
            saved = _WORTHWHILE * plain - step.seconds - step.trips * step.bodies[0].seconds
            if saved > most:
                best, most = (segment, step), saved
        return best

    def _segments(self, steps: list[Step], i: int) -> Iterator[Segment]:
        seed, hop = steps[i], steps[i].hop
        assert hop is not None
        devices, ahead = self.machine.grid.count(hop.axes), steps[i : i + _REACH]
        if self.groups is not None and self._is_forced(seed):
            yield from self._forced(ahead, self.groups, devices)
            return
        for count in range(2, min(devices, _MOST_GROUPS) + 1):
            if count == devices or (hop.kind == "all_to_all" and devices % count == 0):
                kinds = _KINDS if count == devices else _PAIRWISE
                if self.groups:  # the user's number rules every all_to_all, so only rings are left to choose
                    kinds = _RINGS
                if hop.kind == "psum_scatter":
                    segment = before_departure(
                        steps[max(i - _REACH, 0) : i + 1], hop, kinds, self.cutter(count)
                    )
                else:
                    segment = after_arrival(ahead, hop, kinds, self.cutter(count))
                if seed in segment.steps and any(map(is_heavy, segment.cuts)):
                    yield segment

    def _forced(self, steps: list[Step], groups: int, devices: int) -> Iterator[Segment]:
        seed, hop = steps[0], steps[0].hop
        assert hop is not None
        place = f"the all_to_all of {seed.inputs[0]} at {seed.source}"
        if devices % groups:
            divisors = [count for count in range(1, devices + 1) if devices % count == 0]
            self.obstacles.append(
                f"{place} is over {devices} devices, which form only {divisors} equal groups"
            )
            return
        segment = after_arrival(steps, hop, _PAIRWISE, self.cutter(groups))
        has_work = seed in segment.arrivals and any(step.site for step in segment.cuts)
        if not has_work or not segment.departures:
            if not is_even(seed, hop.joined_dim, segment):
                self.obstacles.append(f"{place} joins a dimension that {devices} devices do not split evenly")
            elif stop := segment.obstacle:
                self.obstacles.append(
                    f"{stop.name} at {stop.source} needs all of dimension {hop.joined_dim} from {place}"
                )
            else:
                self.obstacles.append(f"no work and all_to_all back follow {place}")
        if has_work:  # with no way back too: the first layer's backward pass has none
            self.has_paired |= bool(segment.departures)
            yield segment


def _slack(steps: Sequence[Step]) -> dict[Step, float]:
    """Seconds of other heavy work that XLA can run beside each reshard as it is.

    So a weight is gathered during the layer before, and a gradient is summed during the next.
    """
    slack = {}
    for is_forward in (True, False):
        clock, since = 0.0, {}  # type: ignore[var-annotated]
        for step in steps if is_forward else reversed(steps):
            awaited, given = (step.inputs, step.outputs) if is_forward else (step.outputs, step.inputs)
            if step.bodies or is_heavy(step):
                start = clock = clock + step.seconds
            else:
                start = max([since.get(buffer, 0.0) for buffer in awaited], default=0.0)
            if step.hop and is_forward == (step.name != "psum_scatter"):
                slack[step] = clock - start
            for buffer in given:
                since[buffer] = max(since.get(buffer, 0.0), start)
    return slack


def _replace(steps: list[Step], seed: int, segment: Segment, merged: Step, reads: Counter[Buffer]) -> int:
    """Puts `merged` after all that it reads and before all that reads it. Gives the first changed place."""
    inside = set(segment.steps)
    places = [i for i in range(max(seed - _REACH, 0), min(seed + _REACH, len(steps))) if steps[i] in inside]
    late, before, after = set(merged.outputs), [], []
    for step in steps[places[0] : places[-1]]:
        if step in inside:
            continue
        if late.isdisjoint(step.inputs):
            before.append(step)
        else:
            after.append(step)
            late.update(step.outputs)
    steps[places[0] : places[-1] + 1] = [*before, merged, *after]
    reads.subtract(buffer for step in inside for buffer in step.inputs)
    reads.update(merged.inputs)
    return places[0]
