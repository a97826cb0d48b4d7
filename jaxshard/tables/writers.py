"""This process's open stores. Opening one again supersedes its table, and all are flushed at exit."""

from __future__ import annotations

import atexit
import os
import warnings

from jaxshard.errors import ShardingError
from jaxshard.tables import stores
from jaxshard.tables.handle import Handle

_OPEN: dict[frozenset[str], Handle] = {}
_SUPERSEDED = (
    "This Table's store, {}, was opened again by a newer Table. Use that one. If they are different tables, "
    "give each a path of its own, or a name of its own after the # of the URL."
)


def _places(location: str | list[str]) -> frozenset[str]:
    if isinstance(location, str):
        return frozenset([location])
    return frozenset(map(stores.backend("valkey").public_name, location))


def holder(location: str | list[str] | None) -> Handle | None:
    places = _places(location) if location else frozenset()
    return next((handle for held, handle in _OPEN.items() if held & places and not handle.is_closed), None)


def register(location: str | list[str] | None, handle: Handle) -> None:
    if location is not None:
        _OPEN[_places(location)] = handle
        # Registering anew puts this before the exit handlers of JAX, whose arrays it reads.
        atexit.unregister(_close_all)
        atexit.register(_close_all, os.getpid())


def supersede(handle: Handle) -> None:
    _close(handle, _SUPERSEDED.format(handle.backing.store.name))


def _close(handle: Handle, reason: str) -> None:
    try:
        if not handle.backing.problem:
            handle.flush()
    except (ShardingError, RuntimeError) as error:
        warnings.warn(f"The store {handle.backing.store.name} is left dirty: {error}", stacklevel=2)
    handle.close(reason)


def _close_all(opener: int) -> None:
    if os.getpid() == opener:
        for handle in _OPEN.values():
            if not handle.is_closed:
                _close(handle, "The process is ending.")
