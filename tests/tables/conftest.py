import pytest
from table_support import Server

from jaxshard.tables import writers


@pytest.fixture
def start_server(tmp_path_factory):
    servers = []

    def start(*options):
        servers.append(Server(tmp_path_factory.mktemp("server"), *options))
        return servers[-1]

    yield start
    close_stores()
    for server in servers:
        server.stop()


@pytest.fixture
def store_of(tmp_path, start_server):
    def make(kind):
        if kind.startswith("valkey"):
            return start_server().url if kind == "valkey" else [start_server().url, start_server().url]
        return tmp_path / "items.db" if kind == "lmdb" else None

    return make


def close_stores():
    """Or the end of the run would flush them, long after their servers have gone."""
    while writers._OPEN:
        writers._OPEN.popitem()[1].close("The test has ended.")
