"""Looks one batch ahead, so that the host can fetch its rows while the devices run a step."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

_END = sentinel("_END")


@dataclass(eq=False)
class Lookahead:
    batch: Any
    following: Any

    def next_call(self, arrays: Sequence[Any], sources: Sequence[int]) -> list[Any] | None:
        """These arguments with the next batch in the place of the current one, if it gives their ids."""
        current, upcoming = jax.tree.leaves(self.batch), jax.tree.leaves(self.following)
        if self.following is _END or len(current) != len(upcoming):
            return None
        swaps = {id(old): new for old, new in zip(current, upcoming)}
        if not any(id(arrays[i]) in swaps for i in sources):
            return None
        guess = [swaps.get(id(array), array) for array in arrays]
        for i in sources:
            if isinstance(guess[i], jax.Array) and guess[i].is_deleted():
                return None
            if _form(guess[i]) != _form(arrays[i]):
                return None
        return guess


def looking_ahead(batches: Iterable[Any]) -> Iterator[Lookahead]:
    return itertools.starmap(Lookahead, itertools.pairwise(_copies(batches)))


def _copies(batches: Iterable[Any]) -> Iterator[Any]:
    """A loader may fill the same buffer again. Its error comes after `_END`, as without looking ahead."""
    try:
        for batch in batches:
            yield jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, batch)
    except Exception:
        yield _END
        raise
    yield _END


def _form(leaf: Any) -> tuple[Any, ...]:
    return type(leaf), getattr(leaf, "shape", None), getattr(leaf, "dtype", None)
