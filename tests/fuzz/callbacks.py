"""Callbacks that record what they are called with."""

import contextlib

import jax
import numpy as np
from jax.experimental import io_callback

_calls = []


@contextlib.contextmanager
def recording():
    """Gives a list, which afterwards holds each call's kind and operand."""
    _calls.clear()
    yield (calls := [])
    jax.effects_barrier()
    calls += _calls


def _reversing(kind):
    def callback(x):
        _calls.append((kind, np.array(x)))
        return np.asarray(x)[::-1].copy()

    return callback


def pure(x):
    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return jax.pure_callback(_reversing("pure_callback"), like, x, vmap_method="sequential")


def io(x):
    return io_callback(_reversing("io_callback"), jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def debug(x):
    jax.debug.callback(lambda x: _calls.append(("debug.callback", np.array(x))), x)
    return x
