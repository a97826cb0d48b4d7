"""A plan as HTML: no scripts, nothing fetched, and the colours of the page around it."""

import textwrap
from collections.abc import Sequence
from importlib import resources
from typing import Any

from jaxshard.plan.records import Collective, Line, Listing
from jaxshard.plan.views import figures
from jaxshard.plan.views.folding import Leaves, weights
from jaxshard.plan.views.markup import Markup, joined, tag
from jaxshard.plan.views.reading import Reading, counted, percent
from jaxshard.units import format_bytes, format_seconds

_FIRST_ROWS = 12  # of a long table, before the reader asks for all
_FIRST_TIMELINES = 3
_HEAD = (
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    '<meta name="color-scheme" content="light dark"><style>body { margin: 2em auto; padding: 0 1em; '
    "max-width: 1000px }</style>"
)


def document(reading: Reading) -> str:
    head = tag("head", Markup(_HEAD), tag("title", reading.title))
    return f"<!doctype html>\n{tag('html', head, tag('body', Markup(fragment(reading))), lang='en')}\n"


def fragment(reading: Reading) -> str:
    sections = {
        "What to try next": reading.advice and tag("ul", [tag("li", text) for text in reading.advice]),
        "Arguments and results": _layouts(reading),
        "Your source": _source(reading),
        "Collectives": _collectives(reading),
        "Pairwise exchanges and rings": _exchanges(reading),
        "Memory over the call": _memory(reading),
    }
    parts = [
        tag("details", tag("summary.heading", name), body, open="") for name, body in sections.items() if body
    ]
    return _styled(tag("div.title", reading.title), _verdict(reading), parts)


def side_by_side(names: Sequence[str], rows: Sequence[Sequence[str]], notes: Sequence[str]) -> str:
    head = tag("tr", tag("th"), [tag("th.number", name) for name in names])
    body = [tag("tr", tag("td", title), [tag("td.number", cell) for cell in cells]) for title, *cells in rows]
    return _styled(
        tag("div.scroll", tag("table.narrow", head, body)), [tag("p.quiet", note) for note in notes]
    )


def _styled(*parts: Any) -> str:
    style = resources.files().joinpath("page.css").read_text("utf-8")
    # The last two classes stop a notebook from typesetting the user's dollar signs.
    root = "div.jaxshard-plan.tex2jax_ignore.mathjax_ignore"
    return str(tag(root, tag("style", Markup(" ".join(style.split()))), parts))


def _verdict(reading: Reading) -> Markup:
    plan = reading.plan
    waiting, seconds = plan.communication_seconds, plan.seconds
    card = lambda name, figure, bar, remark: tag("div", name, tag("b", figure), bar, tag("div.quiet", remark))
    return tag(
        "div.verdict",
        card("Time", format_seconds(seconds), _bar(seconds, compute=seconds - waiting, send=waiting),
             "predicted for one call on the busiest device"),
        card("Communication", percent(waiting, seconds), _bar(seconds, send=waiting), reading.traffic),
        card("Peak memory", format_bytes(plan.peak_bytes), _bar(plan.memory_limit, held=plan.peak_bytes),
             reading.against_limit),
    )  # fmt: skip


def _layouts(reading: Reading) -> list[Any]:
    grid = reading.machine.grid
    axes = dict(zip(grid.names, grid.sizes))
    drawn = figures.drawn_axes(axes)

    def cells(row: Leaves) -> list[Any]:
        picture = None if row.like else figures.placement(row.first, drawn)
        return [row.path, row.layout, picture, format_bytes(row.bytes), row.remark]

    key = "A block's colour marks the devices (dots) that hold it. A grey array is whole on every device."
    if drawn != axes:
        key += f" The mesh is drawn as {' by '.join(map(str, drawn.values()))}."
    columns = {"Path": "code", "Layout": "code.whole", "Array, devices": "text", "On a device": "number"}
    rows = reading.arguments + reading.results
    remarks = *reading.argument_remarks, *reading.result_remarks, *reading.table_updates
    return [
        tag("p.quiet", key),
        _table({**columns, "": "quiet.whole"}, list(map(cells, rows)), weights(rows)),
        [tag("p.quiet", text) for text in remarks],
    ]


