"""Expert parallelism as the search finds it, and the pairwise exchange around it."""

import dataclasses
import functools
import math
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend import core
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_same, kinds, mesh_of, normal, split_like_one_device

import jaxshard
from jaxshard.cost.traffic import transfers_in
from jaxshard.ir.layout import Grid

EXPERTS, CAPACITY = 8, 4
FAST_CHIPS = jaxshard.Hardware(flops=1e9, memory_bandwidth=1e12, link_bandwidth=1e8, link_latency=0.0)


def experts(p, inbox):
    hidden = jax.nn.relu(jnp.einsum("ebcd,edf->ebcf", inbox, p["up"]))
    return jnp.einsum("ebcf,efd->ebcd", hidden, p["down"])


def routed(p, x):
    gates = jax.nn.softmax(x @ p["router"])
    chosen = jax.nn.one_hot(gates.argmax(-1), gates.shape[-1], dtype=np.int32)
    return gates.argmax(-1), (chosen * jnp.cumsum(chosen, 1)).sum(-1) - 1, gates.max(-1, keepdims=True)


def pin(x, *entries, shape=(8,)):
    return lax.with_sharding_constraint(x, NamedSharding(mesh_of(*shape), P(*entries)))


def by_einsums(p, x, experts=experts, capacity=CAPACITY):
    expert, place, gate = routed(p, x)
    slots = jax.nn.one_hot(expert, len(p["up"]))[..., None] * jax.nn.one_hot(place, capacity)[..., None, :]
    return gate * jnp.einsum("bsec,ebcd->bsd", slots, experts(p, jnp.einsum("bsec,bsd->ebcd", slots, x)))


def by_scatter(p, x):
    expert, place, gate = routed(p, x)
    dispatch = lambda x, *at: jnp.zeros((EXPERTS, CAPACITY, x.shape[-1])).at[at].set(x, mode="drop")
    combine = lambda outbox, *at: outbox.at[at].get(mode="fill", fill_value=0)
    outbox = experts(p, jax.vmap(dispatch, out_axes=1)(x, expert, place))
    return gate * jax.vmap(combine, (1, 0, 0))(outbox, expert, place)


def by_ragged_dot(p, x):
    expert, _, gate = routed(p, x)
    order, sizes = jnp.argsort(expert.ravel()), jnp.bincount(expert.ravel(), length=len(p["up"]))
    hidden = jax.nn.relu(lax.ragged_dot(x.reshape(-1, x.shape[-1])[order], p["up"], sizes))
    return gate * lax.ragged_dot(hidden, p["down"], sizes)[jnp.argsort(order)].reshape(x.shape)


@functools.cache
def training(layer):
    """The tokens' gradient is wanted too, as in any layer but the first."""

    def step(p, x):
        to_weights, to_tokens = jax.grad(lambda p, x: jnp.sum(layer(p, x) ** 2), (0, 1))(p, x)
        return jax.tree.map(lambda w, g: w - 0.1 * g, p, to_weights), to_tokens

    return step


def arguments(count=EXPERTS, sequences=16, tokens=16, width=16, hidden=128, make=None):
    make = make or (lambda *shape: normal(sum(shape) + shape[-1], *shape) / 4)
    p = {"router": make(width, count), "up": make(count, width, hidden), "down": make(count, hidden, width)}
    return p, make(sequences, tokens, width)


def pins(axes, tokens=None, **changed):
    return {"router": P(), "up": P(axes), "down": P(axes), **changed}, P(tokens or axes)


