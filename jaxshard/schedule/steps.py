"""The explicit list of what each device does. The plan's figures and the program both come from it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jaxshard.collectives.routes import Hop
from jaxshard.cost.traffic import Transfer
from jaxshard.ir.layout import Grid, Layout
from jaxshard.ir.program import Shape, Value
from jaxshard.ir.source import Source
from jaxshard.rules.rule import Work
from jaxshard.rules.site import Site


@dataclass(slots=True, eq=False)
class Buffer:
    """One device's shard of a value."""

    value: Value
    layout: Layout
    shape: Shape

    @staticmethod
    def of(value: Value, layout: Layout, grid: Grid) -> Buffer:
        return Buffer(value, layout, layout.local_shape(value.shape, grid))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.value.dtype.itemsize

    @property
    def struct(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.value.dtype)

    def __repr__(self) -> str:
        return self.layout.describe(self.value)


@dataclass(slots=True, eq=False)
class Step:
    """`run(*bodies, *inputs)` gives the outputs, with each body passed as a function of shards."""

    name: str
    run: Callable[..., Sequence[Any]]
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    source: Source
    work: Work = Work.KERNEL
    seconds: float = 0.0  # without its bodies'
    transfers: tuple[Transfer, ...] = ()
    reason: str = ""  # for the transfers
    site: Site | None = None  # of an operation with a rule
    hop: Hop | None = None  # of a reshard
    bodies: tuple[Schedule, ...] = ()
    trips: int = 1
    has_effects: bool = False
    carried: range = range(0)  # the inputs of a loop that its first outputs replace
    # Of a blockwise step: seconds of arrivals and of departures, before its trips, beside each, and after.
    stages: tuple[tuple[float, float], ...] = ()


@dataclass(frozen=True, eq=False)
class Schedule:
    """Steps read `inputs`, earlier outputs, and the whole buffers of constants."""

    inputs: tuple[Buffer, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Buffer, ...]

    def walk(self, trips: int = 1) -> Iterator[tuple[Step, int]]:
        """Every step with the number of times that it runs. Of branches, only the costliest counts."""
        for step in self.steps:
            yield step, trips
            bodies = [max(step.bodies, key=Schedule._burden)] if step.name == "cond" else step.bodies
            for body in bodies:
                yield from body.walk(trips * step.trips)

    def every_step(self) -> Iterator[Step]:
        for step in self.steps:
            yield step
            for body in step.bodies:
                yield from body.every_step()

    @property
    def seconds(self) -> float:
        return sum([step.seconds * trips for step, trips in self.walk()])

    @property
    def wire_bytes(self) -> int:
        return sum([transfer.bytes * trips for step, trips in self.walk() for transfer in step.transfers])

    def _burden(self) -> tuple[int, float]:
        return self.wire_bytes, self.seconds


def without_unused(inputs: Sequence[Buffer], steps: Sequence[Step], outputs: Sequence[Buffer]) -> Schedule:
    needed, kept = set(outputs), []
    for step in reversed(steps):
        if step.has_effects or not needed.isdisjoint(step.outputs):
            needed.update(step.inputs)
            kept.append(step)
    return Schedule(tuple(inputs), tuple(reversed(kept)), tuple(outputs))
