"""Records on Valkey or Redis servers, spread over them by id."""

import contextlib
import json
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import valkey

from jaxshard.errors import ShardingError
from jaxshard.tables.index import spread
from jaxshard.tables.stores import SCAN_IDS
from jaxshard.tables.stores.codec import ids_of, keys_of, records_of, values_of

_SALT = 1  # or each worker's rows would all lie on one server
# Only the password may come before an @, or a part of it could pass for the host or the name.
_URL = re.compile(
    r"(?P<scheme>valkeys?|rediss?|unix)://([^/?#]*@)?(?P<server>[\w.:%\[\]-]*(/[^?#@=]*)?)"
    r"(\?(?P<options>[^#@]*))?(#(?P<name>[^@]*))?",
    re.IGNORECASE,
)


def _parsed(url: str) -> re.Match[str]:
    """The client's own errors quote the URL, so none is kept, even as the context of this one."""
    with contextlib.suppress(ValueError, TypeError, valkey.ValkeyError):
        if url.isprintable() and (parts := _URL.fullmatch(url)):
            valkey.ConnectionPool.from_url(url).make_connection()  # checks the options; nothing is sent
            return parts
    raise ShardingError(
        "store is no URL of the form valkey://user:password@host:port#name. It is not shown, as it may hold "
        'a password. Encode that with urllib.parse.quote(password, safe=""), and any other @ as %40.'
    )


def place_of(url: str) -> str:
    """The server, the database and the table's name."""
    parts = _parsed(url)
    return f"{parts['scheme'].lower()}://{parts['server']}#{(parts['name'] or 'table').replace('%40', '@')}"


def public_name(url: str) -> str:
    """After `?password=`, what looks like the table's name may be the rest of the password."""
    has_password = "password" in (_parsed(url)["options"] or "").lower()
    return place_of(url).partition("#")[0] if has_password else place_of(url)