def equations(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from equations(inner)


def emitted(step, args, mesh):
    """The FLOPs of the products and the transfers, read from the program and not from its plan."""
    (body,) = (
        e.params["jaxpr"]
        for e in equations(jax.make_jaxpr(step)(*args).jaxpr)
        if "shard_map" in str(e.primitive)
    )
    flops = sum(
        e.outvars[0].aval.size
        * math.prod(e.invars[0].aval.shape[d] for d in e.params["dimension_numbers"][0][0])
        for e in equations(body)
        if e.primitive.name == "dot_general"
    )
    return flops, Counter(transfers_in(body, Grid.of(mesh)))


@pytest.mark.parametrize("layer", [by_einsums, by_scatter])
def test_the_search_gives_each_device_its_own_experts(layer):
    plan = split_like_one_device(training(layer), *arguments(), hardware=FAST_CHIPS, exchange_groups=1)
    assert [plan.in_shardings[0][name].spec for name in ("up", "down")] == [P("x"), P("x")]
    assert sum(collective.kind == "all_to_all" for collective in plan.collectives) == 4


def test_the_search_splits_ragged_experts_and_moves_only_tokens():
    p, x = arguments()
    plan = split_like_one_device(training(by_ragged_dot), p, x, hardware=FAST_CHIPS)
    assert all("x" in plan.in_shardings[0][name].spec for name in ("up", "down"))
    assert max(collective.bytes for collective in plan.collectives) <= 2 * x.nbytes
    assert not plan.fallbacks


def test_the_search_gives_each_device_its_own_groups_of_one_ragged_product():
    args = normal(0, 16, 50), normal(1, 8, 50, 50), np.array([5, 0, 1, 2, 0, 4, 3, 1], np.int32)
    slow_memory = dataclasses.replace(FAST_CHIPS, memory_bandwidth=1e8)
    assert split_like_one_device(lax.ragged_dot, *args, hardware=slow_memory).in_shardings[1].spec == P("x")


def by_wide_experts(p, x):
    """Each expert is split over y as well, so its result is summed between the exchanges."""
    at = functools.partial(pin, shape=(4, 2))
    wide = lambda p, inbox: at(at(experts(p, at(at(inbox, None, "x"), "x")), "x"), None, "x")
    return by_einsums(p, x, wide)


@pytest.mark.parametrize(
    "fn, groups, shape, pinned",
    [
        *((by_einsums, groups, (8,), pins("x")) for groups in (2, 4, 8)),
        *((training(by_einsums), groups, (8,), None) for groups in (2, 4, 8)),
        (by_scatter, 4, (8,), pins("x")),
        (by_einsums, 4, (2, 4), pins(("x", "y"))),
        (training(by_einsums), 2, (2, 4), pins("y", ("x", "y"))),
        (training(by_wide_experts), 4, (4, 2), pins("x", up=P("x", None, "y"), down=P("x", "y"))),
    ],
)
def test_groups_keep_results_flops_and_bytes(fn, groups, shape, pinned):
    args, mesh = arguments(), mesh_of(*shape)
    split = functools.partial(jaxshard.parallelize, fn, mesh=mesh, in_shardings=pinned, hardware=FAST_CHIPS)
    plain, grouped = split(exchange_groups=1), split(exchange_groups=groups)
    assert_same(grouped(*args), jax.jit(fn)(*args))
    plan = grouped.plan(*args)
    assert "all_to_all" in kinds(plain.plan(*args)) - kinds(plan)
    assert any(f"pairwise exchange in {groups} steps" in c.reason for c in plan.collectives)
    (plain_flops, plain_sent), (flops, sent) = (emitted(step, args, mesh) for step in (plain, grouped))
    total = lambda transfers: sum(transfer.bytes for transfer in transfers.elements())
    assert flops == plain_flops
    assert total(sent) <= 1.05 * total(plain_sent)
    assert sent == Counter((c.kind, c.axes, c.bytes) for c in plan.collectives for _ in range(c.count))


def test_blocks_know_their_place_through_reshapes_pins_and_a_loop():
    def placed(p, inbox):
        inbox = pin(pin(inbox, None, "x"), "x")
        rows = inbox.reshape(len(inbox), -1, 1, inbox.shape[-1])
        rows = rows * jnp.linspace(1, 2, rows.shape[1])[:, None, None]
        return pin(experts(p, rows).reshape(inbox.shape), None, "x")

    def stacked(p, x):
        return lax.scan(lambda x, _: (x + by_einsums(p, x, placed), None), x, length=2)[0]

    plan = split_like_one_device(
        stacked, *arguments(), in_shardings=pins("x"), hardware=FAST_CHIPS, exchange_groups=4
    )
    assert [(c.kind, c.count) for c in plan.collectives] == [("ppermute", 2)] * 14


def exchanged(between):
    return lambda x: pin(pin(between(pin(pin(x, None, "x"), "x")), "x"), None, "x")


def test_another_exchange_on_the_same_axis_stays_outside_the_steps():
    moved_again = lambda x: jnp.cos(pin(jnp.sin(pin(x, "x")), None, None, "x"))
    fn = lambda x: exchanged(moved_again)(exchanged(jnp.sin)(x))
    assert kinds(split_like_one_device(fn, normal(0, 8, 16, 8), exchange_groups=2)) == {
        "ppermute",
        "all_to_all",
    }


def test_experts_that_do_not_divide_are_padded():
    assert "ppermute" in kinds(split_like_one_device(exchanged(jnp.sin), normal(0, 6, 16), exchange_groups=2))


def test_a_rule_that_asks_for_its_own_axes_is_left_whole():
    position = core.Primitive("position_for_overlap_test")
    position.def_abstract_eval(lambda x: x)
    run = lambda site, x: [x + (lax.axis_index(site.axes(0, 1)) if site.axes(0, 1) else 0) * 0]
    jaxshard.rule(position)(lambda x: jaxshard.Rule("ab->ab", run=run))
    step = jaxshard.parallelize(
        exchanged(position.bind), mesh=mesh_of(8), hardware=FAST_CHIPS, exchange_groups=2
    )
    with pytest.raises(jaxshard.ShardingError, match=r"position_for_overlap_test at .* needs all"):
        step.plan(normal(0, 8, 16))


@pytest.mark.parametrize(
    "between, shape, groups, message",
    [
        (jnp.sin, (8, 16), 3, r"8 devices, which form only \[1, 2, 4, 8\]"),
        (jnp.sin, (8, 12), 2, "do not split evenly"),
        (
            lambda x: jnp.cumsum(x, 1),
            (8, 16),
            2,
            r"cumsum at .*test_overlap_experts.py:\d+ needs all of dimension 1",
        ),
        (lambda x: x - x.sum(1, keepdims=True), (8, 16), 2, "sub at .* needs all of dimension 1"),
    ],
)
def test_forced_groups_that_cannot_apply_say_why(between, shape, groups, message):
    x, pinned = normal(0, *shape), {"in_shardings": P(), "out_shardings": P(), "hardware": FAST_CHIPS}
    with pytest.raises(jaxshard.ShardingError, match=message):
        jaxshard.parallelize(exchanged(between), mesh=mesh_of(8), exchange_groups=groups, **pinned).plan(x)


def test_forced_groups_with_no_exchange_say_so():
    with pytest.raises(jaxshard.ShardingError, match="no all_to_all"):
        split_like_one_device(jnp.sin, normal(0, 8, 8), exchange_groups=2)


@pytest.mark.parametrize("hardware, is_chosen", [("cpu", False), ("a100", True)])
def test_cost_chooses_the_exchange_only_where_transfers_overlap(hardware, is_chosen):
    args = arguments(16, 64, 4096, 4096, 8192, lambda *shape: jax.ShapeDtypeStruct(shape, np.float32))
    fn, mesh = functools.partial(by_einsums, capacity=320), AbstractMesh((16,), ("x",))
    split = functools.partial(jaxshard.parallelize, fn, mesh=mesh, in_shardings=pins("x"), hardware=hardware)
    plain, chosen = (split(exchange_groups=groups).plan(*args) for groups in (1, None))
    assert kinds(chosen) == {"ppermute" if is_chosen else "all_to_all"}
    assert (chosen.seconds < plain.seconds) == is_chosen
    assert chosen.wire_bytes == plain.wire_bytes
