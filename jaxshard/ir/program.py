"""The small immutable program that every stage after tracing works on."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxshard.ir.source import Source

Shape = tuple[int, ...]


class Value:
    """An array of the single-device program. `constant` holds its contents if they are known."""

    __slots__ = ("constant", "dtype", "ndim", "shape", "size")

    def __init__(self, shape: Shape, dtype: Any, constant: np.ndarray | None = None) -> None:
        self.shape, self.dtype, self.constant = shape, dtype, constant
        self.ndim, self.size = len(shape), math.prod(shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def struct(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)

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

    Three operations have `regions`, and their `apply` takes a function for each before the arrays:

    - `scan` takes `consts` constants, `carries` carried values, then the stacked ones.
    - `while` takes `consts` constants, then the carried values. Its test and its body take them all.
      The test may give one answer for each row; the body then leaves the finished rows as they are.
    - `cond` takes the branch number, then the operands that every branch takes.
    """

    name: str
    params: Mapping[str, Any]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    apply: Callable[..., Sequence[Any]]
    source: Source
    regions: tuple[Program, ...] = ()
    has_effects: bool = False

    def signature(self) -> Hashable:
        """Equal for operations that differ only in which arrays they read."""
        operands = [(v.shape, v.dtype) if v.constant is None else v for v in self.inputs]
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
