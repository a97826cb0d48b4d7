import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache
from table_support import Server

from jaxshard.tables.runtime import writers


@pytest.fixture(autouse=True)
def compiled_programs(tmp_path_factory):
    """Most of these tests compile one step, each for a Table of its own."""
    settings = {
        "jax_compilation_cache_dir": str(tmp_path_factory.getbasetemp() / "compiled"),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    before = {name: getattr(jax.config, name) for name in settings}

    def use(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    use(settings)
    yield settings
    use(before)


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
