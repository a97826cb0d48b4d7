"""The rows of a plan: plain data, which a saved plan holds in full."""

from dataclasses import dataclass, field
from typing import Any

from jaxshard.cost.hardware import Hardware


@dataclass(frozen=True)
class Leaf:
    """An argument or a result."""

    path: str
    shape: tuple[int, ...]
    dims: tuple[tuple[str, ...], ...]  # the mesh axes that split each dimension, major first
    layout: str  # such as `f32[512@data, 64]`
    bytes: int  # on one device
    note: str  # such as "pinned", "as it arrived", "moved before each call", "in place" or "replaces <path>"


@dataclass(frozen=True)
class Collective:
    kind: str  # the `jax.lax` name
    axes: tuple[str, ...]
    bytes: int  # received by the busiest device each time it runs
    count: int  # loop trips
    source: str  # the user's file:line
    reason: str


@dataclass(frozen=True)
class Fallback:
    """An operation that runs on whole operands for want of a rule."""

    name: str
    source: str
    bytes: int


@dataclass(frozen=True)
class Donation:
    """An argument that is donated, or that a result replaces and so could be."""

    path: str
    bytes: int  # on one device: what donating it saves
    is_donated: bool
    obstacle: str  # why a donation goes unused; empty if it is, or would be, updated in place


@dataclass(frozen=True)
class TableUpdate:
    """An argument that the function looks rows up in and then updates."""

    path: str
    by_rows: bool
    obstacle: str  # the line and operation that keep the update dense


@dataclass(frozen=True)
class Line:
    """What one line of the user's source costs a device over a whole call."""

    source: str
    compute_seconds: float
    communication_seconds: float
    wire_bytes: int

    @property
    def seconds(self) -> float:
        return self.compute_seconds + self.communication_seconds


@dataclass(frozen=True)
class Held:
    """Alike values that are in memory at the peak."""

    layout: str  # such as `96 x f32[512@data, 64]`
    bytes: int  # of all of them
    source: str  # a line, or an argument's path


@dataclass(frozen=True)
class PinCost:
    """What a call spends on moving a value out of, or into, a layout that the caller fixed."""

    subject: str  # the path of an argument or a result, or the line of a pin inside the function
    bytes: int
    seconds: float


@dataclass(frozen=True)
class Listing:
    """The lines of one of the user's files that the plan speaks of, as they were when it was made."""

    file: str
    numbers: tuple[int, ...]
    texts: tuple[str, ...]


@dataclass(frozen=True)
class Span:
    """A stretch of one device's time in an exchange."""

    activity: str  # "send", "compute" or "return"
    step: int
    start: float  # seconds into the exchange
    seconds: float


@dataclass(frozen=True)
class Exchange:
    """A pairwise exchange or a ring, standing for all that are alike."""

    source: str
    reason: str
    count: int  # in one call
    spans: tuple[Span, ...]

    @property
    def seconds(self) -> float:
        return max((span.start + span.seconds for span in self.spans), default=0.0)


@dataclass(frozen=True, eq=False, repr=False)
class PlanRecord:
    """All that a plan says. Figures are predictions for one call on the busiest device."""

    name: str
    mesh: Any
    in_shardings: Any  # trees of NamedSharding, shaped like the arguments and the results
    out_shardings: Any
    hardware: Hardware
    memory_limit: int | None
    seconds: float
    peak_bytes: int
    gap: float | None  # how far the search's cost is above its lower bound, as a share of the bound
    arguments: tuple[Leaf, ...]
    results: tuple[Leaf, ...]
    collectives: tuple[Collective, ...]  # in program order
    fallbacks: tuple[Fallback, ...]
    donations: tuple[Donation, ...]
    table_updates: tuple[TableUpdate, ...]
    lines: tuple[Line, ...]
    memory: tuple[int, ...]  # bytes held over the call, in at most 200 equal stretches of steps
    held_at_peak: tuple[Held, ...]  # the largest few
    pin_costs: tuple[PinCost, ...]
    exchanges: tuple[Exchange, ...]
    listings: tuple[Listing, ...]
    recipe: dict[str, Any] = field(default_factory=dict)  # what `parallelize(plan=...)` replays

    @property
    def wire_bytes(self) -> int:
        """Bytes received, on a ring."""
        return sum(collective.bytes * collective.count for collective in self.collectives)

    @property
    def launches(self) -> int:
        return sum(collective.count for collective in self.collectives)

    @property
    def communication_seconds(self) -> float:
        return sum(line.communication_seconds for line in self.lines)
