"""A plan for the terminal."""

import itertools
import math
import re
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from jaxshard.plan.views.folding import Leaves, weights
from jaxshard.plan.views.reading import Reading, percent
from jaxshard.units import format_bytes, format_seconds

WIDTH = 100
HEIGHT = 40
_INDENT = "  "
_QUOTED_KEY = re.compile(r"\['([\w./]+)'\]")
_SPACE_IN_SHAPE = re.compile(r"(?<=,) (?=[^\[\]]*\])")


class _Row(NamedTuple):
    lines: list[str]
    weight: float  # the lightest rows give way first


class _Section(NamedTuple):
    heading: str
    rows: list[_Row]
    claim: int  # its share of a full screen


def as_text(reading: Reading, is_full: bool) -> str:
    plan = reading.plan
    share = percent(plan.communication_seconds, plan.seconds)
    head = [
        f"{reading.title}, predicted for one call on the busiest device",
        f"  time    {format_seconds(plan.seconds)}, {share} of it communication: {reading.traffic}",
        f"  memory  {format_bytes(plan.peak_bytes)} at the peak, {reading.against_limit}",
    ]
    lines = [line for text in head for line in _wrapped(text, WIDTH, _INDENT * 2)]
    arguments = _leaves(reading.arguments) + _sentences(reading.argument_remarks, math.inf)
    results = _leaves(reading.results) + _sentences(reading.result_remarks, math.inf)
    results += _sentences(reading.table_updates)
    sections = [
        _Section("Arguments: layout, and bytes on a device", arguments, 5),
        _Section("Results", results, 2),
        _Section("Collectives: axes, bytes received, launches, line and reason", _collectives(reading), 6),
        _Section("To try", _sentences(reading.advice), 2),
    ]
    sections = [section for section in sections if section.rows]
    room = HEIGHT - len(lines) - 2 * len(sections)
    is_whole = is_full or sum(len(row.lines) for section in sections for row in section.rows) <= room
    shown = [set(range(len(s.rows))) for s in sections] if is_whole else _fitted(sections, room - 1)
    for section, chosen in zip(sections, shown):
        part = f" ({len(chosen)} of {len(section.rows)} rows)" if len(chosen) < len(section.rows) else ""
        lines += ["", section.heading + part]
        lines += [line for i in sorted(chosen) for line in section.rows[i].lines]
    if not is_whole:
        lines.append("Those are the rows that matter most. For all of them: print(plan.text(full=True))")
    return "\n".join(lines)


def _fitted(sections: Sequence[_Section], room: int) -> list[set[int]]:
    """The rows that fit: each time, the heaviest of the section that has had least of its claim."""
    waiting = [sorted(enumerate(section.rows), key=lambda entry: -entry[1].weight) for section in sections]
    shown: list[set[int]] = [set() for _ in sections]
    used = [0] * len(sections)
    fits = lambda n: waiting[n] and len(waiting[n][0][1].lines) <= room - sum(used)
    while candidates := list(filter(fits, range(len(sections)))):
        n = min(candidates, key=lambda n: used[n] / sections[n].claim)
        position, row = waiting[n].pop(0)
        shown[n].add(position)
        used[n] += len(row.lines)
    return shown


def _leaves(rows: Sequence[Leaves]) -> list[_Row]:
    cells = [[row.path, row.layout, format_bytes(row.bytes), row.remark] for row in rows]
    dotted = [[_QUOTED_KEY.sub(r".\1", cell) for cell in row] for row in cells]
    lines = _shortest(table(cells, "<<><"), table(dotted, "<<><"))
    return list(map(_Row, lines, weights(rows)))


def _collectives(reading: Reading) -> list[_Row]:
    cells = [
        [row.kind, "*".join(row.axes), format_bytes(row.bytes), f"x{row.count}", row.source, row.reason]
        for row in reading.collectives
    ]
    reasons_below = [
        head + _wrapped(_INDENT * 3 + row[-1], WIDTH, _INDENT * 3)
        for head, row in zip(table([row[:-1] for row in cells], "<<>><"), cells)
    ]
    lines = _shortest(table(cells, "<<>><<"), reasons_below)
    return list(map(_Row, lines, map(reading.seconds_of, reading.collectives)))


def _shortest(*forms: list[list[str]]) -> list[list[str]]:
    return min(forms, key=lambda rows: sum(map(len, rows)))


def _sentences(texts: Sequence[str], weight: float = 0) -> list[_Row]:
    return [_Row(_wrapped(_INDENT + text, WIDTH, _INDENT * 2), weight) for text in texts]


def table(rows: Sequence[Sequence[str]], alignments: str) -> list[list[str]]:
    """The lines of each row. The widest columns wrap, so that nothing is cut."""
    widths = [max(len(printable(cell)) for cell in column) or 1 for column in zip(*rows)]
    while sum(widths) + len(_INDENT) * len(widths) > WIDTH:
        widths[widths.index(max(widths))] -= 1
    return [
        [
            "".join(f"{_INDENT}{part:{a}{w}}" for part, a, w in zip(parts, alignments, widths)).rstrip()
            for parts in itertools.zip_longest(*map(_wrapped, row, widths), fillvalue="")
        ]
        for row in rows
    ]


def _wrapped(text: str, width: int, indent: str = "") -> list[str]:
    """Breaks a line between shapes and not inside them."""
    tied = _SPACE_IN_SHAPE.sub("\0", printable(text))
    lines = textwrap.wrap(tied, width, subsequent_indent=indent, break_on_hyphens=False)
    return [line.replace("\0", " ") for line in lines]


def printable(text: str) -> str:
    """A name must not be able to steer the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
