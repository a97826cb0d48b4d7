"""Donated buffers, as the compiled program really uses them."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from support import FREE_LINKS, assert_same, integers, mesh_of, normal

import jaxshard

parallelize = functools.partial(jaxshard.parallelize, mesh=mesh_of(8), hardware=FREE_LINKS)
X = normal(0, 16, 8)


def aliases(step, *args):
    """Result -> argument, by their numbers in the compiled program."""
    header = step.lower(*args).compile().as_text().partition("\n")[0]
    return {int(new or 0): int(old) for new, old in re.findall(r"{(\d*)}: \((\d+), {}", header)}


def addresses(x):
    return [shard.data.unsafe_buffer_pointer() for shard in x.addressable_shards]


def test_each_result_takes_the_buffer_of_its_own_argument():
    def fn(params, moments):
        grads = {name: jnp.flip(value, 1) @ value.T @ value for name, value in params.items()}
        moments = {name: 0.9 * moments[name] + grads[name] for name in params}
        return grads, moments, {name: params[name] - moments[name] for name in params}

    step, args = parallelize(fn, donate_argnums=(0, 1)), ({"a": X, "b": X + 1}, {"a": X + 2, "b": X + 3})
    for run in (step, step.lower(*args).compile()):
        params, moments = step.place(*step.place(*args))  # on CPU, the first may borrow NumPy's memory
        before = jax.tree.map(addresses, (moments, params))
        result = run(params, moments)
        assert jax.tree.map(addresses, result[1:]) == before
        assert_same(result, jax.jit(fn)(*args))


def test_an_argument_that_is_only_overwritten_still_gives_its_buffer():
    step = parallelize(lambda old, count, x: (x * 2, count + 1), donate_argnums=(0, 1))
    assert aliases(step, X, X, X) == {0: 0, 1: 1}


def test_the_plan_says_what_is_in_place_what_is_not_and_what_could_be():
    def fn(state, pinned, spare, batch):
        return state + batch.sum(), pinned * 2, spare - 1

    pins = {"in_shardings": (P("x"), P("x"), P("x"), None), "out_shardings": (None, P(None, "x"), None)}
    step, args = parallelize(fn, donate_argnums=(0, 1, 3), **pins), (X, X[:8], X[:, :4], X[0])
    state, pinned, spare, batch = step.plan(*args).donations
    assert (state.path, state.is_donated, state.obstacle) == ("state", True, "")
    assert "result[1] is pinned to f32[8, 8@x]" in pinned.obstacle
    assert (spare.is_donated, spare.bytes) == (False, X[:, :4].nbytes // 8)
    assert "no result" in batch.obstacle
    placed = step.place(*args)
    assert_same(step(*placed), jax.jit(fn)(*args))
    assert [x.is_deleted() for x in placed] == [True, False, False, False]


def attend(cache, x, position):
    cache = lax.dynamic_update_slice(cache, x[:, None], (0, position, 0))
    return cache, jnp.tanh(jnp.einsum("btd,bt->bd", cache, jnp.einsum("btd,bd->bt", cache, x)) / 1e3)


def unrolled(caches, x, position=3):
    caches = list(caches)
    for i, cache in enumerate(caches):
        caches[i], x = attend(cache, x, position)
    return caches, x


def scanned(caches, x, position=3, reverse=False):
    x, caches = lax.scan(lambda x, cache: attend(cache, x, position)[::-1], x, caches, reverse=reverse)
    return caches, x


def generated(caches, x):
    return lax.fori_loop(0, 5, lambda t, state: scanned(*state, t, reverse=True), (caches, x))


def until_done(caches, x):
    turn = lambda state: (*scanned(*state), state[2] + 1)
    return lax.while_loop(lambda state: state[2] < 4, turn, (caches, x, 0))[:2]


def table_step(table, ids):
    value, grads = jax.value_and_grad(lambda table: jnp.tanh(table[ids]).sum())(table)
    return table - grads, value


def read_then_written(table, ids):
    return table.at[ids].set(0.0), table[ids + 1].sum(0)


def boundary_only(field, edge):
    turn = lambda field, _: (field.at[:, 0].set(edge + field[:, 1]), field[:, 2].sum())
    return lax.scan(turn, field, length=3)


CACHES, TABLE, IDS = normal(1, 12, 16, 128, 8), normal(2, 8192, 16), integers(3, 8191, 16)


@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (unrolled, (list(CACHES[:6]), X)),
        (scanned, (CACHES, X)),
        (generated, (CACHES, X)),
        (until_done, (CACHES, X)),
        (table_step, (TABLE, IDS)),
        (read_then_written, (TABLE, IDS)),
        (boundary_only, (TABLE.T, X[:, 0])),
    ],
    ids=lambda case: getattr(case, "__name__", ""),
)
def test_no_hidden_copy(fn, args):
    step = parallelize(fn, donate_argnums=0)
    sizes = step.lower(*args).compile().memory_analysis()
    shard = sum(leaf.nbytes for leaf in jax.tree.leaves(args[0])) // 8
    assert sizes.alias_size_in_bytes == shard
    assert sizes.temp_size_in_bytes < shard / 2
    assert_same(step(*args), jax.jit(fn)(*args))


def test_a_stencil_needs_only_its_next_field():
    def diffuse(field):
        turn = lambda _, u: u + 0.1 * (jnp.roll(u, 1, 0) + jnp.roll(u, -1, 0) - 2 * u)
        return lax.fori_loop(0, 4, turn, field)

    step = parallelize(diffuse, donate_argnums=0)
    sizes = step.lower(TABLE).compile().memory_analysis()
    assert sizes.alias_size_in_bytes == TABLE.nbytes // 8
    assert sizes.temp_size_in_bytes < 1.25 * TABLE.nbytes / 8
    assert_same(step(TABLE), diffuse(TABLE))
