"""Pairs each result with the argument that it replaces, so that state goes out as it came in."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxshard.api.arguments import Tree
from jaxshard.ir.program import Program, Value

_NEAREST = 4  # origins kept for a value, which keeps the walk linear
_MIXING = ("dot_general", "conv_general_dilated")

Origins = dict[int, int]  # argument -> the number of operations since
Subtree = list[int]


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
    starts = [{i: 0} if (v.shape, v.dtype) in wanted else {} for i, v in enumerate(program.inputs)]
    origins = _origins(program, starts) if forms else []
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


def _matches(
    olds: list[Subtree], news: list[Subtree], origins: Sequence[Origins]
) -> Iterator[tuple[Subtree, Subtree]]:
    """First the results that follow most directly from an argument, then the rest in order."""
    free_olds, free_news = dict(enumerate(olds)), dict(enumerate(news))
    places = {argument: (i, leaf) for i, old in enumerate(olds) for leaf, argument in enumerate(old)}
    closeness: dict[tuple[int, int], float] = defaultdict(float)
    for j, new in enumerate(news):
        for leaf, result in enumerate(new):
            for argument, distance in origins[result].items():
                if argument in places and places[argument][1] == leaf:
                    closeness[places[argument][0], j] += 1 / (1 + distance)
    for i, j in sorted(closeness, key=lambda match: (-closeness[match], match)):
        if i in free_olds and j in free_news:
            yield free_olds.pop(i), free_news.pop(j)
    yield from zip(free_olds.values(), free_news.values())


def _subtrees(tree: Tree, values: Sequence[Value]) -> Mapping[Any, list[Subtree]]:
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


def _origins(program: Program, inputs: Sequence[Origins]) -> list[Origins]:
    """For each result, the arguments from which it follows entry by entry."""
    known = {value: origins for value, origins in zip(program.inputs, inputs) if origins}
    for op in program.ops:
        if op.name in _MIXING or not (sources := [value for value in op.inputs if value in known]):
            continue
        if op.regions:
            operands = [known.get(value, {}) for value in op.inputs[op.name == "cond" :]]
            found = [_origins(region, operands) for region in op.regions[op.name == "while" :]]
            if op.name != "cond":  # a carry follows from its first value, whatever the body does
                found.append(operands[op.params["consts"] :][: op.params.get("carries")])
            parents = [[each[i] for each in found if i < len(each)] for i in range(len(op.outputs))]
        elif op.name == "optimization_barrier":
            parents = [[known.get(value, {})] for value in op.inputs]
        else:
            parents = [[known[v] for v in sources if v.size == result.size] for result in op.outputs]
        known.update((result, _next(each)) for result, each in zip(op.outputs, parents) if any(each))
    return [known.get(value, {}) for value in program.outputs]


def _next(parents: Sequence[Origins]) -> Origins:
    ranked = sorted([(distance, argument) for origins in parents for argument, distance in origins.items()])
    nearest: Origins = {}
    for distance, argument in ranked[:_NEAREST]:
        nearest.setdefault(argument, distance + 1)
    return nearest
