"""Compares a split function's results with one device's, and tells a fault from rounding.

Floats may differ by a share of their leaf's largest value. Where that is not enough, one device runs again
with other rounding, and each entry may differ as it does there. So a gradient that is zero but for rounding
passes, and so does an argmax between two sums that tie. A lost term does not.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxshard.api.one_device import on_one_device, with_other_rounding
from jaxshard.api.placing import to_host
from jaxshard.api.tracing import Traced
from jaxshard.errors import ShardingError
from jaxshard.ir.program import Program, Value
from jaxshard.ir.traits import Trait
from jaxshard.rules.effects import only_raises

_EPSILON_POWER = 0.45  # the default tolerance is a little under half of a float's digits
_NOISES, _RERUNS = 4, 128  # a float may differ by a few times the most that it moves in so many runs


def check(
    got: Sequence[Any], traced: Traced, program: Program, arrays: Sequence[Any], tolerance: float | None
) -> None:
    """Raises unless `got` is what the function gives for `arrays` on one device."""
    want, paths = on_one_device(traced.closed)(*arrays), traced.result_paths()
    shares = [eps**_EPSILON_POWER if tolerance is None else tolerance for eps in _epsilons(program)]
    noise: dict[int, Any] = dict.fromkeys(range(len(want)), 0.0)  # of the results that still differ
    # What a callback gives may differ from run to run for other reasons than rounding.
    calls_back = lambda op: op.outputs and not op.regions and (op.has_effects or op.name == "pure_callback")
    is_repeatable = not any(calls_back(op) and not only_raises(op) for op in program.walk())
    reruns = with_other_rounding(traced.closed, arrays)
    for count in itertools.count():
        errors = {i: mismatch(got[i], want[i], paths[i], shares[i], moved) for i, moved in noise.items()}
        if not (differing := [i for i, error in errors.items() if error]):
            return
        for i in differing:
            if count == _RERUNS or not is_repeatable or (tolerance is not None and _is_float(want[i])):
                raise ShardingError(errors[i])
        again = next(reruns)
        noise = {i: np.fmax(noise[i], _noise(got[i], want[i], again[i])) for i in differing}


def _epsilons(program: Program) -> list[float]:
    """For each float result, the epsilon of the narrowest float that is computed on the way; else 0."""
    own = lambda value: float(jnp.finfo(value.dtype).eps) if _is_float(value) else 0.0
    found: dict[Value, float] = {}
    for op in program.ops:
        steps = [inner for region in op.regions for inner in region.walk()] if op.regions else [op]
        rounded = [own(value) for step in steps if not step.has(Trait.COPIES) for value in step.outputs]
        worst = max([0.0, *rounded, *(found.get(value, 0.0) for value in op.inputs)])
        found.update({value: worst for value in op.outputs if own(value)})
    return [max(found.get(value, 0.0), own(value)) for value in program.outputs]


@np.errstate(invalid="ignore")
def _noise(split: Any, alone: Any, again: Any) -> np.ndarray:
    """How far other rounding moved each float. An index has no "near": only the very same one excuses it."""
    split, alone, again = map(_widened, (split, alone, again))
    return np.abs(again - alone) if _is_float(alone) else np.where(again == split, np.inf, 0)


@np.errstate(invalid="ignore")
def mismatch(split: Any, alone: Any, path: str, tolerance: float, noise: Any = 0.0) -> str | None:
    """Floats may differ by `tolerance` times the leaf's largest finite value. All else must be equal."""
    split, alone = _widened(split), _widened(alone)
    if split.shape != alone.shape:
        return f"{path} has the shape {split.shape}, but {alone.shape} on one device."
    agrees = (split == alone) | (noise == np.inf)
    if _is_float(alone):
        allowed = tolerance * np.abs(alone[np.isfinite(alone)]).max(initial=0) + _NOISES * noise
        agrees |= (np.abs(split - alone) <= allowed) | (np.isnan(split) & np.isnan(alone))
    if agrees.all():
        return None
    first = np.argwhere(~agrees)[0].tolist()
    return (
        f"{path} differs from one device's in {np.sum(~agrees)} of {agrees.size} entries. At {first} it is "
        f"{split[*first]}, not {alone[*first]}."
        + " If the function magnifies rounding, pass a larger `tolerance`."
        * _is_float(alone)
    )


def _is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def _widened(array: Any) -> np.ndarray:
    """On the host, and as at least float32 if it is a float."""
    array = to_host(array)
    return array.astype(np.float32) if _is_float(array) and array.itemsize < 4 else array
