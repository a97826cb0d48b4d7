"""Some arguments need work on the host before each call, as a table needs its rows fetched.

Such a kind of argument takes over the calls that hold one. The decorator knows no more of it than this.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

from jaxshard.api.arguments import Structure
from jaxshard.driver.options import Options
from jaxshard.plan import Plan


class Runner(Protocol):
    """Serves a function at one set of shapes, on flat arrays. `Executable` is the plain one."""

    def call_for(self, arrays: Sequence[Any]) -> Callable[[list[Any]], Any]: ...
    def plan(self, arrays: Sequence[Any]) -> Plan: ...
    def lower(self) -> Any: ...
    def place(self, arrays: Sequence[Any]) -> list[Any]: ...
    def check(self, arrays: Sequence[Any], tolerance: float | None) -> None: ...


class ArgumentKind(Protocol):
    """Each parallelized function has one of each kind. `runner` gives None if no argument is of the kind."""

    def runner(self, arrays: Sequence[Any], structure: Structure) -> Runner | None: ...
    def prefetch[Batch](self, batches: Iterable[Batch]) -> Iterator[Batch]: ...
    def cache_clear(self) -> None: ...


KINDS: list[Callable[[Callable[..., Any], Options], ArgumentKind]] = []
