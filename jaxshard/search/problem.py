"""What the search is asked, and what it answers."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from jaxshard.cost.hardware import Machine
from jaxshard.ir.layout import Layout
from jaxshard.ir.program import Op, Value


@dataclass(frozen=True)
class Boundary:
    """The demands on a program's arguments and results, by position."""

    inputs: Mapping[int, Layout] = field(default_factory=dict)  # fixed layouts
    outputs: Mapping[int, Layout] = field(default_factory=dict)
    successors: Mapping[int, int] = field(default_factory=dict)  # result -> the argument that it replaces
    donated: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Problem:
    boundary: Boundary
    machine: Machine
    memory_limit: float | None = None
    exchange_groups: int | None = None
    platform: str = ""  # of the devices, if there are any


@dataclass(frozen=True, eq=False)
class Decisions:
    """A layout for everything. The schedule follows from these alone."""

    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]
    ops: Mapping[Op, tuple[Layout, ...]]  # the operands', then the results'
    kept: Mapping[Value, Layout]  # how a value with several readers is held between them
    # Whether to save memory: gather a value again rather than hold it, and scatter each sum when it is made.
    regathers: bool = False
