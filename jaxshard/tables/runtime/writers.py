"""A store has one writer. Opening it again closes the older table, and all are flushed at exit."""

import atexit
import contextlib
import os
import warnings
from collections.abc import Callable

from jaxshard.errors import ShardingError
from jaxshard.tables.records import FirstRows
from jaxshard.tables.runtime import workers
from jaxshard.tables.runtime.backing import Backing
from jaxshard.tables.runtime.exclusion import exclusive
from jaxshard.tables.runtime.handle import Handle
from jaxshard.tables.stores.opening import backend, open_store

_OPEN: dict[frozenset[str], Handle] = {}
_SUPERSEDED = (
    "This Table's store, {}, was opened again by a newer Table. Use that one. If they are different tables, "
    "give each a path of its own, or a name of its own after the # of the URL."
)


def _places(location: str | list[str]) -> frozenset[str]:
    if isinstance(location, str):
        return frozenset([location])
    return frozenset(map(backend("valkey").place_of, location))


def holder(location: str | list[str] | None) -> Handle | None:
    places = _places(location) if location else frozenset()
    return next(
        (handle for held, handle in list(_OPEN.items()) if held & places and not handle.is_closed), None
    )


def open_table(
    location: str | list[str] | None,
    rows: int | None,
    first_rows: FirstRows,
    host_cache: int,
    allow_dirty: bool,
    make: Callable[[Backing], Handle],
) -> Handle:
    while (old := holder(location)) is not None:
        with old.lock:
            _supersede(old, rows, first_rows)
    with contextlib.ExitStack() as undo:
        with workers.together():
            store = undo.enter_context(contextlib.closing(open_store(location, rows, host_cache)))
        backing = Backing(store, rows, first_rows)
        backing.read_header(allow_dirty)
        handle = make(backing)
        undo.pop_all()
    if location is not None:
        _OPEN[_places(location)] = handle
        # Registering anew puts this before the exit handlers of JAX, whose arrays it reads.
        atexit.unregister(_flush_all)
        atexit.register(_flush_all, os.getpid())
    return handle


def _supersede(old: Handle, rows: int | None, first_rows: FirstRows) -> None:
    # A mistake in the new table must not cost the old one.
    store = old.backing.store
    Backing(store, rows, first_rows).check(old.backing.description(), f"The store {store.name}")
    try:
        if not old.backing.problem:
            old.flush()
    except ShardingError as error:
        raise ShardingError(
            f"An earlier Table has rows for this store that it cannot write. {error} To drop them, call "
            "its close(discard=True)."
        ) from error
    old.close(_SUPERSEDED.format(store.name))


def refuse_rows(handle: Handle) -> None:
    with exclusive(handle), workers.together():
        if handle.backing.steps or next(handle.backing.store.scan(), None) is not None:
            raise ShardingError(
                f"The store {handle.backing.store.name} has rows already, which from_array would overwrite. "
                "Open it with Table(dim, rows, store=...), or name an empty one."
            )


def _flush_all(opener: int) -> None:
    handles = list(_OPEN.values()) if os.getpid() == opener else []
    with exclusive(*handles):
        for handle in (handle for handle in handles if not handle.backing.problem):
            try:
                handle.flush()
            except (ShardingError, RuntimeError) as error:
                warnings.warn(f"The store {handle.backing.store.name} is left dirty: {error}", stacklevel=1)
