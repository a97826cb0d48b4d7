"""From what the user gave as `store` to an open store."""

import importlib
import os
from collections.abc import Sequence
from typing import Any

import jax

from jaxshard.disk import is_url
from jaxshard.errors import ShardingError
from jaxshard.tables.stores import Store
from jaxshard.tables.stores.cached_store import CachedStore
from jaxshard.tables.stores.memory_store import MemoryStore

Location = str | os.PathLike[str] | Sequence[str] | None


def parse(location: Location) -> str | list[str] | None:
    """A folder's real path, the servers' URLs, or None for host memory."""
    if location is None:
        return None
    if isinstance(location, str | os.PathLike) and (text := os.fsdecode(location)):
        return [text] if is_url(text) else os.path.realpath(text)
    if isinstance(location, list | tuple) and location and all(is_url(str(url)) for url in location):
        return list(map(str, location))
    raise ShardingError(
        f"store is a {type(location).__name__} that names no store. Give None, a path, a URL such as "
        '"valkey://127.0.0.1:6379", or a list of such URLs.'
    )


def backend(library: str) -> Any:
    """The module of the store that is built on `library`, which is also the name of its extra."""
    try:
        importlib.import_module(library)
    except ImportError as error:
        raise ShardingError(
            f"This store needs {library}, which is an extra. Run: pip install {library}"
        ) from error
    return importlib.import_module(f"{__package__}.{library}_store")


def open_store(location: str | list[str] | None, rows: int | None, host_cache: int) -> Store:
    if location is None:
        return MemoryStore(rows)
    if isinstance(location, str):
        return CachedStore(backend("lmdb").LmdbStore(location, jax.process_index()), host_cache)
    return backend("valkey").ValkeyStore(location, jax.process_index())
