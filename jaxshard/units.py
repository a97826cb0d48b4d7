"""Counts, sizes and times as people write them."""

import re
from numbers import Integral

from jaxshard.errors import ShardingError

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def is_whole_number(number: object) -> bool:
    return isinstance(number, Integral) and not isinstance(number, bool)


def parse_bytes(size: float | str, name: str) -> int:
    """Reads a count of bytes, or a text such as "16GiB" or "80 GB". `name` is for the error."""
    count: object = size
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        power = " kmgt".index((match[2] or " ").lower())
        count = float(match[1]) * (1024 if match[3] else 1000) ** power
    if isinstance(count, str | bool) or not hasattr(count, "__float__") or not 1 <= float(count) < 2**63:
        raise ShardingError(
            f'{name} is {size!r}. Give a positive number of bytes, or a size such as "16GiB".'
        )
    return int(float(count))


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} µs"
