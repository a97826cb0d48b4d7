"""The options of one node of the search graph, and the links between nodes."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxshard.ir.layout import PENDING, WHOLE, Grid, Layout
from jaxshard.ir.program import Value
from jaxshard.rules.choices import Choices, Options, local_bytes

# The weight in memory of a value that is gone before the peak or made after it. Some others like it
# are there at the peak, so it cannot be free.
PASSING = 1 / 32
_MOST_LISTED = 2048
_MOST_AXES_LISTED = 4  # an exchange is traced for each subset of the axes


class Listing(NamedTuple):
    picks: np.ndarray  # [label, mesh axis]: one of that axis's options
    states: np.ndarray  # [slot, label, mesh axis]
    seconds: np.ndarray  # [label]
    held: np.ndarray  # [label]: bytes, weighted by how likely they are to be held at the peak


class Labels:
    """Shared by all nodes of one kind. A node has a *slot* for each value that it takes or gives.

    A label picks one option for each mesh axis, and label 0 picks each first one. Where the combinations are
    too many to list, labels are listed and numbered as the search comes near them.
    """

    def __init__(
        self, options: Options, listed: Callable[[Options], Listing], fixed: Layout | None = None
    ) -> None:
        self.options, self._listed = options, listed
        self.fixed = fixed  # a pin, whose axes may be in an order that states cannot express
        are_few = len(options) <= _MOST_AXES_LISTED and math.prod(map(len, options)) <= _MOST_LISTED
        self.is_complete = len(options) < 2 or are_few
        first = options if self.is_complete else tuple(some[:1] for some in options)
        self.picks, self.states, self.seconds, self.held = listed(first)
        self._along: dict[tuple[int, int], np.ndarray] = {}
        for axis in () if self.is_complete else range(len(options)):
            self.along(axis, 0)
        self.may_be_pending: list[bool] = (self.states == PENDING).any((1, 2)).tolist()  # by slot

    def along(self, axis: int, label: int) -> np.ndarray:
        """The labels that differ from `label` along `axis` at most."""
        if (axis, label) not in self._along:
            if not self.is_complete:
                others = [(pick,) for pick in self.picks[label].tolist()]
                self._add(self._listed((*others[:axis], self.options[axis], *others[axis + 1 :])))
            states = np.delete(self.states, axis, 2)
            self._along[axis, label] = np.flatnonzero((states == states[:, label, None]).all((0, 2)))
        return self._along[axis, label]

    def _add(self, more: Listing) -> None:
        is_new = ~(more.picks[:, None] == self.picks).all(-1).any(-1)
        self.picks = np.concatenate([self.picks, more.picks[is_new]])
        self.states = np.concatenate([self.states, more.states[:, is_new]], 1)
        self.seconds = np.concatenate([self.seconds, more.seconds[is_new]])
        self.held = np.concatenate([self.held, more.held[is_new]])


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
    passes_on = lambda way: PENDING in way.states and max(way.states) < 0
    ways = tuple(i for i, way in enumerate(choices.ways) if is_pending or not passes_on(way))

    def listed(options: Options) -> Listing:
        some = choices.among(options)
        held = np.zeros(len(some))
        for slot, weight in enumerate(weights, len(choices.op.inputs)):
            nbytes = local_bytes(some.values[slot], some.states[slot], some.grid.sizes)
            held += np.where((some.states[slot] == PENDING).any(-1), min(weight, PASSING), weight) * nbytes
        return Listing(some.picks, some.states, (some.compute_seconds + some.exchange_seconds) * trips, held)

    return Labels((ways,) * len(choices.grid.names), listed)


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
    listed = functools.partial(_place_listing, value, place, grid)
    return Labels(tuple(map(tuple, options)), listed, None if place.open_dims else place.fixed)


def _place_listing(value: Value, place: Place, grid: Grid, options: Options) -> Listing:
    """A place's options are its value's states."""
    states = np.array(list(itertools.product(*options)), np.int8)
    nbytes = local_bytes(value, states, grid.sizes)
    if place.must_divide and place.fixed is None:
        divides = nbytes * np.where(states >= 0, grid.sizes, 1).prod(-1) == value.nbytes
        states, nbytes = states[divides], nbytes[divides]
    slots = [states] if place.stacked is None else [states, states + (states >= 0)]
    if place.tested_dims:
        slots.append(np.where((states >= 0) & (states < place.tested_dims), states, WHOLE))
    held = place.weight * nbytes * (place.stacked or 1)
    return Listing(states, np.stack(slots), place.seconds_a_byte * nbytes, held)
