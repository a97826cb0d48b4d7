"""Loops and branches. Each runs smaller programs, its *regions*, under some `Control`.

A control says which operands the regions take, which of those are carried from trip to trip or taken a row
at a time, and how often a region runs. That is all that the other stages ask, so a new kind of region is one
more subclass here.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import lax

from jaxshard.ir.traits import Trait

type Region = Callable[..., Sequence[Any]]

UNKNOWN_TRIPS = 16  # what a `while` counts as in costs and in plans


@dataclass(frozen=True, kw_only=True)
class Control:
    """Operands come in this order: `selectors`, `consts`, `carries`, and any stacked ones.

    Every region takes all but the selectors. The results are the carries, and then the bodies' other results.
    """

    selectors: ClassVar[int] = 0  # they choose what runs, so all devices must have them whole
    tests: ClassVar[int] = 0  # the leading regions that say whether to go on; the others are *bodies*
    runs_one_body: ClassVar[bool] = False

    consts: int = 0
    carries: int = 0
    by_rows: tuple[int, ...] = ()  # the carries whose rows are tested one by one, and then left as they are
    length: int | None = None  # the rows of each stacked operand and result, if there are such

    def __call__(self, *regions_and_operands: Any) -> list[Any]:
        """Runs on one device, or on one device's shards, given a function for each region."""
        raise NotImplementedError

    @property
    def trips(self) -> int:
        return 1 if self.length is None else self.length

    @property
    def carried(self) -> range:
        """The positions of the operands that the first results replace."""
        first = self.selectors + self.consts
        return range(first, first + self.carries)

    @property
    def replaced(self) -> dict[int, int]:
        """Result -> the operand whose memory it can take over."""
        return dict(enumerate(self.carried))

    def is_stacked(self, operand: int) -> bool:
        return self.length is not None and operand >= self.carried.stop

    def entering[T](self, operands: Sequence[T]) -> Sequence[T]:
        """The operands that match a region's inputs."""
        return operands[self.selectors :]

    def bodies[T](self, regions: Sequence[T]) -> Sequence[T]:
        """The regions whose results match the operation's."""
        return regions[self.tests :]

    def traits(self, shared: Trait) -> Trait:
        """Given those that all operations inside share. Under `vmap`, a region may run on stale values."""
        if Trait.TOTAL not in shared:
            return shared & ~Trait.BATCHABLE
        return shared & ~Trait.TOTAL if self.tests else shared


class Call(Control):
    """Runs its one region once."""

    def __call__(self, body: Region, *operands: Any) -> list[Any]:  # type: ignore[override]
        return list(body(*operands))


@dataclass(frozen=True, kw_only=True)
class Scan(Control):
    length: int
    reverse: bool = False
    unroll: int = 1

    def __call__(self, body: Region, *operands: Any) -> list[Any]:  # type: ignore[override]
        def turn(carried: list[Any], rows: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            results = list(body(*operands[: self.consts], *carried, *rows))
            return results[: self.carries], results[self.carries :]

        initial, stacked = [operands[i] for i in self.carried], operands[self.carried.stop :]
        final, collected = lax.scan(turn, initial, stacked, self.length, self.reverse, self.unroll)
        return final + collected


@dataclass(frozen=True, kw_only=True)
class While(Control):
    """Its test may give an answer for each row, and it then goes on while any holds."""

    tests = 1

    def __call__(self, test: Region, body: Region, *operands: Any) -> list[Any]:  # type: ignore[override]
        fixed = operands[: self.consts]
        return lax.while_loop(
            lambda carried: jnp.any(test(*fixed, *carried)[0]),
            lambda carried: list(body(*fixed, *carried)),
            list(operands[self.consts :]),
        )

    @property
    def trips(self) -> int:
        return UNKNOWN_TRIPS


@dataclass(frozen=True, kw_only=True)
class Cond(Control):
    selectors = 1
    runs_one_body = True

    branches: int
    platforms: Sequence[Any] | None = None

    def __call__(self, *regions_and_operands: Any) -> list[Any]:
        regions = regions_and_operands[: self.branches]
        index, *operands = regions_and_operands[self.branches :]
        if self.platforms is None:
            return lax.switch(index, regions, *operands)
        # A branch for another platform may not even lower here, so it must stay marked as such.
        named = {name: run for names, run in zip(self.platforms, regions) for name in names or ("default",)}
        return lax.platform_dependent(*operands, **named)
