"""Draws the program of a seed."""

import random

import jax.numpy as jnp
from fuzz.internals import PROFILES
from fuzz.nestings import NESTINGS
from fuzz.programs import Nested, Program
from fuzz.steps import ENDINGS, STEPS

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
COMPLEX = ["complex64", "complex128"]
ONLY_MOVED = ["bool", "int4", "uint4", "float8_e4m3fn", "float8_e5m2"]
DTYPES = {
    "moved": INTEGERS + 3 * FLOATS + COMPLEX + ONLY_MOVED + ["bool"],
    "whole": INTEGERS + 2 * FLOATS + COMPLEX + 10 * ["float32"],
    "rounded": FLOATS + 4 * ["float32"],
}
MESHES = 4 * [None, (2,), (2,), (3,), (4,), (8,)] + [(2, 2), (2, 2), (2, 3), (4, 2), (2, 2, 2), (2, 1, 3)]


def draw(seed):
    rng = random.Random(seed)
    family = rng.choices(list(DTYPES), [2, 5, 4])[0]
    dtype = rng.choice(DTYPES[family])
    is_narrow = dtype in ("float16", "bfloat16") and family != "moved"
    size = "small" if is_narrow else rng.choices(["small", "tall", "large", "huge"], [68, 26, 5, 1])[0]
    offers, data = _offers(family, dtype, size), _data(rng, family, dtype)
    depth = 0 if size in ("large", "huge") else rng.choices([0, 1, 2, 3], [64, 29, 6, 1])[0]
    ending = _choice(rng, ENDINGS, offers) if rng.random() < (0.15 if depth else 0.45) else "x"
    block = _block(
        rng, offers, depth, [1] if size == "huge" else [1, 1, 1, 2, 2, 3] if ending == "x" else [0, 1, 1]
    )
    cast = rng.choice(_casts(offers)) if rng.random() < 0.3 else None
    if data == "cancelling" and rng.random() < 0.5:  # most steps would hide the cancellation from the sum
        block, ending = (), rng.choice(["column sums", "y.T @ x", "residual"])
        cast = rng.choice(_casts(offers))
    return Program(
        seed,
        family,
        dtype,
        _shape(rng, size, is_narrow),
        data,
        block,
        ending,
        cast,
        rng.choice(MESHES),
        *_hardware(rng, size),
        is_optimized=rng.random() < 0.03,
    )


def _offers(family, dtype, size):
    """What steps may count on: see `steps`."""
    is_float, is_wide = dtype in FLOATS, jnp.dtype(dtype).itemsize >= 4
    holds = {
        "forward": True,
        "effects": True,
        "numbers": family != "moved",
        "exact": family != "rounded",
        "rounded": family == "rounded",
        "real": dtype not in COMPLEX,
        "float": is_float and family != "moved",
        "wide": is_wide,
        "small": size == "small",
        "gradients": is_float
        and ((family == "whole" and is_wide) or (family == "rounded" and dtype != "float16")),
    }
    return {name for name in holds if holds[name]}


def _choice(rng, table, offers):
    return rng.choice([name for name, entry in table.items() if offers.issuperset(entry.needs.split())])


def _block(rng, offers, depth, lengths):
    """Nests `depth` deep."""
    steps = [_choice(rng, STEPS, offers) for _ in range(rng.choice([1, 1, 1, 1, 2] if depth else lengths))]
    if depth:
        name = _choice(rng, NESTINGS, offers)
        inner = _block(rng, offers - set(NESTINGS[name].withdraws.split()), depth - 1, [1, 1, 1, 2])
        count = rng.choice([2, 3, 4, 8] if depth == 1 else [2, 3])
        steps[rng.randrange(len(steps))] = Nested(name, count, inner)
    return tuple(steps)


def _shape(rng, size, is_narrow):
    sides = [4, 5, 6, 7, 8, 8, 9] + ([] if is_narrow else [12, 13])
    heights, widths = {
        "small": (sides, sides),
        "tall": ([48, 64, 67, 96, 250], [4, 5, 8]),
        "large": ([1024, 1031, 4096], [24, 33, 64]),
        "huge": ([32768, 32771], [32]),
    }[size]
    return rng.choice(heights), rng.choice(widths)


def _data(rng, family, dtype):
    if family == "rounded":
        return rng.choice(["normal", "normal and NaN", "cancelling"])
    if not jnp.issubdtype(jnp.dtype(dtype), jnp.inexact):
        return "any integers"
    if family == "moved":
        return "any floats"
    return "whole" if dtype in COMPLEX or rng.random() < 0.4 else "whole, NaN, inf and -0"


def _casts(offers):
    if not {"numbers", "real"} <= offers:
        return [None]
    return ["bfloat16", "float32"] + (
        ["float16", "int32", "uint8", "bool"] if "exact" in offers else ["bfloat16"]
    )


def _hardware(rng, size):
    """A name and a slowdown."""
    profile = rng.choice(list(PROFILES))
    if size in ("large", "huge"):
        return rng.choice([None, profile]), 1
    slowdown = 10 ** rng.randint(3, 5) * (1 if profile == "cpu" else 100)
    kinds = [(None, 1), (profile, 1), (profile, slowdown), ("free links", 1), ("random plan", 1)]
    return rng.choices(kinds, [14, 20, 24, 18, 24])[0]
