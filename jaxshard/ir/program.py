"""A function as a list of operations on arrays: a jaxpr with its calls inlined and its details dropped."""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import numpy as np

from jaxshard import jax_internals
from jaxshard.ir.regions import Control
from jaxshard.ir.source import Source
from jaxshard.ir.traits import NO_TRAITS, TRAITS, Trait

type Shape = tuple[int, ...]


class Value:
    """An array of the single-device program. `constant` holds its contents if they are known."""

    __slots__ = ("constant", "dtype", "ndim", "on_host", "shape", "size")

    def __init__(
        self, shape: Shape, dtype: Any, constant: np.ndarray | None = None, on_host: bool = False
    ) -> None:
        self.shape, self.dtype, self.constant, self.on_host = shape, dtype, constant, on_host
        self.ndim, self.size = len(shape), math.prod(shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def struct(self) -> jax.ShapeDtypeStruct:
        return jax_internals.struct(self.shape, self.dtype, self.on_host)

    def __repr__(self) -> str:
        return f"{dtype_name(self.dtype)}[{', '.join(map(str, self.shape))}]"


def dtype_name(dtype: Any) -> str:
    name = str(dtype)
    for long, short in (("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c")):
        name = name.replace(long, short)
    return name


@dataclass(slots=True, eq=False)
class Op:
    """One operation: `apply(*arrays, **params)` computes its list of results on one device.

    A loop or branch has `regions`. Its `apply` is a `Control`, which takes a function for each of them first.
    """

    name: str
    params: Mapping[str, Any]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    apply: Callable[..., Sequence[Any]]
    source: Source
    regions: tuple[Program, ...] = ()
    has_effects: bool = False

    @property
    def control(self) -> Control:
        assert isinstance(self.apply, Control)
        return self.apply

    @property
    def traits(self) -> Trait:
        if self.regions:
            inner = (op.traits for region in self.regions for op in region.ops)
            return self.control.traits(functools.reduce(operator.and_, inner, Trait.PLAIN))
        stated = TRAITS.get(self.name, NO_TRAITS)
        return stated if isinstance(stated, Trait) else stated(self)

    @property
    def accumulators(self) -> range:
        """The positions of the operands that it only adds to."""
        return range(self.has(Trait.ACCUMULATES) * (1 + self.has(Trait.COMMUTES)))

    def has(self, traits: Trait) -> bool:
        return not traits._value_ & ~self.traits._value_  # several times faster than `in`

    def signature(self) -> Hashable:
        """Equal for operations that differ only in which arrays they read."""
        operands = [(v.shape, v.dtype, v.on_host) if v.constant is None else v for v in self.inputs]
        return (self.name, self.apply, *self.params.items(), *operands, *self.regions)


@dataclass(frozen=True, eq=False)
class Program:
    """Operations in order. They read `inputs`, earlier results and constants, and nothing else."""

    inputs: tuple[Value, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Value, ...]

    def walk(self) -> Iterator[Op]:
        """Every operation, those of regions included."""
        for op in self.ops:
            yield op
            for region in op.regions:
                yield from region.walk()

    def __call__(self, *arrays: Any) -> list[Any]:
        """Runs on one device."""
        known = dict(zip(self.inputs, arrays, strict=True))
        read = lambda value: known[value] if value.constant is None else value.constant
        for op in self.ops:
            known.update(zip(op.outputs, op.apply(*op.regions, *map(read, op.inputs), **op.params)))
        return [read(value) for value in self.outputs]


class _Node(Protocol):
    inputs: tuple[Any, ...]
    outputs: tuple[Any, ...]
    has_effects: bool


def needed_for[Node: _Node](nodes: Sequence[Node], wanted: Iterable[Any], effects: bool = True) -> list[Node]:
    """The operations or steps that the `wanted` arrays depend on, and those with side effects, in order."""
    needed, kept = set(wanted), []
    for node in reversed(nodes):
        if (effects and node.has_effects) or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    return kept[::-1]
