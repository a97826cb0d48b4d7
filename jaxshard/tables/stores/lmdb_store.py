"""Records on disk, in LMDB.

LMDB maps its file into memory, and touching a page past the file's end kills the process. So the file's
length is checked before every transaction.
"""

import contextlib
import fcntl
import itertools
import json
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import lmdb
import lmdb.verify
import numpy as np

from jaxshard.errors import ShardingError
from jaxshard.tables.stores import SCAN_IDS, WAY_OUT, DamageError
from jaxshard.tables.stores.codec import ids_of, keys_of, records_of, values_of
from jaxshard.units import format_bytes

_KEPT = "the rows that could not be written are kept in memory."
_DAMAGE = lmdb.CorruptedError, lmdb.InvalidError, lmdb.PageNotFoundError, lmdb.verify.VerifyError
_LOCKS: weakref.WeakSet[Any] = weakref.WeakSet()
# A forked child, such as a data loader, would otherwise keep a dead writer's lock.
os.register_at_fork(after_in_child=lambda: [lock.close() for lock in _LOCKS])


class LmdbStore:
    def __init__(self, folder: str, worker: int) -> None:
        self.name, self._file = folder, Path(folder, f"worker-{worker}", "data.mdb")
        self._env: Any = None  # opened on use, so that a damaged store can still be cleared
        self._map_size, self._length = 1 << 23, 0
        with self._explained():
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._lock = self._file.with_name("writer.lock").open("w")
            _LOCKS.add(self._lock)
            try:
                # Unlike `lockf`, this lock stays when the process opens the file again, as a backup does.
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._lock.close()
                raise ShardingError(
                    f"Another process is writing the store {folder}, and two writers would lose updates. "
                    "Stop that one, or give this table a store of its own."
                ) from None

    def get(self, ids: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
        with self._transaction() as txn:
            return records_of(list(map(txn.get, keys_of(ids))), width)

    def put(self, ids: np.ndarray, records: np.ndarray) -> None:
        order = np.argsort(ids)
        items = list(zip(keys_of(ids[order]), values_of(records[order])))
        self._write(lambda txn: txn.cursor().putmulti(items))

    def delete(self, ids: np.ndarray) -> None:
        self._write(lambda txn: list(map(txn.delete, keys_of(ids))))

    def scan(self) -> Iterator[np.ndarray]:
        after = b""
        while True:
            with self._transaction() as txn:
                cursor = txn.cursor()
                if not cursor.set_range(after):
                    return
                keys = list(itertools.islice(cursor.iternext(values=False), SCAN_IDS))
            yield ids_of(keys)
            after = keys[-1] + b"\0"

    def header(self) -> dict[str, Any] | None:
        with self._transaction() as txn:
            return json.loads(txn.get(b"header", b"null", db=self._headers))

    def commit(self, header: dict[str, Any]) -> None:
        with self._explained():
            self._opened().sync(True)
            self._write(lambda txn: txn.put(b"header", json.dumps(header).encode(), db=self._headers))
            self._env.sync(True)

    def clear(self, header: dict[str, Any]) -> None:
        """Replaces the file, whatever state it is in."""
        with self._explained(), tempfile.TemporaryDirectory(dir=self._file.parent) as folder:
            with contextlib.closing(LmdbStore(folder, 0)) as empty:
                empty.commit(header)
            self._unmap()
            empty._file.replace(self._file)

    def close(self) -> None:
        self._unmap()
        self._lock.close()

    def _unmap(self) -> None:
        if self._env is not None:
            self._env.close()
            self._env = None

    def _opened(self) -> Any:
        if self._env is None:
            if self._file.exists() and not self._file.stat().st_size:  # LMDB would take it for a new one
                raise lmdb.CorruptedError("its file is empty")
            options: Any = {"max_dbs": 2, "sync": False, "readahead": False, "lock": False}
            with contextlib.ExitStack() as undo:
                env = undo.enter_context(lmdb.open(str(self._file.parent), self._map_size, **options))
                self._check_last_page(env)
                self._rows, self._headers = env.open_db(b"rows"), env.open_db(b"header")
                self._env, self._length = env, self._file.stat().st_size
                undo.pop_all()
        if self._file.stat().st_size < self._length:
            raise lmdb.CorruptedError("its file was cut short")
        return self._env

    def _check_last_page(self, env: Any) -> None:
        """A sound file may lack free pages at its end. A slow walk of all pages tells it from a torn one."""
        size = env.stat()["psize"]
        with self._file.open("rb") as file:
            page = os.pread(file.fileno(), size, size * env.info()["last_pgno"])
        if (len(page) < size or not any(page)) and lmdb.verify.verify(str(self._file)):
            raise lmdb.CorruptedError("the end of its file is missing")

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[Any]:
        with self._explained(), self._opened().begin(self._rows) as txn:
            yield txn

    def _write(self, change: Callable[[Any], object]) -> None:
        with self._explained():
            while True:
                try:
                    with self._opened().begin(self._rows, write=True) as txn:
                        change(txn)
                    self._length = self._file.stat().st_size
                    return
                except lmdb.MapFullError:
                    self._grow()

    def _grow(self) -> None:
        """By opening anew, since a failed `set_mapsize` leaves the environment unusable."""
        size = self._env.info()["map_size"]
        self._unmap()
        try:
            self._map_size = 2 * size
            self._opened()
        except lmdb.Error as error:
            self._map_size = size
            raise ShardingError(
                f"The map of the store {self.name} cannot grow to {format_bytes(2 * size)}: {error}. Raise "
                f"the limit on address space (ulimit -v) and call again: {_KEPT}"
            ) from error

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (*_DAMAGE, json.JSONDecodeError, UnicodeDecodeError) as error:
            raise DamageError(f"The store {self.name} is damaged: {error}. {WAY_OUT}.") from error
        except (lmdb.Error, OSError) as error:
            raise ShardingError(
                f"The store {self.name} failed: {error}. If its disk is full, make room and call again: "
                f"{_KEPT}"
            ) from error
