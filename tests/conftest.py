import importlib
import os

import jax
import pytest

import jaxshard.driver.searching

# Eight host devices, whatever accelerators there are: the tests' meshes and tolerances assume them.
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)

# CI installs every library, so one that does not import there is a failure.
if os.environ.get("CI") == "true":
    pytest.importorskip = importlib.import_module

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
    seen, search = [], jaxshard.driver.searching.compile_program
    monkeypatch.setattr(
        jaxshard.driver.searching, "compile_program", lambda *args: seen.append(args) or search(*args)
    )
    return seen
