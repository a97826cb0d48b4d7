import jax
import pytest

import jaxshard.api.searching

_COMPILE = "/jax/core/compile/backend_compile_duration"


@pytest.fixture
def compiles():
    """Grows by one for each program that XLA compiles."""
    seen = []
    listener = lambda event, *_, **details: seen.append(details) if event == _COMPILE else None
    jax.monitoring.register_event_duration_secs_listener(listener)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listener)


@pytest.fixture
def searches(monkeypatch):
    """Grows by one for each search."""
    seen, search = [], jaxshard.api.searching.compile_program
    monkeypatch.setattr(
        jaxshard.api.searching, "compile_program", lambda *args: seen.append(args) or search(*args)
    )
    return seen
