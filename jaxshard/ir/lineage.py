"""Pairs a result with the argument that it replaces: the one it follows from most directly.

New weights are one subtraction away from the old weights, and several operations away from the old momentum.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from jaxshard.ir.program import Op, Program
from jaxshard.ir.traits import Trait

_NEAREST = 4  # origins kept for a value, which keeps the walk linear

type Origins = dict[int, int]  # argument -> the number of operations since, nearest first
type Group = Sequence[int]  # the positions of arrays that pair together, as the leaves of a subtree do


def origins_of(program: Program, arguments: Collection[int]) -> list[Origins]:
    """For each result, those of `arguments` from which it follows entry by entry."""
    return _followed(program, [{i: 0} if i in arguments else {} for i in range(len(program.inputs))])


def successors(program: Program, arguments: Iterable[int], results: Iterable[int]) -> dict[int, int]:
    """Result -> the argument of its shape and dtype that it replaces, among these."""
    news = [[j] for j in results]
    wanted = {program.outputs[j].struct for (j,) in news}
    olds = [[i] for i in arguments if program.inputs[i].struct in wanted]
    origins = origins_of(program, {i for (i,) in olds})
    for (j,) in news:
        is_alike = lambda i: program.inputs[i].struct == program.outputs[j].struct  # noqa: B023
        origins[j] = {i: distance for i, distance in origins[j].items() if is_alike(i)}
    return {new[0]: old[0] for old, new in nearest_pairs(olds, news, origins)}


def nearest_pairs(
    olds: Sequence[Group], news: Sequence[Group], origins: Sequence[Origins]
) -> Iterator[tuple[Group, Group]]:
    """Pairs groups of arguments with groups of results that follow from them, the most direct first."""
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


def _followed(program: Program, inputs: Sequence[Origins]) -> list[Origins]:
    known = {value: origins for value, origins in zip(program.inputs, inputs) if origins}
    for op in program.ops:
        if not known.keys().isdisjoint(op.inputs):
            parents = _parents(op, [known.get(value, {}) for value in op.inputs])
            known.update((result, _next(each)) for result, each in zip(op.outputs, parents) if any(each))
    return [known.get(value, {}) for value in program.outputs]


def _parents(op: Op, operands: list[Origins]) -> list[list[Origins]]:
    """For each result, the origins of what it follows from."""
    if op.regions:
        found = [_followed(body, op.control.entering(operands)) for body in op.control.bodies(op.regions)]
        found.append([operands[i] for i in op.control.carried])  # a carry follows from its first value
        return [[each[i] for each in found if i < len(each)] for i in range(len(op.outputs))]
    if op.name == "optimization_barrier":
        return [[origins] for origins in operands]
    if op.has(Trait.MULTIPLIES):
        return []
    return [[origins for v, origins in zip(op.inputs, operands) if v.size == out.size] for out in op.outputs]


def _next(parents: Sequence[Origins]) -> Origins:
    ranked = sorted([(distance, argument) for origins in parents for argument, distance in origins.items()])
    nearest: Origins = {}
    for distance, argument in ranked[:_NEAREST]:
        nearest.setdefault(argument, distance + 1)
    return nearest
