"""The spellings for XLA's CPU compiler give the operations' own results."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support import assert_same, normal

from jaxshard.schedule.cpu.convolutions import convolve
from jaxshard.schedule.cpu.transposes import multiply
from jaxshard.trace import to_jaxpr, to_program


def respelled_names(spelling, name, fn, *args):
    """Checks the last operation of this name on random operands, and lists what it became."""
    op = [op for op in to_program(to_jaxpr(fn, *args)).ops if op.name == name][-1]
    operands = [normal(i, *value.shape) for i, value in enumerate(op.inputs)]
    other = lambda *xs: list(spelling(op, *xs, **op.params))
    assert_same(jax.jit(other)(*operands), list(op.apply(*operands, **op.params)))
    return to_program(to_jaxpr(other, *operands)).ops


@pytest.mark.parametrize("layout", [("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW")], ids=str)
@pytest.mark.parametrize(
    ("strides", "padding", "dilations"),
    [
        ((1, 1), "SAME", {}),
        ((2, 3), "VALID", {"rhs_dilation": (2, 1)}),
        ((1, 2), ((2, -1), (0, 3)), {"lhs_dilation": (2, 1)}),
    ],
)
def test_a_kernels_gradient_is_products(layout, strides, padding, dilations):
    sizes = {"N": 2, "C": 8, "I": 8, "O": 9}
    x = normal(0, *({**sizes, "H": 12, "W": 13}[d] for d in layout[0]))
    kernel = normal(1, *({**sizes, "H": 3, "W": 2}[d] for d in layout[1]))
    conv = lambda k, x: lax.conv_general_dilated(
        x, k, strides, padding, **dilations, dimension_numbers=layout
    )
    gradient = jax.grad(lambda k, x: jnp.sin(conv(k, x)).sum())
    names = [op.name for op in respelled_names(convolve, "conv_general_dilated", gradient, kernel, x)]
    assert names.count("dot_general") == 6


@pytest.mark.parametrize("small", ["bhs", "bsh"])
@pytest.mark.parametrize("large", ["bts", "bst", "tbus"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_products_large_operand_is_not_transposed(small, large, order):
    terms, sizes = [small, large][::order], {"b": 2, "h": 4, "s": 128, "t": 96, "u": 3}
    numbers = tuple(tuple((term.index(letter),) for term in terms) for letter in "sb")
    args = [normal(0, *map(sizes.get, term)) for term in terms]
    ops = respelled_names(multiply, "dot_general", lambda a, b: lax.dot_general(a, b, numbers), *args)
    assert "optimization_barrier" not in [op.name for op in ops]
