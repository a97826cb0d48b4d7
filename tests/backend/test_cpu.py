import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from support import FREE_LINKS, assert_same, integers, mesh_of, normal

import jaxshard
from jaxshard.backend.cpu import bags, pieces
from jaxshard.backend.cpu.products import multiply
from jaxshard.ir.tracing import to_jaxpr, to_program


@pytest.mark.parametrize("small", ["bhs", "bsh"])
@pytest.mark.parametrize("large", ["bts", "bst", "tbus"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_products_large_operand_is_not_transposed(small, large, order):
    terms, sizes = [small, large][::order], {"b": 2, "h": 4, "s": 128, "t": 96, "u": 3}
    numbers = tuple(tuple((term.index(letter),) for term in terms) for letter in "sb")
    args = [normal(0, *map(sizes.get, term)) for term in terms]
    product = lambda a, b: [lax.dot_general(a, b, numbers)]
    (op,) = to_program(to_jaxpr(product, *args)).ops
    turned = lambda a, b: list(multiply(op, a, b, **op.params))
    assert_same(jax.jit(turned)(*args), product(*args))
    assert "optimization_barrier" not in [op.name for op in to_program(to_jaxpr(turned, *args)).ops]


@pytest.mark.parametrize("axis", [0, 1])
def test_pieces_at_hidden_offsets_are_the_same_pieces(axis):
    x, sizes = normal(0, 7, 7), [2, 0, 1, 3, 1]
    assert_same(jax.jit(lambda x: pieces.split(x, sizes, axis))(x), list(lax.split(x, sizes, axis)))
    assert_same(jax.jit(lambda x: pieces.unstack(x, axis=axis))(x), list(jnp.unstack(x, axis=axis)))


BAGS = {
    "sum": lambda table, ids, weights: table[ids].sum(1),
    "mean of filled rows": lambda table, ids, weights: jnp.take(table, ids + 5, 0, fill_value=2).mean(1),
    "weighted": lambda table, ids, weights: (jnp.tanh(weights[..., None]) * table[ids]).sum(1),
    "members first": lambda table, ids, weights: table[ids.T].sum(0),
}
BAG_LAYOUTS = {"one device": (1, P(), P()), "rows": (8, P("x"), P()), "columns": (8, P(None, "x"), P())}
BAG_LAYOUTS |= {"bags": (8, P(), P("x")), "members": (2, P(), P(None, "x"))}


@pytest.mark.parametrize("layout", BAG_LAYOUTS)
@pytest.mark.parametrize("name", BAGS)
def test_bags_are_summed_in_a_loop(name, layout, monkeypatch):
    monkeypatch.setattr(bags, "_BLOCK", 256)
    devices, of_table, of_ids = BAG_LAYOUTS[layout]
    fn = jax.value_and_grad(lambda *args: jnp.sin(BAGS[name](*args)).sum())
    args = normal(0, 40, 64), integers(1, 40, 16, 12), normal(2, 16, 12)
    pins = {"in_shardings": (of_table, of_ids, of_ids), "out_shardings": (P(), of_table)}
    step = jaxshard.parallelize(fn, mesh_of(devices), hardware=FREE_LINKS, **pins)
    assert_same(step(*args), jax.jit(fn)(*args))
    assert step.lower(*args).as_text().count("stablehlo.while") == 2
