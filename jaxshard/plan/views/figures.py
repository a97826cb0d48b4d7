"""The page's pictures, as inline SVG that takes its text colour from the page."""

import itertools
import math
from collections.abc import Mapping, Sequence

from jaxshard.plan.records import Exchange, Leaf
from jaxshard.plan.views.markup import Markup, tag
from jaxshard.units import format_bytes, format_seconds

_WIDTH, _MARGIN = 860, 76
_MOST_DEVICES = 16  # a larger mesh is drawn with shorter axes
_LANES = {"send": "links", "compute": "work", "return": "links"}


def drawn_axes(axes: Mapping[str, int]) -> dict[str, int]:
    drawn = dict(axes)
    while math.prod(drawn.values()) > _MOST_DEVICES and max(drawn.values()) > 2:
        longest = max(drawn, key=drawn.__getitem__)
        drawn[longest] = max(drawn[longest] // 2, 2)
    return drawn


def placement(leaf: Leaf, axes: Mapping[str, int]) -> Markup:
    """The array cut into coloured blocks, beside the devices in the colours of the blocks that they hold."""
    split = [dim for dim, names in enumerate(leaf.dims) if names]
    # The first split dimension runs down the picture, unless it is the array's last; the others run across.
    down = leaf.dims[split[0]] if split and split[0] < len(leaf.dims) - 1 else ()
    across = tuple(name for dim in split for name in leaf.dims[dim] if name not in down)
    rows, columns = (math.prod(axes[name] for name in names) for names in (down, across))
    height = 28 if len(leaf.shape) > 1 else 10
    width = 64 if leaf.shape else 10
    colour = lambda block: _colour(block, rows * columns) if split else "#8888"
    block_width, block_height, top = width / columns, height / rows, 14 - height / 2
    blocks = []
    for i, (row, column) in enumerate(itertools.product(range(rows), range(columns))):
        x, y = column * block_width, top + row * block_height
        blocks.append(tag("rect", x=x, y=y, width=block_width, height=block_height, fill=colour(i)))
    count = math.prod(axes.values())
    lines = min(next(iter(axes.values())), 4) if len(axes) > 1 else 1
    per_line = -(-count // lines)
    side = min(28 / lines, 96 / per_line, 12)
    for number, position in enumerate(itertools.product(*map(range, axes.values()))):
        block = 0
        for name in (*down, *across):
            block = block * axes[name] + position[list(axes).index(name)]
        line, place = divmod(number, per_line)
        x, y = 80 + (place + 0.5) * side, 14 + (line + 0.5 - lines / 2) * side
        blocks.append(tag("circle", cx=x, cy=y, r=side * 0.42, fill=colour(block)))
    return tag("svg.placement", blocks, viewBox="0 0 176 28", role="img", aria_label=leaf.layout)


def memory_chart(held: Sequence[int], limit: int | None) -> Markup:
    """A limit far above the peak is left out, or the curve would be flat."""
    peak, height = max(held), 120
    limit = limit if limit and limit < 4 * peak else None
    x = lambda i: _MARGIN + i * (_WIDTH - _MARGIN) / len(held)
    y = lambda size: 10 + height * (1 - size / (max(peak, limit or 0) or 1))
    outline = "".join(f"V{y(size):.1f}H{x(i + 1):.1f}" for i, size in enumerate(held))
    marks = [_label(_MARGIN - 6, y(size) + 4, format_bytes(size), "end") for size in {0, peak}]
    if limit:
        marks.append(tag("path.limit", d=f"M{_MARGIN},{y(limit):.1f}H{_WIDTH}"))
        marks.append(_label(_WIDTH, y(limit) - 4, f"limit {format_bytes(limit)}", "end"))
    return tag(
        "svg.chart",
        tag("path.held", d=f"M{_MARGIN},{y(0)}{outline}V{y(0)}Z"),
        tag("circle", cx=x(held.index(peak) + 0.5), cy=y(peak), r=3, fill="currentColor"),
        marks,
        _label(_MARGIN, y(0) + 15, "first operation", "start"),
        _label(_WIDTH, y(0) + 15, "last", "end"),
        viewBox=f"0 -8 {_WIDTH + 4} {height + 38}",
        role="img",
        aria_label=f"Memory over the call, {format_bytes(peak)} at the peak",
    )


def timeline(exchange: Exchange) -> Markup:
    end = exchange.seconds
    scale, tops = (_WIDTH - _MARGIN) / (end or 1), {"links": 0, "work": 28}
    parts = [_label(_MARGIN - 6, top + 16, lane, "end") for lane, top in tops.items()]
    for span in exchange.spans:
        left, width, top = _MARGIN + span.start * scale, span.seconds * scale, tops[_LANES[span.activity]]
        name = f"{span.activity} {span.step}"
        hint = tag("title", f"{name}: {format_seconds(span.seconds)}")
        parts.append(tag(f"rect.{span.activity}", hint, x=left, y=top, width=max(width - 1, 1.0), height=24))
        if width > 16:
            parts.append(_label(left + width / 2, top + 16, name if width > 72 else span.step, "middle"))
    parts += [_label(_MARGIN, 68, "0", "start"), _label(_WIDTH, 68, format_seconds(end), "end")]
    return tag("svg.chart", parts, viewBox=f"0 0 {_WIDTH + 4} 74", role="img", aria_label=exchange.reason)


def _colour(block: int, count: int) -> str:
    """Neighbours differ in lightness too, for those who cannot tell the hues apart."""
    return f"hsl({(210 + 300 * block // count) % 360},60%,{66 if block % 2 else 48}%)"


def _label(x: float, y: float, text: object, anchor: str) -> Markup:
    return tag("text", text, x=x, y=y, text_anchor=anchor)
