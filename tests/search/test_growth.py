"""The work of planning grows with the program, and not with its nesting, its ranks or the mesh's axes."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AbstractMesh
from models import transformer
from support import mesh_of, normal, split_like_one_device

import jaxshard
from jaxshard.collectives import routes
from jaxshard.cost.hardware import PROFILES, Machine
from jaxshard.ir.layout import Grid, Layout
from jaxshard.rules import choices
from jaxshard.schedule.steps import Schedule
from jaxshard.search import labels, solver
from jaxshard.search.prices import Prices


def tally(monkeypatch, owner, name, work=lambda *args: 1):
    """The work of each later call of a function."""
    done, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: done.append(work(*args)) or original(*args))
    return done


def plan_for(shape, fn, *args):
    mesh = AbstractMesh(shape, tuple("abcdefghijkl"[: len(shape)]))
    return jaxshard.parallelize(fn, mesh, hardware="tpu-v5p").plan(*args)


def contracted(a, b):
    half = a.ndim // 2
    c = jnp.tensordot(a, b, ([*range(0, a.ndim, 2)], [*range(1, a.ndim, 2)]))
    return (jnp.tanh(c).T * a).sum(0), jnp.tensordot(c, a, half)


def test_nested_branches_are_not_walked_again_for_each_level(monkeypatch):
    def chain(x, left=10):
        return x if not left else lax.cond(x[0, 0] > left, lambda x: x, lambda x: chain(x @ x, left - 1), x)

    walks = tally(monkeypatch, Schedule, "walk")
    plan_for((8,), chain, jax.ShapeDtypeStruct((512, 512), "f4"))
    assert 0 < len(walks) < 500  # rather than 3 ** 10


@pytest.mark.parametrize(("shape", "axes"), [((8,) * 8, 3), ((2,) * 20, 3), ((2,) * 20, 6), ((512,) * 2, 10)])
def test_high_ranks_and_many_axes_list_and_price_few_layouts(monkeypatch, shape, axes):
    listed = tally(monkeypatch, choices, "local_bytes", lambda value, states, sizes: len(states))
    priced = tally(monkeypatch, Prices, "_rates", lambda self, source, target: source[..., 0].size)
    x = jax.ShapeDtypeStruct(shape, "f4")
    plan = plan_for((2,) * axes, contracted, x, x)
    assert sum(listed) < 50_000 and sum(priced) < 200_000
    assert plan.gap is not None


def test_past_the_budget_the_plan_is_good_and_its_gap_is_honest(monkeypatch):
    step, args = transformer(2048, 1, batch=64, length=512)
    best = plan_for((4, 2), step, *args)
    monkeypatch.setattr(solver, "_BUDGET", 0)
    monkeypatch.setattr(solver, "_BUDGET_A_NODE", 0)
    hurried = plan_for((4, 2), step, *args)
    assert hurried.seconds < 1.1 * best.seconds
    assert best.gap < hurried.gap < 1
    assert hurried.seconds / (1 + hurried.gap) < best.seconds


def test_labels_listed_on_demand_give_one_devices_results(monkeypatch):
    monkeypatch.setattr(labels, "_MOST_LISTED", 0)
    a, b = normal(0, 4, 6, 4, 6), normal(1, 6, 4, 6, 4)
    fn = lambda a, b: jnp.cumsum(jnp.tanh(jnp.tensordot(a, b, ((0, 2), (1, 3)))), 1).sum(0)
    plan = split_like_one_device(fn, a, b, mesh=mesh_of(2, 2, 2))
    assert all(any(sharding.spec) for sharding in plan.in_shardings)


def test_a_route_on_many_axes_is_found_among_few_layouts(monkeypatch):
    monkeypatch.setattr(routes, "_MOST_LAYOUTS", 100)
    expanded = tally(monkeypatch, routes, "_hops")
    machine = Machine.of(PROFILES["tpu-v5p"], Grid(tuple("abcdefghi"), (2,) * 9))
    source, target = Layout(tuple(map(tuple, ["ifc", "adg", "beh"]))), Layout((tuple("ihg"), (), ()))
    hops = routes.route((512,) * 3, 4, source, target, machine).hops
    assert [source, *(hop.after for hop in hops)] == [*(hop.before for hop in hops), target]
    assert len(expanded) == 101  # of thousands
