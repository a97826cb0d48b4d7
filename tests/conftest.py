import importlib
import os

import jax
import pytest

# Eight host devices, whatever accelerators there are: the tests' meshes and tolerances assume them.
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)

# CI installs every library, so one that does not import there is a failure.
if os.environ.get("CI") == "true":
    pytest.importorskip = importlib.import_module