def _source(reading: Reading) -> list[Markup]:
    plan = reading.plan
    costs = {line.source: line for line in plan.lines}
    most = max((line.seconds for line in plan.lines), default=0)

    def row(number: int, text: str, cost: Line | None, is_after_gap: bool) -> Markup:
        figures_ = cost and [
            tag("td.meter", _bar(most, compute=cost.compute_seconds, send=cost.communication_seconds)),
            tag("td.number", format_seconds(cost.seconds)),
            tag("td.number", format_bytes(cost.wire_bytes) if cost.wire_bytes else None),
        ]
        code = tag("td.number.quiet", number), tag("td.code.listed", text)
        return tag("tr.gap" if is_after_gap else "tr", code, figures_ or tag("td", colspan=3))

    def listed(listing: Listing) -> Markup:
        found = [costs.get(f"{listing.file}:{number}") for number in listing.numbers]
        seconds = sum(cost.seconds for cost in found if cost)
        gaps = [False] + [b - a > 1 for a, b in zip(listing.numbers, listing.numbers[1:])]
        texts = textwrap.dedent("\n".join(listing.texts)).split("\n")
        name = reading.short(f"{listing.file}:1").removesuffix(":1")
        return tag(
            "details",
            tag("summary", tag("span.code", name), f", {percent(seconds, plan.seconds)} of the time"),
            tag("div.scroll", tag("table.listing", map(row, listing.numbers, texts, found, gaps))),
            open="" if seconds >= plan.seconds / 10 else None,
        )

    legend = "A line's time and bytes received are summed over all its uses and their gradients."
    parts = [
        tag("p.quiet", _key(compute="computing", send="communicating"), legend),
        *map(listed, plan.listings),
    ]
    if (unplaced := costs.get("")) and unplaced.seconds >= plan.seconds / 200:
        share = percent(unplaced.seconds, plan.seconds)
        parts.append(tag("p.quiet", f"{share} of the time has no line of yours."))
    return parts if plan.listings else []


def _collectives(reading: Reading) -> Markup | None:
    def cells(row: Collective) -> list[str]:
        figures_ = format_bytes(row.bytes), f"{row.count:,}", format_seconds(reading.seconds_of(row))
        return [row.kind, "*".join(row.axes), *figures_, row.source, row.reason]

    numbers = dict.fromkeys(["Received", "Launches", "Time"], "number")
    columns = {
        "Kind": "code.whole",
        "Axes": "code.whole",
        **numbers,
        "Line": "code.whole",
        "Reason": "reason",
    }
    rows = reading.collectives
    return _table(columns, list(map(cells, rows)), list(map(reading.seconds_of, rows))) if rows else None


def _exchanges(reading: Reading) -> list[Any]:
    drawn = []
    for each in sorted(reading.plan.exchanges, key=lambda each: -each.count * each.seconds):
        caption = tag("span.code", reading.short(each.source)), f", {each.count:,} in a call: {each.reason}"
        drawn.append([tag("p", caption), figures.timeline(each)])
    key = _key(**{"send": "sending operands", "compute": "computing", "return": "returning results"})
    shown, rest = drawn[:_FIRST_TIMELINES], drawn[_FIRST_TIMELINES:]
    return drawn and [
        tag("p.quiet", key, "One device's predicted time, block by block."),
        shown,
        rest and tag("details", tag("summary.quiet", f"{len(rest)} shorter"), rest),
    ]


def _memory(reading: Reading) -> list[Markup]:
    plan = reading.plan
    cells = [[row.layout, format_bytes(row.bytes), reading.short(row.source)] for row in plan.held_at_peak]
    columns = {"Most memory at the peak": "code.whole", "On a device": "number", "From": "code"}
    return [figures.memory_chart(plan.memory, plan.memory_limit), _table(columns, cells, [])]


def _table(columns: dict[str, str], rows: Sequence[Sequence[Any]], ranks: Sequence[float]) -> Markup:
    """`columns` maps titles to classes. Of many rows the heaviest show, and the rest open below them."""
    head = tag("tr", [tag("th.number" if kind == "number" else "th", name) for name, kind in columns.items()])
    body = [tag("tr", [tag(f"td.{kind}", cell) for cell, kind in zip(row, columns.values())]) for row in rows]
    table = lambda chosen: tag("div.scroll", tag("table", head, [body[i] for i in sorted(chosen)]))
    if len(rows) <= 1.5 * _FIRST_ROWS:
        return table(range(len(rows)))
    ranked = sorted(range(len(rows)), key=lambda i: -ranks[i])
    rest = tag("summary.quiet", counted(len(rows) - _FIRST_ROWS, "smaller row"))
    return joined([table(ranked[:_FIRST_ROWS]), tag("details", rest, table(ranked[_FIRST_ROWS:]))])


def _bar(whole: float | None, **parts: float) -> Markup:
    shares = {kind: min(part / whole, 1) for kind, part in parts.items() if whole and part > 0}
    return tag("div.bar", [tag(f"span.{kind}", style=f"width:{share:.1%}") for kind, share in shares.items()])


def _key(**names: str) -> Markup:
    return joined([tag(f"span.swatch.{kind}"), name, ". "] for kind, name in names.items())
