"""Records on disk, in LMDB."""

import contextlib
import fcntl
import itertools
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

import lmdb
import numpy as np

from jaxshard.errors import ShardingError
from jaxshard.tables.stores import SCAN_IDS
from jaxshard.tables.stores.codec import ids_of, keys_of, records_of, values_of


class LmdbStore:
    def __init__(self, folder: str, worker: int) -> None:
        self.name, own = folder, os.path.join(folder, f"worker-{worker}")
        with self._explained(), contextlib.ExitStack() as undo:
            os.makedirs(own, exist_ok=True)
            lock = undo.enter_context(open(os.path.join(own, "writer.lock"), "w"))
            try:
                # The system drops this lock when the process dies, and forked children do not inherit it.
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError, PermissionError:
                raise ShardingError(
                    f"Another process is writing the store {folder}, and two writers would lose updates. "
                    "Stop that one, or give this table a store of its own."
                ) from None
            self._env = undo.enter_context(lmdb.open(own, max_dbs=2, sync=False, readahead=False, lock=False))
            self._rows, self._headers = self._env.open_db(b"rows"), self._env.open_db(b"header")
            self._opened = undo.pop_all()

    def get(self, ids: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
        with self._explained(), self._env.begin(self._rows) as txn:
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
            with self._explained(), self._env.begin(self._rows) as txn:
                cursor = txn.cursor()
                if not cursor.set_range(after):
                    return
                keys = list(itertools.islice(cursor.iternext(values=False), SCAN_IDS))
            yield ids_of(keys)
            after = keys[-1] + b"\0"

    def header(self) -> dict[str, Any] | None:
        with self._explained(), self._env.begin(self._headers) as txn:
            return json.loads(txn.get(b"header", b"null"))

    def commit(self, header: dict[str, Any]) -> None:
        with self._explained():
            self._env.sync(True)
            self._write(lambda txn: txn.put(b"header", json.dumps(header).encode(), db=self._headers))
            self._env.sync(True)

    def clear(self, header: dict[str, Any]) -> None:
        self.commit(header)
        self._write(lambda txn: txn.drop(self._rows, delete=False))

    def close(self) -> None:
        self._opened.close()

    def _write(self, change: Callable[[Any], object]) -> None:
        with self._explained():
            while True:
                try:
                    with self._env.begin(self._rows, write=True) as txn:
                        change(txn)
                    return
                except lmdb.MapFullError:
                    self._env.set_mapsize(2 * self._env.info()["map_size"])

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (lmdb.Error, OSError) as error:
            raise ShardingError(
                f"The store {self.name} failed: {error}. If its disk is full, make room and call again: "
                "the rows that could not be written are kept in memory."
            ) from error
