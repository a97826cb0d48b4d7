"""What each device does, as a list of steps. The plan's figures and the program both come from it.

A step is data: its `action` is one of the few kinds below, and `backend.emit` alone turns it into JAX.
"""

import copy
import enum
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax

from jaxshard.collectives.blocks import Passage
from jaxshard.collectives.routes import Hop
from jaxshard.cost.traffic import Transfer
from jaxshard.ir.layout import Axes, Grid, Layout
from jaxshard.ir.program import Program, Shape, Value
from jaxshard.ir.regions import Control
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
    def device_bytes(self) -> int:
        return 0 if self.value.on_host else self.nbytes

    @property
    def struct(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.value.dtype)

    def __repr__(self) -> str:
        return self.layout.describe(self.value)


class Reshard(NamedTuple):
    """One hop for each operand. Several share a launch, so they are of one kind and along the same axes."""

    hops: tuple[Hop, ...]


class Marker(enum.Enum):
    """Steps that compute nothing."""

    PIN = "gives its operand, whose layout the user fixed"
    BARRIER = "gives its operands, and keeps XLA from merging or fusing work across it"
    WAIT = "gives its first operand once its second is there"


class Verdict(NamedTuple):
    """Whether any row of a loop's test holds, on this device or on those along `axes`."""

    axes: Axes


class Blockwise(NamedTuple):
    """Runs its body block by block, while the next block arrives and the last one's results leave.

    Its operands are the arrivals', then what all blocks share. Its results are the `kept` ones, then the
    departures'. The body takes a block of each arrival, the shared operands, and the block's number.
    """

    axes: Axes
    trips: int
    arrivals: tuple[Passage, ...]
    departures: tuple[Passage, ...]
    kept: tuple[tuple[int, int], ...]  # the cut dimension, or PENDING for a sum, and its stripes
    stages: tuple[tuple[float, float], ...]  # seconds in and out: before the trips, beside each, and after


class TakeBlock(NamedTuple):
    """One block of its first operand. The second is the block's number."""

    blocks: int
    dim: int
    stripes: int


class OnBlock(NamedTuple):
    """An operation on one block, whose number is its last operand. The site's last axis counts the blocks."""

    site: Site


type Action = Site | Reshard | Control | Marker | Verdict | Blockwise | TakeBlock | OnBlock


@dataclass(slots=True, eq=False)
class Step:
    name: str
    action: Action
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    source: Source
    work: Work = Work.KERNEL
    seconds: float = 0.0  # without its bodies'
    transfers: tuple[Transfer, ...] = ()
    reason: str = ""  # for the transfers
    bodies: tuple[Schedule, ...] = ()
    regions: tuple[Program, ...] = ()  # of a loop or branch of the program: what its bodies were made from
    has_effects: bool = False

    @property
    def site(self) -> Site | None:
        action = self.action.site if isinstance(self.action, OnBlock) else self.action
        return action if isinstance(action, Site) else None

    @property
    def hop(self) -> Hop | None:
        """Of a reshard of one array."""
        return self.action.hops[0] if isinstance(self.action, Reshard) and len(self.inputs) == 1 else None

    @property
    def control(self) -> Control | None:
        return self.action if isinstance(self.action, Control) else None

    @property
    def trips(self) -> int:
        return self.action.trips if isinstance(self.action, Control | Blockwise) else 1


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
            if step.bodies:
                for body in _counted_bodies(step):
                    yield from body.walk(trips * step.trips)

    def every_step(self) -> Iterator[Step]:
        for step in self.steps:
            yield step
            for body in step.bodies:
                yield from body.every_step()

    def everywhere(self, change: Callable[[Schedule], Schedule]) -> Schedule:
        """Applies a pass to the bodies of loops and branches, then to the schedule itself."""
        inside = lambda step: copy.replace(
            step, bodies=tuple(body.everywhere(change) for body in step.bodies)
        )
        return change(self.with_steps([inside(step) if step.bodies else step for step in self.steps]))

    def with_steps(self, steps: Iterable[Step]) -> Schedule:
        return Schedule(self.inputs, tuple(steps), self.outputs)

    @property
    def seconds(self) -> float:
        return sum([step.seconds * trips for step, trips in self.walk()])

    @property
    def wire_bytes(self) -> int:
        return sum([transfer.bytes * trips for step, trips in self.walk() for transfer in step.transfers])

    @functools.cached_property
    def burden(self) -> tuple[int, float]:
        """What branches are compared by. Kept, or each level of nested branches would triple the walk."""
        return self.wire_bytes, self.seconds


def _counted_bodies(step: Step) -> Sequence[Schedule]:
    is_choice = step.control is not None and step.control.runs_one_body
    return [max(step.bodies, key=lambda body: body.burden)] if is_choice else step.bodies
