"""Folds a plan's rows, so that 96 layers read like one."""

import dataclasses
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from jaxshard.plan.records import Collective, Leaf

FEW = 10  # rows: no more than these are easier to read as they are
_NUMBER = re.compile(r"(\d+)")
_KEY = re.compile(r"""\[(?:'[^']*'|"[^"]*"|[^\]])*\]|\.(?:\w|\.\.|,)+""")


class Leaves(NamedTuple):
    """Arrays that differ only by the numbers in their paths."""

    path: str  # such as `layers[0..95]['w']`
    first: Leaf
    copies: int
    bytes: int  # of all of them, on one device
    like: str = ""  # instead, a whole subtree that lies as this earlier one does

    @property
    def layout(self) -> str:
        return f"like {self.like}" if self.like else self.first.layout

    @property
    def remark(self) -> str:
        return ", ".join(filter(None, [f"{self.copies:,} arrays" * (self.copies > 1), self.first.note]))


def fold_leaves(leaves: Sequence[Leaf], mirrors: bool = True) -> list[Leaves]:
    groups: dict[Hashable, list[Leaf]] = defaultdict(list)
    for leaf in leaves:
        name = leaf.path if len(leaves) <= FEW else without_numbers(leaf.path)
        groups[name, leaf.layout, leaf.note].append(leaf)
    rows = [
        Leaves(path_of(leaf.path for leaf in group), group[0], len(group), group[0].bytes * len(group))
        for group in groups.values()
    ]
    return _without_mirrors(rows) if mirrors and len(rows) > FEW else rows


def without_numbers(path: str) -> tuple[str, ...]:
    return tuple(_NUMBER.split(path)[::2])


def path_of(paths: Iterable[str]) -> str:
    """One path for several that differ only in their numbers."""
    columns = zip(*map(_NUMBER.split, paths))
    return "".join(_span(sorted(set(column), key=lambda text: (len(text), text))) for column in columns)


def argument_of(path: str) -> str:
    return _KEY.split(path, 1)[0]


def weights(rows: Sequence[Leaves]) -> list[float]:
    """Which rows to show first: the largest of each argument, then the others by size."""
    largest = {argument_of(row.path): row for row in sorted(rows, key=lambda row: row.bytes)}
    total = sum(row.bytes for row in rows)
    return [row.bytes + total * (largest[argument_of(row.path)] is row) for row in rows]


def fold_collectives(collectives: Iterable[Collective]) -> list[Collective]:
    """Alike collectives as one, with their counts added, where the first of them runs."""
    counts: Counter[Collective] = Counter()
    for each in collectives:
        counts[dataclasses.replace(each, count=0)] += each.count
    return [dataclasses.replace(each, count=count) for each, count in counts.items()]


def _span(numbers: Sequence[str]) -> str:
    if len(numbers) == 1:
        return numbers[0]
    strides = {int(b) - int(a) for a, b in itertools.pairwise(numbers)}
    if strides == {1}:
        return f"{numbers[0]}..{numbers[-1]}"
    if len(strides) == 1 and len(numbers) > 3:
        return f"{numbers[0]},{numbers[1]}..{numbers[-1]}"
    runs = [
        [n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda e: int(e[1]) - e[0])
    ]
    return ",".join(map(_span, runs))


def _without_mirrors(rows: list[Leaves]) -> list[Leaves]:
    """Adam's moments, say, become one row each that points to the parameters."""
    subtrees: dict[str, list[int]] = defaultdict(list)
    for i, row in enumerate(rows):
        for key in _KEY.finditer(row.path):
            subtrees[row.path[: key.start()]].append(i)
    originals: dict[Hashable, str] = {}
    kept: dict[int, Leaves] = dict(enumerate(rows))
    for prefix, members in subtrees.items():
        if len(members) > 2 and all(i in kept for i in members):
            inside = [rows[i] for i in members]
            form = tuple((row.path[len(prefix) :], row.first.layout, row.first.note) for row in inside)
            if (original := originals.setdefault(form, prefix)) != prefix:
                copies, size = sum(row.copies for row in inside), sum(row.bytes for row in inside)
                kept[members[0]] = Leaves(prefix, inside[0].first, copies, size, original)
                for i in members[1:]:
                    del kept[i]
    return list(kept.values())
