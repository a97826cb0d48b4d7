"""A plan: how one function, at one set of shapes, runs on one mesh."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from jaxshard.hardware import Hardware
from jaxshard.plan import file
from jaxshard.plan.records import Collective, Donation, Fallback, Held, Leaf, Line, TableUpdate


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
    recipe: dict[str, Any] = field(default_factory=dict)  # what `parallelize(plan=...)` replays

    @property
    def wire_bytes(self) -> int:
        """Bytes received, on a ring."""
        return sum(collective.bytes * collective.count for collective in self.collectives)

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

    def __str__(self) -> str:
        rows = [f"{leaf.path}: {leaf.layout} {leaf.note}" for leaf in self.arguments]
        rows += [f"{c.kind} {c.bytes} x{c.count} {c.source} {c.reason}" for c in self.collectives]
        return "\n".join([f"{self.seconds} s, {self.peak_bytes} B, gap {self.gap}", *rows])
