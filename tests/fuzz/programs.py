"""A program as data: its text, its arguments and its function.

Its family decides how its results are judged:

    moved     any bits of any dtype are only moved, and must arrive as they were
    whole     integers, or floats that hold small whole numbers, NaN and infinities: no order of a sum rounds
    rounded   any floats, through continuous operations only
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from fuzz.nestings import NESTINGS
from fuzz.steps import ENDINGS, STEPS, finite
from jax import lax


class Nested(NamedTuple):
    name: str
    count: int
    block: Block


type Block = tuple[str | Nested, ...]


@dataclass(frozen=True)
class Program:
    seed: int
    family: str
    dtype: str
    shape: tuple[int, int]
    data: str
    block: Block
    ending: str
    cast: str | None
    mesh: tuple[int, ...] | None
    hardware: str | None  # a profile's name, "free links" or "random plan"
    slowdown: int  # the profile's rates are divided by this, so that small arrays are priced as large ones
    is_optimized: bool

    def __str__(self):
        slowed = f" / {self.slowdown}" if self.slowdown > 1 else ""
        return "\n".join([
            f"seed {self.seed}: {self.family} {self.dtype}{list(self.shape)}, data: {self.data}",
            f"mesh: {self.mesh or 'default'}, hardware: {self.hardware or 'default'}{slowed}, "
            f"XLA: {'optimized' if self.is_optimized else 'unoptimized'}",
            *_lines(self.block, "    "),
            f"    return {self.ending}" + (f", as {self.cast}" if self.cast else ""),
        ])  # fmt: skip

    @property
    def needs_x64(self):
        return self.dtype in ("int64", "uint64", "float64", "complex128")

    def arguments(self):
        rng, dtype = np.random.default_rng(self.seed), jnp.dtype(self.dtype)
        x, y = DATA[self.data](rng, (2, *self.shape), dtype).astype(dtype)
        return x, y, rng.integers(-1, 10, self.shape, np.int32)

    def function(self):
        """Works in whatever dtype its arguments have, so float64 gives the reference."""

        def program(x, y, k):
            x = self._run(self.block, x, y, k, spare=1 if ENDINGS[self.ending].needs else 0)
            results = jax.tree.leaves(ENDINGS[self.ending].apply(x, y, k))
            return [result.astype(self.cast) for result in results] if self.cast else results

        return program

    def _run(self, block, x, y, k, spare):
        """Tames `x` before its type would round it, and leaves room for `spare` more growth."""
        room = 2 if x.dtype.itemsize >= 4 and x.size < 200 else 1
        left = room
        for step in block:
            needed = room if isinstance(step, Nested) else min(STEPS[step].growth, room)
            if needed > left:
                x, left = self._tamed(x), room
            if isinstance(step, Nested):
                inner = lambda *xyk, step=step: self._run(step.block, *xyk, spare=room)
                x = NESTINGS[step.name].apply(inner, step.count, x, y, k)
                left -= min(NESTINGS[step.name].growth, room)
            else:
                x, left = STEPS[step].apply(x, y, k), left - needed
        return self._tamed(x) if spare > left else x

    def _tamed(self, x):
        if self.family == "rounded":
            return jnp.sin(x)
        if jnp.iscomplexobj(x):
            return lax.complex(_small(x.real), _small(x.imag))
        return _small(x) if jnp.issubdtype(x.dtype, jnp.floating) else x


@jax.custom_vjp
def _small(x):
    return lax.rem(finite(x), jnp.asarray(3, x.dtype))


_small.defvjp(lambda x: (_small(x), None), lambda _, cotangent: (_small(cotangent),))


def _lines(block, indent):
    for step in block:
        if isinstance(step, Nested):
            yield f"{indent}{step.name} ({step.count}):"
            yield from _lines(step.block, indent + "    ")
        else:
            yield indent + step


def _sprinkled(rng, values, specials, share):
    return np.where(rng.random(values.shape) < share, rng.choice(specials, values.shape), values)


def _any_integers(rng, shape, dtype):
    if dtype == np.bool_:
        return rng.random(shape) < 0.5
    limits, wide = jnp.iinfo(dtype), np.uint64 if dtype == np.uint64 else np.int64
    values = rng.integers(limits.min, limits.max, shape, wide, endpoint=True)
    return _sprinkled(rng, values, np.array([limits.min, limits.max, 0], wide), 0.2)


def _any_floats(rng, shape, dtype):
    parts = _sprinkled(rng, rng.standard_normal((*shape, 2)), [np.nan, np.inf, -np.inf, -0.0, -0.0, 0.0], 0.3)
    return parts.view(np.complex128)[..., 0] if dtype.kind == "c" else parts[..., 0]


def _whole(rng, shape, dtype):
    values = rng.integers(-2, 3, shape)
    return values + 1j * rng.integers(-2, 3, shape) if dtype.kind == "c" else values


def _whole_with_specials(rng, shape, dtype):
    values = _sprinkled(rng, _whole(rng, shape, dtype), [-0.0], 0.1)
    return _sprinkled(rng, values, [np.nan, np.inf, -np.inf], 4 / values.size)


def _cancelling(rng, shape, dtype):
    """Large terms of `x`, and so of `x.T @ y`, cancel between the first rows and the last."""
    x, y = rng.standard_normal(shape)
    half = len(x) // 2
    large = {2: 8, 4: 1e3, 8: 1e6}[dtype.itemsize] * rng.standard_normal(x[:half].shape)
    x[:half] += large
    x[-half:] -= large
    y[-half:] = y[:half]
    return np.stack([x, y])


def _normal_with_nan(rng, shape, dtype):
    return _sprinkled(rng, rng.standard_normal(shape), [np.nan], 2 / np.prod(shape))


DATA = {
    "any integers": _any_integers,
    "any floats": _any_floats,
    "whole": _whole,
    "whole, NaN, inf and -0": _whole_with_specials,
    "normal": lambda rng, shape, dtype: rng.standard_normal(shape),
    "normal and NaN": _normal_with_nan,
    "cancelling": _cancelling,
}
