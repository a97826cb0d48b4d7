"""Names the user's lines: `file:line` as a plan stores it, and as its views show it."""

import functools
import itertools
import linecache
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from jaxshard.plan.records import Listing

_PLACE = re.compile(r"(.+?):(\d+)(: .*)?", re.DOTALL)
_LONGEST_GAP = 3  # lines that cost nothing, between two that a listing shows


def portable(place: str) -> str:
    """`file:line`, perhaps with a remark after it, relative to the working folder if it is in there."""
    found = _PLACE.fullmatch(place)
    return _file_name(found[1], os.getcwd()) + place[found.end(1) :] if found else place


def shortener(places: Iterable[str]) -> Callable[[str], str]:
    """Cuts a place's file to the least that tells it from the other places' files."""
    files = {found[1]: re.split(r"[/\\]", found[1]) for found in map(_PLACE.fullmatch, set(places)) if found}

    def shorten(place: str) -> str:
        if not (found := _PLACE.fullmatch(place)):
            return place
        parts = re.split(r"[/\\]", found[1])
        others = [other for other in files.values() if other != parts[-len(other) :]]
        count = next(n for n in range(1, len(parts) + 2) if all(o[-n:] != parts[-n:] for o in others))
        return "/".join(parts[-count:]) + place[found.end(1) :]

    return functools.cache(shorten)


def listings(places: Iterable[str]) -> tuple[Listing, ...]:
    """The text of these lines, of short gaps between them, and of the `def` lines above them."""
    numbers: dict[str, set[int]] = defaultdict(set)
    for found in filter(None, map(_PLACE.fullmatch, places)):
        numbers[found[1]].add(int(found[2]))
    return tuple(_listing(file, numbers[file]) for file in sorted(numbers))


def _listing(file: str, numbers: set[int]) -> Listing:
    text = dict(enumerate((line.rstrip() for line in linecache.getlines(file)), 1))
    shown = sorted(numbers | {header for n in numbers if (header := _header(text, n))})
    for before, after in itertools.pairwise(shown.copy()):
        gap = range(before + 1, after)
        if len(gap) <= _LONGEST_GAP and any(map(text.get, gap)):
            shown += gap
    shown.sort()
    return Listing(_file_name(file, os.getcwd()), tuple(shown), tuple(text.get(n, "") for n in shown))


def _header(text: dict[int, str], number: int) -> int | None:
    least = sys.maxsize
    for above in range(number, 0, -1):
        line = text.get(above, "")
        code = line.lstrip()
        if code and not code.startswith(("#", ")")) and len(line) - len(code) < least:
            if code.startswith(("def ", "async def ")):
                return above
            if not (least := len(line) - len(code)):
                break
    return None


@functools.cache
def _file_name(file: str, folder: str) -> str:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell and (cell := shell.compile.format_code_name(file)):
        return cell[1]  # In[3], for a file in a temporary folder
    return Path(file).relative_to(folder).as_posix() if Path(file).is_relative_to(folder) else file
