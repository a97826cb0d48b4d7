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


def sweep(u):
    return u.at[2:-2, 1:-1].set((u[4:, 2:] + u[3:-1, 1:-1] + u[1:-3, :-2] + u[:-4, :-2]) / 4)


def test_a_loop_of_interior_updates_fetches_each_halo_once():
    u, fn = normal(0, 1024, 512), lambda u: lax.fori_loop(0, 5, lambda _, u: sweep(u), u)
    plan = split_like_one_device(fn, u, hardware="cpu", in_shardings=P("x"), out_shardings=P("x"))
    assert [(c.kind, c.bytes, c.count) for c in plan.collectives] == [("ppermute", 2 * u[0].nbytes, 5)] * 2


def test_corners_travel_with_the_halos():
    tiles = {"in_shardings": P("x", "y"), "out_shardings": P("x", "y"), "hardware": "cpu"}
    plan = split_like_one_device(sweep, normal(0, 2048, 1024), mesh=mesh_of(4, 2), **tiles)
    assert [c.bytes // 4 for c in plan.collectives] == [2 * 512, 2 * 512, 512 + 4, 512 + 4]
