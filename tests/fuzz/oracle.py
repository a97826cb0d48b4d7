"""Says how split results differ from those of one device."""

from collections import Counter

import jax.numpy as jnp
import numpy as np

# An error may be this many times one device's, plus this many times the effect of nudging the arguments.
_SLACK = 4
_NUDGE = 4  # in units of the last place
_NUDGED_RUNS = 4


def unequal(got, want, sees_signs):
    """A mask of the entries that differ. All NaNs are alike."""
    if got.dtype.kind == "c":
        return unequal(got.real, want.real, sees_signs) | unequal(got.imag, want.imag, sees_signs)
    if not jnp.issubdtype(got.dtype, jnp.floating):
        return got != want
    got, want = got.astype(np.float64), want.astype(np.float64)
    differs = (got != want) | (sees_signs & (np.signbit(got) != np.signbit(want)))
    return differs & ~(np.isnan(got) & np.isnan(want))


def references(in_float64, args):
    """For each result, its value in float64 and the largest error that rounding explains.

    Rounding in a sum is like a small relative change in each term, so nudged arguments show its size.
    """
    *floats, k = args
    nudge = _NUDGE * max(float(jnp.finfo(floats[0].dtype).eps), 1e-14)
    rng = np.random.default_rng(0)

    def run(nudge):
        nudged = [x.astype(np.float64) * (1 + nudge * rng.uniform(-1, 1, x.shape)) for x in floats]
        return [np.asarray(result) for result in in_float64(*nudged, k)]

    runs = zip(run(0), *(run(nudge) for _ in range(_NUDGED_RUNS)))
    return [
        (exact, _largest(np.stack(nudged) - exact) + nudge * _largest(exact) / 2) for exact, *nudged in runs
    ]


def too_far(got, want, exact, rounding):
    """A mask of the entries that are much further from float64 than one device and rounding explain."""
    last_place = float(jnp.finfo(got.dtype).eps) * np.abs(exact)
    got, want = got.astype(np.float64), want.astype(np.float64)
    bound = _SLACK * (_largest(want - exact) + rounding) + last_place
    return unequal(got, want, sees_signs=False) & ~(np.isfinite(want) & (np.abs(got - exact) <= bound))


def _largest(values):
    return np.abs(values[np.isfinite(values)]).max(initial=0)


def describe(wrong, got, want):
    first = tuple(np.argwhere(wrong)[0].tolist())
    return f"{wrong.sum()} of {wrong.size} entries differ. At {first}: {got[first]}, not {want[first]}"


def calls_differ(got, want, family):
    """Compares callbacks' operands, in any order. Of rounded ones, only the shapes can be compared."""

    def count(calls):
        return Counter((kind, x.shape, _contents(x) if family != "rounded" else None) for kind, x in calls)

    if (extra := count(got) - count(want)) | (missing := count(want) - count(got)):
        return f"of {len(want)} callbacks, {missing.total()} are missing, and {extra.total()} others fired"
    return None


def _contents(x):
    if jnp.issubdtype(x.dtype, jnp.inexact):
        x = np.nan_to_num(x.astype(np.complex128), nan=1e300) + 0
    return tuple(x.ravel().tolist())