class ValkeyStore:
    def __init__(self, urls: Sequence[str], worker: int) -> None:
        self.name = ", ".join(map(public_name, urls))
        with contextlib.ExitStack() as undo:
            self._servers = [undo.enter_context(contextlib.closing(_Server(url, worker))) for url in urls]
            for server in self._servers:
                server.claim()
            self._opened = undo.pop_all()

    def get(self, ids: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
        records, lengths = np.empty((len(ids), width), np.uint8), np.empty(len(ids), np.int64)
        for server, part in self._parts(ids):
            values = server.read("HMGET", server.rows, *keys_of(ids[part]))
            records[part], lengths[part] = records_of(values, width)
        return records, lengths

    def put(self, ids: np.ndarray, records: np.ndarray) -> None:
        for server, part in self._parts(ids):
            pairs = zip(keys_of(ids[part]), values_of(records[part]))
            server.write("HSET", server.rows, *[item for pair in pairs for item in pair])

    def delete(self, ids: np.ndarray) -> None:
        for server, part in self._parts(ids):
            server.write("HDEL", server.rows, *keys_of(ids[part]))

    def scan(self) -> Iterator[np.ndarray]:
        for server in self._servers:
            cursor = None
            while cursor != 0:
                cursor, found = server.read("HSCAN", server.rows, cursor or 0, "COUNT", SCAN_IDS)
                if found:
                    yield ids_of(list(found))

    def header(self) -> dict[str, Any] | None:
        """It says so if the servers disagree, or are not those that were written, in this order."""
        found = [
            json.loads(server.read("HGET", server.state, "header") or "null") for server in self._servers
        ]
        if (header := next(filter(None, found), None)) is None:
            return None
        agree = found == [{**header, "server": [i, len(found)]} for i in range(len(found))]
        return header if agree else {**header, "state": "mismatched"}

    def commit(self, header: dict[str, Any]) -> None:
        for i, server in enumerate(self._servers):
            server.write(
                "HSET", server.state, "header", json.dumps({**header, "server": [i, len(self._servers)]})
            )

    def clear(self, header: dict[str, Any]) -> None:
        for server in self._servers:
            server.claim()
        self.commit(header)
        for server in self._servers:
            server.write("UNLINK", server.rows)

    def close(self) -> None:
        self._opened.close()

    def _parts(self, ids: np.ndarray) -> Iterator[tuple[_Server, np.ndarray]]:
        homes = spread(ids, len(self._servers), _SALT)
        for i, server in enumerate(self._servers):
            places = np.flatnonzero(homes == i)
            for first in range(0, len(places), SCAN_IDS):
                yield server, places[first : first + SCAN_IDS]


class _Server:
    """The writer is whoever's name is in `state`, for as long as a connection of that name is open."""

    def __init__(self, url: str, worker: int) -> None:
        self.name, self._writer, self._writes = public_name(url), f"jaxshard-{uuid.uuid4().hex}", 0
        prefix = f"jaxshard:{place_of(url).partition('#')[2]}:{worker}"
        self.rows, self.state = f"{prefix}:rows", f"{prefix}:state"
        self._client: Any = valkey.Valkey.from_url(
            url.partition("#")[0], client_name=self._writer, socket_timeout=60, socket_connect_timeout=10
        )

    def claim(self) -> None:
        def take(pipe: Any) -> int:
            if (policy := pipe.info("memory")["maxmemory_policy"]).startswith("allkeys"):
                raise ShardingError(
                    f"{self.name} may evict keys (maxmemory-policy {policy}), and rows would be lost "
                    "unnoticed. Start it with --maxmemory-policy noeviction."
                )
            writer, writes = pipe.hmget(self.state, "writer", "writes")
            others = {client["name"] for client in pipe.client_list()} - {self._writer}
            if writer is not None and writer.decode() in others:
                raise ShardingError(
                    f"Another table is writing {self.name}, and two writers would lose updates. Stop that "
                    "one, or give this table a name of its own after the # of the URL."
                )
            pipe.multi()
            pipe.hset(self.state, mapping={"writer": self._writer, "writes": int(writes or 0) + 1})
            return int(writes or 0) + 1

        self._writes = self._transaction(take)

    def read(self, *command: Any) -> Any:
        with self._explained():
            pipe = self._client.pipeline().hmget(self.state, "writer", "writes")
            state, answer = pipe.execute_command(*command).execute()
        self._check(*state)
        return answer

    def write(self, *command: Any) -> None:
        def change(pipe: Any) -> None:
            self._check(*pipe.hmget(self.state, "writer", "writes"))
            pipe.multi()
            pipe.execute_command(*command).hset(self.state, "writes", self._writes + 1)

        self._transaction(change)
        self._writes += 1

    def close(self) -> None:
        # The server may notice the closed connection only after the next writer has come.
        with contextlib.suppress(valkey.ValkeyError):
            self._client.client_setname("closed")
        self._client.close()

    def _transaction(self, change: Callable[[Any], Any]) -> Any:
        with self._explained(), self._client.pipeline() as pipe:
            pipe.watch(self.state)
            result = change(pipe)
            pipe.execute()
        return result

    def _check(self, writer: bytes | None, writes: bytes | None) -> None:
        # One more than expected is a write whose answer was lost, and which is being made again.
        if int(writes or 0) < self._writes:
            raise ShardingError(
                f"{self.name} has older data than this table wrote: {int(writes or 0)} of {self._writes} "
                "writes. It was restarted or emptied. Go back to a checkpoint with jaxshard.restore."
            )
        if writer != self._writer.encode():
            raise ShardingError(
                f"Another writer took over {self.name} while this one was cut off. Stop it, then go back to "
                "a checkpoint with jaxshard.restore."
            )

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except valkey.ValkeyError as error:
            # A server that does not know a command, such as AUTH, repeats its arguments.
            reason = str(error).rpartition("caused error: ")[2].partition(", with args")[0]
            error.args, error.__context__ = (reason,), None
            raise ShardingError(
                f"The server {self.name} failed: {reason} Bring it back, or give it room, and call again: "
                "the rows that could not be written are kept in memory."
            ) from None
