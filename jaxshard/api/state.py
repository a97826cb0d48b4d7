"""Pairs each result with the argument that it replaces, so that state goes out as it came in."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from jaxshard.api.arguments import Tree
from jaxshard.ir.lineage import Group, Origins, nearest_pairs, origins_of
from jaxshard.ir.program import Program, Value


def pair(
    program: Program, arguments: Tree, results: Tree, donated: frozenset[int]
) -> tuple[dict[int, int], set[int]]:
    """Result -> argument, and the arguments that are state: weights are, but not beside their gradients.

    Larger subtrees pair first, and donated arguments before the others. Unless they are donated, there must
    be as many subtrees of a form on each side.
    """
    before, after = _subtrees(arguments, program.inputs), _subtrees(results, program.outputs)
    forms = sorted((form for form in after if form in before), key=lambda form: -len(after[form][0]))
    wanted = {(value.shape, value.dtype) for value in program.outputs}
    starts = {i for i, value in enumerate(program.inputs) if (value.shape, value.dtype) in wanted}
    origins = origins_of(program, starts) if forms else []
    pairs: dict[int, int] = {}
    taken: set[int] = set()
    for must_be_donated in (True, False):
        for form in forms:
            olds = [
                o for o in before[form] if taken.isdisjoint(o) and donated.issuperset(o) == must_be_donated
            ]
            news = [new for new in after[form] if not any(i in pairs for i in new)]
            if must_be_donated or len(olds) == len(news):
                for old, new in _matches(olds, news, origins):
                    pairs.update(zip(new, old))
                    taken.update(old)
    return pairs, {old for new, old in pairs.items() if old in donated or old in origins[new]}


def _matches(olds: list[Group], news: list[Group], origins: Sequence[Origins]) -> list[tuple[Group, Group]]:
    """First the results that follow from an argument, then the rest in order."""
    found = list(nearest_pairs(olds, news, origins))
    paired_olds, paired_news = ({pair[side][0] for pair in found} for side in (0, 1))
    rest = zip(
        (old for old in olds if old[0] not in paired_olds), (n for n in news if n[0] not in paired_news)
    )
    return [*found, *rest]


def _subtrees(tree: Tree, values: Sequence[Value]) -> Mapping[Any, Sequence[Group]]:
    """By form, which is structure, shapes and dtypes. A parent comes before its children."""
    numbers: list[Any] = list(range(len(values)))
    for position, _ in tree.others:
        numbers.insert(position, None)
    types, found = [(value.shape, value.dtype) for value in values], defaultdict(list)

    def walk(treedef: Any, first: int) -> None:
        if arrays := [i for i in numbers[first : first + treedef.num_leaves] if i is not None]:
            found[treedef, *[types[i] for i in arrays]].append(arrays)
            for child in treedef.children():
                walk(child, first)
                first += child.num_leaves

    walk(tree.treedef, 0)
    return found
