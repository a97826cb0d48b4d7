import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from rules.shards import check_sites, on_one_device
from support import FREE_LINKS, applies, integers, mesh_of, normal, split_like_one_device

from jaxshard.cost.hardware import Machine
from jaxshard.ir.layout import Grid
from jaxshard.ir.tracing import to_jaxpr, to_program
from jaxshard.rewrites import ALTERNATIVES
from jaxshard.rules.catalog import Catalog

NAME = "products at the rows"


def scores(pool, pages, q, mode=None):
    keys = pool.at[pages].get(mode=mode, fill_value=1).reshape(len(q), -1, pool.shape[-1])
    return jnp.einsum("bhd,bsd->bhs", q, keys)


def attend(keys, values, pages, q):
    weights = jax.nn.softmax(scores(keys, pages, q))
    return jnp.einsum("bsd,bhs->bhd", values[pages].reshape(len(q), -1, q.shape[-1]), weights)


def test_pages_stay_where_they_are():
    pools, pages, q = normal(0, 2, 512, 16, 64), integers(0, 512, 8, 32), normal(1, 8, 2, 64) / 8
    pins = {"in_shardings": (P("x"), P("x"), P(), P()), "out_shardings": P(), "hardware": "cpu"}
    plan = split_like_one_device(attend, *pools, pages, q, **pins)
    assert plan.wire_bytes <= 2 * (8 * 2 * 32 * 16 * 4 + q.nbytes)  # sums of the scores and of the results


PRODUCTS = {
    "clipped scores": (lambda *xs: scores(*xs, "clip"), (3, 2, 6)),
    "filled scores": (lambda *xs: scores(*xs, "fill"), (3, 2, 6)),
    "weighted sum": (lambda pool, i, w: jnp.einsum("bsd,sb->db", pool[i].reshape(3, 16, 6), w), (16, 3)),
    "experts": (lambda pool, i, x: jnp.einsum("kd,bkfd->bkf", x, pool[i]), (4, 6)),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_every_choice_gives_one_devices_infinities(name):
    (fn, shape), mesh = PRODUCTS[name], mesh_of(2, 2)
    args = pool, _, other = normal(0, 9, 4, 6), integers(1, 13, 3, 4) - 2, normal(2, *shape)
    pool[1], pool[7, 0, 0], pool[4, 1, 2], other.flat[1] = 0, np.nan, np.inf, np.inf
    assert applies(NAME, fn, *args)
    program = ALTERNATIVES[NAME](to_program(to_jaxpr(fn, *args)))
    (op,) = (op for op in program.ops if op.name == "lookup_product")
    choices = Catalog(Machine.of(FREE_LINKS, Grid.of(mesh)))[op]
    sites = [site for site in map(choices.site, range(len(choices))) if "x" in site.axes(0, 0)]
    check_sites(sites, on_one_device(program, args), mesh, np.random.default_rng(0))


def test_rows_no_larger_than_their_products_are_left():
    assert not applies(NAME, lambda x, i, w: x[i] @ w, normal(0, 9, 4), integers(1, 9, 5), normal(2, 4, 4))
