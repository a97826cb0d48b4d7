import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from support import applies, mesh_of, normal, split_like_one_device

AFFINE = {
    "decay": lambda state, x: 0.9 * state + x,
    "gate": lambda state, x: jnp.tanh(x) * state + (1 - jnp.tanh(x)) * x,
    "gate for each row": lambda state, x: x - 1 + -(state - x) / (2 + x[:, :1] ** 2),
    "no term": lambda state, x: state * jnp.cos(x),
}
OTHERS = {
    "squashed": lambda state, x: jnp.tanh(state) + x,
    "squared": lambda state, x: state * state * x,
    "divided by": lambda state, x: x / state,
    "mixed": lambda state, x: state[::-1] + x,
    "term from the state": lambda state, x: state + x * state.sum(),
}


def scanning(update, reverse=False):
    return lambda first, xs: lax.scan(
        lambda state, x: (update(state, x), state @ x.T), first, xs, reverse=reverse
    )


@pytest.mark.parametrize("name", AFFINE | OTHERS)
def test_only_affine_carries_come_apart(name):
    assert applies(
        "affine carries", scanning((AFFINE | OTHERS)[name]), normal(0, 3, 4), normal(1, 5, 3, 4)
    ) == (name in AFFINE)


def test_carries_that_feed_each_other_stay_in_their_scan():
    fn = lambda a, xs: lax.scan(lambda s, x: ((s[1] * x, s[0] + x), s[0]), (a, a), xs)
    assert not applies("affine carries", fn, normal(0, 4), normal(1, 5, 4))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", AFFINE)
def test_only_states_travel(name, reverse):
    args, time = (normal(0, 3, 64), normal(1, 2048, 3, 64)), (P(), P("x"))
    plan = split_like_one_device(
        scanning(AFFINE[name], reverse), *args, in_shardings=time, out_shardings=time, hardware="cpu"
    )
    assert plan.wire_bytes == 7 * 2 * args[0].nbytes


def test_a_gradient_and_an_uneven_length():
    loss = lambda first, xs: jnp.sin(scanning(AFFINE["gate"])(first, xs)[1]).sum()
    plan = split_like_one_device(
        jax.grad(loss, (0, 1)), normal(0, 1, 1), normal(1, 61, 1, 1), mesh=mesh_of(4)
    )
    assert "affine carries" in plan.recipe["alternatives"]


def test_a_gain_that_overflows_leaves_a_state_of_zero_alone():
    xs = np.zeros((4096, 3, 64), np.float32)
    xs[-3] = 1
    split_like_one_device(
        scanning(lambda state, x: 4 * state + x), xs[0], xs, in_shardings=(P(), P("x")), hardware="cpu"
    )
