"""The loops around the search."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support import assert_same, kinds, mesh_of, normal

import jaxshard

EXPERTS, CAPACITY = 8, 4


def layer(x, router, experts):
    expert = (x @ router).argmax(-1)
    chosen = jax.nn.one_hot(expert, EXPERTS, dtype=jnp.int32)
    place = (chosen * jnp.cumsum(chosen, 1)).sum(-1) - 1
    dispatch = lambda x, *at: jnp.zeros((EXPERTS, CAPACITY, x.shape[-1])).at[at].set(x, mode="drop")
    inbox = jax.vmap(dispatch, out_axes=1)(x, expert, place)
    outbox = jnp.tanh(jnp.einsum("ebcd,edf->ebcf", inbox, experts.astype(x.dtype)))
    return jax.vmap(lambda box, *at: box.at[at].get(mode="fill", fill_value=0), (1, 0, 0))(
        outbox, expert, place
    )


def plain(x, router, experts, unrelated):
    return layer(x, router, experts), unrelated.sum(0)


def scanned(x, router, layers, unrelated):
    return lax.scan(lambda x, experts: (layer(x, router, experts), None), x, layers)[0], unrelated.sum(0)


@pytest.mark.parametrize(("fn", "layers"), [(plain, ()), (scanned, (2,))], ids=["plain", "scanned"])
def test_forced_groups_split_the_experts_and_the_tokens_and_nothing_else(fn, layers):
    experts = normal(2, *layers, EXPERTS, 256, 256).astype(jnp.bfloat16)
    args = normal(0, 16, 16, 256) / 16, normal(1, 256, EXPERTS), experts, normal(3, 8, 8, 8)
    assert "all_to_all" not in kinds(jaxshard.parallelize(fn, mesh_of(8)).plan(*args))
    step = jaxshard.parallelize(fn, mesh_of(8), exchange_groups=2)
    x, _, experts, unrelated = step.plan(*args).arguments
    assert x.dims[0] == experts.dims[-3] == ("x",) != unrelated.dims[0]
    assert step.plan(*args).exchanges
    assert_same(step(*args), jax.jit(fn)(*args))
