"""What the processes of one job do in step. With one process, each of these is trivial."""

import contextlib
import zlib
from collections.abc import Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxshard.errors import ShardingError
from jaxshard.tables.index import spread


def is_mine(ids: np.ndarray) -> np.ndarray:
    return spread(ids, jax.process_count()) == jax.process_index()


def gathered(array: np.ndarray) -> list[np.ndarray]:
    """Every worker's array. They may differ in length, and travel as bytes so that int64 survives."""
    if jax.process_count() == 1:
        return [array]
    lengths = _stacked(np.array([len(array)]))[:, 0]
    padded = np.zeros((1 << int(lengths.max()).bit_length(), *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    return [part[:length] for part, length in zip(_stacked(padded), lengths)]


def _stacked(array: np.ndarray) -> np.ndarray:
    with jax.set_mesh(None):
        return np.array(multihost_utils.process_allgather(array.view(np.uint8))).view(array.dtype)


@contextlib.contextmanager
def together(same: np.ndarray | None = None) -> Iterator[None]:
    """If the block fails on any worker it fails on all, rather than leave the others waiting.

    The block must hold no collective. `same` are ids that all workers must agree on.
    """
    if jax.process_count() == 1:
        yield
        return
    digest = 0 if same is None else zlib.crc32(same.tobytes())
    try:
        yield
    except Exception:
        _stacked(np.array([1, digest]))
        raise
    failures, digests = _stacked(np.array([0, digest])).T
    if failures.any():
        raise ShardingError(
            f"Worker {failures.argmax()} failed, and its own error says why. This one stopped too."
        )
    if (digests != digest).any():
        raise ShardingError(
            "The workers look up different ids. Give every worker the same whole batch, or one global array "
            "from jax.make_array_from_process_local_data."
        )
