import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxshard.ir.constants import ON_INTEGERS, evaluate, fill_of, needs_no_xla
from jaxshard.ir.tracing import to_jaxpr, to_program

INTEGERS = [np.int8, np.uint8, np.int16, np.int32, np.uint32]


def all_short_cuts(x, y):
    pairwise = [lax.add, lax.sub, lax.mul, lax.rem, lax.max, lax.min, lax.eq, lax.ne, lax.lt, lax.le, lax.gt]
    pairwise += [lax.ge, lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor, lax.div]
    return [
        *(fn(x, y) for fn in pairwise),
        *(x.astype(dtype) for dtype in [bool, *INTEGERS]),
        *(fn(x.astype(np.int32)) for fn in (lax.neg, lax.abs)),
        jnp.stack([lax.sign(x), ~x, lax.clamp(y, x, y[::-1])], 1),
        lax.select(x < y, x, y),
        lax.select_n((x & 1).astype(np.int32), x, y, x),
        jnp.concatenate([x[1::2], y])[None].squeeze(0),
        lax.reshape(jnp.broadcast_to(x, (2, len(x))), (len(x), 2), (1, 0)).T,
    ]


@pytest.mark.parametrize("dtype", INTEGERS)
def test_numpy_agrees_with_xla_on_integers(dtype):
    ends = np.iinfo(dtype)
    numbers = np.array([ends.min, ends.min + 1, -1, 0, 1, 7, ends.max]).astype(dtype)
    args = np.array(list(itertools.product(numbers, repeat=2))).T
    program = to_program(to_jaxpr(all_short_cuts, *args))
    assert {op.name for op in program.ops if needs_no_xla(op)} == set(ON_INTEGERS)
    known = dict(zip(program.inputs, args))
    for op in program.ops:
        known.update(zip(op.outputs, evaluate(op, [known.get(value, value.constant) for value in op.inputs])))
    for result, want in zip(program.outputs, jax.jit(all_short_cuts)(*args), strict=True):
        np.testing.assert_array_equal(known[result], want, strict=True)


@pytest.mark.parametrize(
    ("fn", "fill"),
    [
        (lambda: jnp.full(20, -1.0).astype(np.uint8), 0),
        (lambda: lax.round(jnp.full(20, 2.5)), 3),
        (lambda: lax.div(jnp.full(20, -7), 2), -3),
        (lambda: 1 / jnp.zeros(20), None),  # the sign of a zero is not kept
    ],
)
def test_a_fill_is_what_xla_computes(fn, fill):
    program = to_program(to_jaxpr(fn))
    assert fill_of(program.outputs[0], {op.outputs[0]: op for op in program.ops}) == fill
