import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P
from support import kinds, mesh_of, normal, split_like_one_device


@pytest.mark.parametrize("mode", ["wrap", "constant", "edge", "reflect"])
@pytest.mark.parametrize(("mesh", "spec"), [((8,), P("x")), ((4, 2), P("x", "y"))], ids=["rows", "tiles"])
def test_slices_of_a_padded_grid_move_halos_only(mode, mesh, spec):
    def sweep(u):
        p = jnp.pad(u, 1, mode)
        return p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - p[2:, 2:] - 3 * p[1:-1, 1:-1]

    u, pins = normal(0, 2048, 1024), {"in_shardings": spec, "out_shardings": spec}
    plan = split_like_one_device(sweep, u, mesh=mesh_of(*mesh), hardware="cpu", **pins)
    assert "all_to_all" not in kinds(plan)
    assert plan.wire_bytes < u.nbytes / 50
