"""The options of one node of the search graph, and the links between nodes."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxshard.ir.layout import PENDING, WHOLE, Grid, Layout
from jaxshard.ir.program import Value
from jaxshard.rules.choices import Choices, local_bytes

# The weight in memory of a value that is gone before the peak or made after it. Some others like it
# are there at the peak, so it cannot be free.
PASSING = 1 / 32


@dataclass(frozen=True, eq=False)
class Labels:
    """Shared by all nodes of one kind. A node has a *slot* for each value that it takes or gives."""

    states: np.ndarray  # [slot, label, mesh axis]
    seconds: np.ndarray  # [label]
    held: np.ndarray  # [label]: bytes, weighted by how likely they are to be held at the peak
    choices: Choices | None = None
    numbers: Sequence[int] = ()  # the choice behind each label
    fixed: Layout | None = None  # a pin, whose axes may be in an order that states cannot express


class Link(NamedTuple):
    """Shared by all edges of one kind: a value goes from one slot to another `trips` times."""

    source: Labels
    source_slot: int
    target: Labels
    target_slot: int
    nbytes: int
    trips: float
    weight: float  # of the copy's bytes, if the layouts differ
    on_host: bool
    sum_weight: float  # of the target's bytes, if the source is pending: a sum waits as its reader wants it


def op_labels(choices: Choices, trips: float, weights: Sequence[float], is_pending: bool) -> Labels:
    """`is_pending` says whether an operand may be pending; if none may, there is nothing to pass on."""
    passes_on = [i for i, way in enumerate(choices.ways) if PENDING in way.states and max(way.states) < 0]
    numbers = np.flatnonzero(is_pending | ~np.isin(choices.picks, passes_on).any(1))
    states, first = choices.states[:, numbers], len(choices.op.inputs)
    held = np.zeros(len(numbers))
    for slot, weight in enumerate(weights, first):
        nbytes = local_bytes(choices.values[slot], states[slot], choices.grid.sizes)
        held += np.where((states[slot] == PENDING).any(-1), min(weight, PASSING), weight) * nbytes
    seconds = (choices.compute_seconds + choices.exchange_seconds)[numbers] * trips
    return Labels(states, seconds, held, choices, numbers.tolist())


class Place(NamedTuple):
    """Where a value rests: an argument, a result, a loop's operand, or storage between readers."""

    weight: float = 0.0
    may_be_pending: bool = False
    must_divide: bool = False
    seconds_a_byte: float = 0.0
    stacked: int | None = None  # with this many rows in front, the value is a second slot
    tested_dims: int = 0  # a loop's test has an answer for each of these leading ones; they are a second slot
    fixed: Layout | None = None
    open_dims: tuple[int, ...] = ()  # dimensions that `fixed` leaves to the search


def place_labels(value: Value, place: Place, grid: Grid) -> Labels:
    free = [WHOLE, *(dim for dim, size in enumerate(value.shape) if size > 1 and value.size)]
    options = [free + [PENDING] * place.may_be_pending] * len(grid.names)
    if place.fixed is not None:
        opened = [WHOLE, *(dim for dim in place.open_dims if dim in free)]
        options = [opened if state == WHOLE else [state] for state in place.fixed.states(grid)]
    states = np.array(list(itertools.product(*options)), np.int8)
    nbytes = local_bytes(value, states, grid.sizes)
    if place.must_divide and place.fixed is None:
        divides = nbytes * np.where(states >= 0, grid.sizes, 1).prod(-1) == value.nbytes
        states, nbytes = states[divides], nbytes[divides]
    slots = [states] if place.stacked is None else [states, states + (states >= 0)]
    if place.tested_dims:
        slots.append(np.where((states >= 0) & (states < place.tested_dims), states, WHOLE))
    held = place.weight * nbytes * (place.stacked or 1)
    return Labels(
        np.stack(slots), place.seconds_a_byte * nbytes, held, fixed=None if place.open_dims else place.fixed
    )
