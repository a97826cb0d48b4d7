"""A plan: how one function, at one set of shapes, runs on one mesh."""

from dataclasses import dataclass, field
from typing import Any

from jaxshard.cost.hardware import Hardware
from jaxshard.plan import file, page
from jaxshard.plan.reading import Reading
from jaxshard.plan.records import (
    Collective,
    Donation,
    Exchange,
    Fallback,
    Held,
    Leaf,
    Line,
    Listing,
    PinCost,
    TableUpdate,
)
from jaxshard.plan.text import as_text, printable
from jaxshard.units import format_bytes, format_seconds


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """Figures are predictions for one call on the busiest device."""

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

    def save(self, path: file.AnyPath) -> None:
        """Writes the whole plan as JSON, atomically. `parallelize(plan=path)` runs it with no search."""
        file.save(self, path)

    @classmethod
    def load(cls, path: file.AnyPath) -> Plan:
        """Needs no devices: the mesh comes back abstract."""
        return file.load(cls, path)

    def save_html(self, path: file.AnyPath) -> None:
        """Writes the notebook's view as one file, which needs no network."""
        file.write_atomically(path, page.document(Reading(self)))

    def text(self, full: bool = False) -> str:
        """The terminal's view: one screen of the rows that matter most or, if `full`, all of them."""
        return as_text(Reading(self), full)

    def __str__(self) -> str:
        return self.text()

    def __repr__(self) -> str:
        reading = Reading(self)
        return printable(
            f"<Plan for {reading.title}: {format_seconds(self.seconds)}, {reading.traffic}, "
            f"{format_bytes(self.peak_bytes)} at the peak>"
        )

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """IPython's view where there is no HTML. Inside a list, a plan takes one line."""
        printer.text(str(self) if len(printer.stack) == 1 else repr(self))

    def _repr_html_(self) -> str:
        return page.fragment(Reading(self))
