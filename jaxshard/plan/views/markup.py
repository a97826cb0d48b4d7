"""Builds HTML in which every string is text unless this module made it."""

import html
from collections.abc import Iterable
from typing import Any


class Markup(str):
    """HTML that is already safe."""


def tag(name: str, *children: Any, **attributes: Any) -> Markup:
    """`name` may carry classes, as in "td.number". Children may be nested iterables, and None is skipped."""
    element, *classes = name.split(".")
    attributes["class"] = " ".join(classes) or None
    text = lambda value: html.escape(f"{value:.5g}" if isinstance(value, float) else str(value))
    written = "".join(
        f' {key.replace("_", "-")}="{text(value)}"' for key, value in attributes.items() if value is not None
    )
    return Markup(f"<{element}{written}>{joined(children)}</{element}>")


def joined(child: Any) -> Markup:
    if isinstance(child, Markup):
        return child
    if isinstance(child, Iterable) and not isinstance(child, str):
        return Markup("".join(map(joined, child)))
    return Markup("" if child is None else html.escape(str(child), quote=False))
