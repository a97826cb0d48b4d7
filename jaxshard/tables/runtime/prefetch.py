"""Looks one batch ahead, so that the host can fetch its rows while the devices run a step."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

END = object()


class Lookahead:
    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches = iter(batches)
        self._error: Exception | None = None
        self._current, self._next = END, self._pull()

    def advance(self) -> Any:
        """The next batch, or `END`. The iterator's error comes where it would without looking ahead."""
        if self._next is END and self._error is not None:
            raise self._error
        self._current, self._next = self._next, END if self._next is END else self._pull()
        return self._current

    def next_call(self, arrays: Sequence[Any], sources: Sequence[int]) -> list[Any] | None:
        """These arguments with the next batch in the place of the current one, if it gives their ids."""
        current, upcoming = jax.tree.leaves(self._current), jax.tree.leaves(self._next)
        if self._next is END or len(current) != len(upcoming):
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

    def _pull(self) -> Any:
        try:
            batch = next(self._batches, END)
        except Exception as error:
            self._error = error
            return END
        # A loader may fill the same buffer again for the batch after this one.
        return jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, batch)


def _form(leaf: Any) -> tuple[Any, ...]:
    return type(leaf), getattr(leaf, "shape", None), getattr(leaf, "dtype", None)
