import math

import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from support import applies, kinds, mesh_of, normal, split_like_one_device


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


INTERIORS = {
    "five points": lambda u, v: u.at[1:-1, 1:-1].set(u[2:, 1:-1] + u[:-2, 1:-1] - u[1:-1, 2:] * v[1:-1, :-2]),
    "wide, with corners": lambda u, v: u.at[3:-3, 1:].add(
        u[6:, 1:] - u[:-6, :-1] + u[1:-5, 1:] * v[4:-2, :-1]
    ),
    "differences twice": lambda u, v: u.at[1:-1].add(
        jnp.diff(jnp.diff(u, axis=0) / (2 + v[1:] ** 2), axis=0)
    ),
    "broadcast": lambda u, v: u.at[1:, 1:].set(u[:-1, 1:] * v[:1, 1:] + v[1:, 0][:, None] + jnp.arange(29.0)),
    "padded result": lambda u, v: jnp.pad(
        jnp.log(1 + u[1:, 2:] ** 2), ((1, 0), (1, 1)), constant_values=v[0, 0]
    ),
    "product inside": lambda u, v: u.at[1:].set(u[:-1] @ v[:30] + u[1:]),
    "not a number on the rim": lambda u, v: u.at[1:-1].set(u[1:-1] / (1 + jnp.abs(v[2:]) - 1)),
}


@pytest.mark.parametrize("name", INTERIORS)
def test_an_interior_update_keeps_its_values_in_the_arrays_frame(name):
    assert applies("aligned stencils", INTERIORS[name], normal(0, 32, 30), normal(1, 32, 30))


@pytest.mark.parametrize(("mesh", "spec"), [((8,), P("x")), ((4, 2), P("x", "y"))], ids=["rows", "tiles"])
def test_a_loop_of_interior_updates_fetches_each_halo_once(mesh, spec):
    def sweep(_, u):
        return u.at[2:-2, 1:-1].set((u[4:, 2:] + u[3:-1, 1:-1] + u[1:-3, :-2] + u[:-4, 1:-1]) / 4)

    u, pins = normal(0, 1024, 512), {"in_shardings": spec, "out_shardings": spec}
    fn = lambda u: lax.fori_loop(0, 5, sweep, u)
    plan = split_like_one_device(fn, u, mesh=mesh_of(*mesh), hardware="cpu", **pins)
    assert plan.recipe["alternatives"] == ["aligned stencils"]
    rows = [c.bytes for c in plan.collectives if c.axes == ("x",)]
    assert rows == [2 * u[0].nbytes // math.prod(mesh[1:])] * 2
