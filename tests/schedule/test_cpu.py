import jax
import pytest
from jax import lax
from support import assert_same, normal

from jaxshard.schedule.cpu import pieces
from jaxshard.schedule.cpu.transposes import multiply
from jaxshard.trace import to_jaxpr, to_program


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
    assert_same(
        jax.jit(lambda x: pieces.unstack(None, x, axis=axis))(x), list(jax.numpy.unstack(x, axis=axis))
    )
