"""Works out what the terminal and the page both say of a plan: its folded rows, and what to try next."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from jaxshard.cost.hardware import Machine
from jaxshard.ir.layout import Grid
from jaxshard.plan.places import shortener
from jaxshard.plan.records import Collective, PlanRecord
from jaxshard.plan.views.folding import FEW, Leaves, argument_of, fold_collectives, fold_leaves
from jaxshard.rules.rule import RULES
from jaxshard.rules.unsplit import WHY_NO_RULE
from jaxshard.units import format_bytes, format_seconds

_WORTH_A_MENTION = 0.05  # of the time, or of the memory


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("ch") else "s")


def percent(part: float, whole: float) -> str:
    share = part / whole if whole else 0
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


class Reading:
    def __init__(self, plan: PlanRecord) -> None:
        self.plan = plan
        self.machine = Machine.of(plan.hardware, Grid.of(plan.mesh))
        self.short = shortener(f"{listing.file}:1" for listing in plan.listings)

    @property
    def title(self) -> str:
        axes = ", ".join(f"{name}={size}" for name, size in self.plan.mesh.shape.items())
        return f"{self.plan.name} on {counted(self.plan.mesh.size or 1, 'device')}" + f" ({axes})" * bool(
            axes
        )

    @property
    def traffic(self) -> str:
        plan = self.plan
        if not plan.launches:
            return "nothing is sent"
        return f"{format_bytes(plan.wire_bytes)} received in {counted(plan.launches, 'launch')}"

    @property
    def against_limit(self) -> str:
        peak, limit = self.plan.peak_bytes, self.plan.memory_limit
        return f"{percent(peak, limit)} of the {format_bytes(limit)} limit" if limit else "no limit"

    @functools.cached_property
    def arguments(self) -> list[Leaves]:
        is_said = lambda leaf: argument_of(leaf.path) in self._shared_notes
        return fold_leaves([replace(x, note="") if is_said(x) else x for x in self.plan.arguments])

    @property
    def argument_remarks(self) -> list[str]:
        return [f"All of {name}: {note}." for name, note in self._shared_notes.items()]

    @functools.cached_property
    def _shared_notes(self) -> dict[str, str]:
        """What holds for every array of a large argument is said once."""
        notes = defaultdict(list)
        for leaf in self.plan.arguments:
            notes[argument_of(leaf.path)].append(leaf.note)
        return {name: n[0] for name, n in notes.items() if len(n) > FEW and n[0] and len(set(n)) == 1}

    @functools.cached_property
    def results(self) -> list[Leaves]:
        """Those that say something new: the rest lie as the arguments that they replace."""
        layouts = {f"replaces {leaf.path}": leaf.layout for leaf in self.plan.arguments}
        return fold_leaves([leaf for leaf in self.plan.results if layouts.get(leaf.note) != leaf.layout])

    @property
    def result_remarks(self) -> list[str]:
        count = len(self.plan.results) - sum(row.copies for row in self.results)
        if count == 1:
            return ["1 result is laid out like the argument that it replaces."]
        return [f"{count:,} results are laid out like the arguments that they replace."] if count else []

    @functools.cached_property
    def collectives(self) -> list[Collective]:
        rows = fold_collectives(self.plan.collectives)
        return [replace(row, source=self.short(row.source)) for row in rows]

    def seconds_of(self, collective: Collective) -> float:
        """Of all its launches, were nothing to run beside them."""
        return collective.count * self.machine.transfer_seconds(collective.axes, collective.bytes)

    @property
    def table_updates(self) -> list[str]:
        paths = defaultdict(list)
        for table in self.plan.table_updates:
            paths["by rows" if table.by_rows else f"whole ({self.short(table.obstacle)})"].append(table.path)
        named = lambda alike: ", ".join(alike[:3]) + f" and {len(alike) - 3} more" * (len(alike) > 3)
        return [f"Updated {how}: {named(alike)}" for how, alike in paths.items()]

    @functools.cached_property
    def advice(self) -> list[str]:
        return [*self._on_fallbacks(), *self._on_pins(), *self._on_donations(), *self._on_size()]

    def _on_fallbacks(self) -> Iterator[str]:
        sizes: Counter[tuple[str, str]] = Counter()
        for fallback in self.plan.fallbacks:
            key = fallback.name, fallback.source
            sizes[key] = max(sizes[key], fallback.bytes)
        for (name, source), size in sizes.most_common():
            place = f" at {self.short(source)}" if source else ""
            why = f" ({WHY_NO_RULE[name]})" if name in WHY_NO_RULE else ""
            whole = f"so every device runs it on whole operands ({format_bytes(size)})"
            if name in RULES:
                yield f"{name}{place} has no rule that splits it{why}, {whole}."
            else:
                yield f"{name}{place} has no rule{why}, {whole}. Register one with jaxshard.rule."

    def _on_pins(self) -> Iterator[str]:
        notes = {leaf.path: leaf.note for leaf in (*self.plan.arguments, *self.plan.results)}
        groups = defaultdict(list)
        for cost in self.plan.pin_costs:
            is_leaf = cost.subject in notes
            name = argument_of(cost.subject) if is_leaf else self.short(cost.subject)
            groups[name, notes.get(cost.subject)].append(cost)
        for (name, note), costs in sorted(groups.items(), key=lambda e: -sum(c.seconds for c in e[1])):
            seconds, size = sum(cost.seconds for cost in costs), sum(cost.bytes for cost in costs)
            if seconds < _WORTH_A_MENTION * self.plan.seconds:
                break
            subject = costs[0].subject if len(costs) == 1 else f"{counted(len(costs), 'array')} of {name}"
            price = f"{format_bytes(size)} a call, {percent(seconds, self.plan.seconds)} of the time"
            if note == "as it arrived":
                yield (
                    f"The layout in which {subject} arrived moves {price}. "
                    "Try the `in_shardings` of a plan made from shapes alone."
                )
            else:
                yield f"The pin {f'on {subject}' if note else f'at {name}'} moves {price}. Try without it."

    def _on_donations(self) -> Iterator[str]:
        savings: Counter[str] = Counter()
        unused = defaultdict(list)
        for donation in self.plan.donations:
            if donation.is_donated and donation.obstacle:
                unused[argument_of(donation.path)].append(donation)
            elif not donation.is_donated and not donation.obstacle:
                savings[argument_of(donation.path)] += donation.bytes
        for name, size in savings.most_common():
            if size >= _WORTH_A_MENTION * self.plan.peak_bytes > 0:
                yield (
                    f"Donate {name} if you do not need it afterwards: "
                    f"results then reuse its {format_bytes(size)} on each device."
                )
        for donations in unused.values():
            largest = max(donations, key=lambda donation: donation.bytes)
            others = f" (and {len(donations) - 1} more)" if len(donations) > 1 else ""
            yield f"{largest.path}{others} is donated but not reused: {largest.obstacle}."

    def _on_size(self) -> Iterator[str]:
        plan = self.plan
        is_split = any(any(leaf.dims) for leaf in (*plan.arguments, *plan.results))
        if not self.machine.grid.names:
            yield "The mesh has one device. To try eight on a CPU, start Python with JAX_NUM_CPU_DEVICES=8."
        elif not is_split and not plan.collectives:
            yield "Nothing is split: every device does the whole job. Try larger arrays, or pin one."
        waiting = sum(row.count * self.machine.latency(row.axes) for row in self.collectives)
        if waiting > plan.seconds / 2:
            yield (
                f"Starting collectives takes {format_seconds(min(waiting, plan.seconds))}, most of the time. "
                "Try larger arrays, or fewer devices."
            )
