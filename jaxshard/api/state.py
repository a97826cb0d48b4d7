"""Pairs each result with the argument that it replaces, so that state goes out as it came in."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxshard.api.arguments import Tree
from jaxshard.program import Program, Value


class _Subtree(NamedTuple):
    form: Hashable  # structure, shapes and dtypes
    arrays: list[int]


def successors(program: Program, arguments: Tree, results: Tree, donated: frozenset[int]) -> dict[int, int]:
    """Result -> argument. Larger subtrees pair first, and donated arguments before the others.

    Subtrees of one form pair in order. Unless they are donated, there must be as many on each side.
    """
    pairs: dict[int, int] = {}
    before, after = _subtrees(arguments, program.inputs), _subtrees(results, program.outputs)
    for must_be_donated in (True, False):
        for form in sorted(
            after.keys() & before.keys(), key=lambda f: (-len(after[f][0]), after[f][0][0], -len(str(f)))
        ):
            taken = set(pairs.values())
            olds = [
                old
                for old in before[form]
                if taken.isdisjoint(old) and (donated >= set(old)) == must_be_donated
            ]
            news = [new for new in after[form] if pairs.keys().isdisjoint(new)]
            if must_be_donated or len(olds) == len(news):
                for old, new in zip(olds, news):
                    pairs.update(zip(new, old))
    return pairs


def _subtrees(tree: Tree, values: Sequence[Value]) -> dict[Hashable, list[list[int]]]:
    numbers: list[Any] = list(range(len(values)))
    for position, _ in tree.others:
        numbers.insert(position, None)

    def walk(treedef: Any, first: int) -> Iterator[_Subtree]:
        arrays = [i for i in numbers[first : first + treedef.num_leaves] if i is not None]
        if arrays:
            yield _Subtree((treedef, *[(values[i].shape, values[i].dtype) for i in arrays]), arrays)
            for child in treedef.children():
                yield from walk(child, first)
                first += child.num_leaves

    found = defaultdict(list)
    for form, arrays in walk(tree.treedef, 0):
        found[form].append(arrays)
    return found


def updated_arguments(program: Program, pairs: dict[int, int]) -> set[int]:
    """The arguments from which their successors follow entry by entry: weights do, but not their gradients."""
    owners = {program.inputs[argument]: argument for argument in pairs.values()}
    origins: dict[Value, frozenset[int]] = {value: frozenset([i]) for value, i in owners.items()}
    for op in program.ops:
        if op.name not in ("dot_general", "conv_general_dilated"):
            if sources := [value for value in op.inputs if value in origins]:
                for result in op.outputs:
                    if alike := [origins[value] for value in sources if value.shape == result.shape]:
                        origins[result] = alike[0].union(*alike[1:])
    return {old for new, old in pairs.items() if old in origins.get(program.outputs[new], ())}
