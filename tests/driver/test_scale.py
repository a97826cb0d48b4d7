"""Planning without devices, memory limits, large models, saved plans and measured hardware."""

import dataclasses
import functools
import re
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P
from support import FREE_LINKS, assert_same, mesh_of, normal

import jaxshard
from jaxshard import Hardware, ShardingError
from jaxshard.driver import fitting, progress, searching
from jaxshard.plan.comparison import compiled_peak

parallelize = functools.partial(jaxshard.parallelize, hardware=FREE_LINKS)
SLOW_LINKS = Hardware(flops=1e9, memory_bandwidth=1e11, link_bandwidth=1e8, link_latency=1e-6)
TIGHT = {"mesh": mesh_of(8), "hardware": SLOW_LINKS, "donate_argnums": 0}


def init(width=64):
    return [jax.random.normal(jax.random.key(i), (width, width)) / width**0.5 for i in range(4)]


def sgd(params, x):
    loss = lambda params: functools.reduce(lambda h, w: jnp.tanh(h @ w), params, x).var()
    return jax.tree.map(lambda w, g: w - g, params, jax.grad(loss)(params))


PARAMS, X = jax.device_get(jax.jit(init)()), normal(0, 256, 64)


@pytest.mark.parametrize(("chip", "platform"), [("tpu-v5e", "tpu"), ("h100", "cuda")])
def test_a_pod_is_planned_and_lowered_with_no_devices(chip, platform, compiles):
    def fn(params, x):
        return jax.lax.platform_dependent(sgd(params, x), **{platform: lambda p: p})

    mesh = AbstractMesh((64, 4), ("data", "model"))
    args = jax.eval_shape(lambda: (init(8192), jnp.zeros((1 << 20, 8192))))
    step = jaxshard.parallelize(fn, mesh=mesh, hardware=chip, donate_argnums=0)
    plan, text = step.plan(*args), step.lower(*args).as_text()
    assert plan.peak_bytes < args[1].size * 4 / 8
    assert "num_partitions = 256" in text and text.count("sdy.manual_computation") == 1
    assert not compiles
    with pytest.raises(ShardingError, match="can only plan and lower"):
        step(PARAMS, X)


def test_the_refusal_gives_the_least_memory_that_would_do():
    limited = lambda limit: parallelize(sgd, mesh=mesh_of(8), hardware=SLOW_LINKS, memory_limit=limit)
    with pytest.raises(ShardingError, match=r"(?s)limit of 17.0 KiB.*test_scale.py:\d+.*Raise") as refusal:
        limited("17KiB").plan(PARAMS, X)
    least = int(re.search(r"\((\d+) bytes\)", str(refusal.value))[1])
    assert limited(least).plan(PARAMS, X).peak_bytes <= least < limited(None).plan(PARAMS, X).peak_bytes


@pytest.mark.parametrize(("pins", "limit", "needed"), [(None, "15KiB", 16), ((None, P()), "70KiB", 72)])
def test_a_limit_below_the_arguments_own_size_is_refused_with_no_search(pins, limit, needed, searches):
    with pytest.raises(ShardingError, match=rf"arguments of sgd alone need {needed}.0 KiB.*largest is x"):
        parallelize(sgd, in_shardings=pins, memory_limit=limit).plan(PARAMS, X)
    assert not searches


@functools.cache
def unlimited():
    """The fastest plan, and a limit that it meets by prediction, but not by XLA's figure."""
    step = parallelize(sgd, **TIGHT)
    plan, actual = step.plan(PARAMS, X[:96]), compiled_peak(step.lower(PARAMS, X[:96]).compile())
    assert plan.peak_bytes < actual, "this program no longer tests a prediction that is too low"
    return plan, actual - 1


def test_a_program_over_the_limit_is_planned_again_with_the_same_layouts():
    first, limit = unlimited()
    step = parallelize(sgd, memory_limit=limit, **TIGHT)
    assert step.plan(PARAMS, X[:96]).recipe == first.recipe
    assert_same(step(PARAMS, X[:96]), jax.jit(sgd)(PARAMS, X[:96]))
    second = step.plan(PARAMS, X[:96])
    assert second.peak_bytes < first.peak_bytes
    assert (second.in_shardings, second.out_shardings) == (first.in_shardings, first.out_shardings)
    assert compiled_peak(step.lower(PARAMS, X[:96]).compile()) <= limit


def test_layouts_change_where_nothing_else_fits(monkeypatch):
    """Here XLA needs far more for the arguments than predicted, so only splitting them helps."""
    arguments = lambda compiled: compiled.memory_analysis().argument_size_in_bytes
    monkeypatch.setattr(fitting, "compiled_peak", lambda found: compiled_peak(found) + 20 * arguments(found))
    first = parallelize(sgd, **TIGHT).plan(PARAMS, X)
    with pytest.raises(ShardingError) as refusal:
        parallelize(sgd, memory_limit=2 * first.peak_bytes, **TIGHT)(PARAMS, X)
    step = parallelize(sgd, memory_limit=int(re.search(r"\((\d+) bytes", str(refusal.value))[1]), **TIGHT)
    assert step.plan(PARAMS, X).in_shardings == first.in_shardings
    params, x = jax.device_put((PARAMS, X), first.in_shardings)
    placed, second = step.place(PARAMS, X), step.plan(PARAMS, X)
    assert jax.tree.map(lambda array: array.sharding, placed) == second.in_shardings != first.in_shardings
    step.check(params, x)
    assert_same(step(step(params, x), x), sgd(sgd(PARAMS, X), X))


def test_a_crowded_plan_gives_way_to_a_roomier_one_that_is_as_fast():
    def stacked_sgd(stack, x):
        layer = jax.checkpoint(lambda h, w: (jnp.tanh(h @ w), None))
        return stack - jax.grad(lambda stack: jax.lax.scan(layer, x, stack)[0].var())(stack)

    shapes = jax.eval_shape(lambda: (jnp.zeros((32, 8192, 8192)), jnp.zeros((1 << 16, 8192))))
    options = {"mesh": AbstractMesh((8,), ("x",)), "hardware": "h100", "donate_argnums": 0}
    plan_for = lambda limit: parallelize(stacked_sgd, memory_limit=limit, **options).plan(*shapes)
    fastest = plan_for("1TB")
    roomier = plan_for(1.1 * fastest.peak_bytes)
    assert roomier.peak_bytes < 0.8 * fastest.peak_bytes and roomier.seconds < 1.02 * fastest.seconds


def test_a_given_plan_over_the_limit_is_refused():
    plan, limit = unlimited()
    with pytest.raises(ShardingError, match=rf"The given plan needs .*\({limit + 1} bytes\)"):
        parallelize(sgd, plan=plan, memory_limit=limit, **TIGHT)(PARAMS, X[:96])


def test_replanning_ends_with_the_least_that_xla_needed(monkeypatch):
    monkeypatch.setattr(fitting, "compiled_peak", lambda _: 3 << 20)
    with pytest.raises(ShardingError, match=r"smallest found needs 3\.0 MiB"):
        parallelize(jnp.sin, memory_limit="1MiB")(X)


def test_checking_the_limit_costs_no_second_compilation(compiles):
    parallelize(jnp.cos, memory_limit="1GB")(X)
    assert len(compiles) == 1


def test_a_model_is_made_or_loaded_straight_into_its_layout(tmp_path, searches):
    step, shapes = parallelize(sgd, mesh=mesh_of(4, 2)), jax.eval_shape(init)
    shardings = step.plan(shapes, X).in_shardings[0]
    params = jax.jit(init, out_shardings=shardings)()
    assert not any(leaf.is_fully_replicated for leaf in params)
    assert_same(step(params, X), sgd(PARAMS, X))

    ocp = pytest.importorskip("orbax.checkpoint")
    like = jax.tree.map(lambda leaf, sharding: leaf.update(sharding=sharding), shapes, shardings)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", PARAMS)
        checkpointer.wait_until_finished()
        loaded = checkpointer.restore(tmp_path / "model", like)
    assert [leaf.sharding for leaf in loaded] == shardings
    assert_same(step(loaded, X), sgd(PARAMS, X))
    assert len(searches) == 1


def test_place_reads_a_memory_map_shard_by_shard(tmp_path):
    reads = []

    class Watched(np.memmap):
        def __getitem__(self, index):
            reads.append((part := super().__getitem__(index)).size)
            return part

    X.tofile(tmp_path / "x")
    (placed,) = parallelize(jnp.sin, in_shardings=P("x")).place(
        Watched(tmp_path / "x", X.dtype, shape=X.shape)
    )
    assert reads == [X.size // 8] * 8
    assert_same(placed, X)


@functools.cache
def made_elsewhere():
    return parallelize(sgd, mesh=AbstractMesh((4, 2), ("a", "b"))).plan(PARAMS, X)


def test_a_saved_plan_replays_with_no_search(tmp_path, searches):
    made_elsewhere().save(tmp_path / "plan.json")
    searches.clear()
    step = jaxshard.parallelize(sgd, plan=tmp_path / "plan.json")
    assert_same(step(step(PARAMS, X), X), sgd(sgd(PARAMS, X), X))
    assert not searches
    again = step.plan(PARAMS, X)
    assert (again.collectives, again.arguments) == (made_elsewhere().collectives, made_elsewhere().arguments)


@pytest.mark.parametrize(
    ("fn", "options", "args", "message"),
    [
        (lambda p, x: sgd(p, jnp.sin(x)), {}, (PARAMS, X), "another program"),
        (sgd, {"mesh": mesh_of(8)}, (PARAMS, X), r"mesh {'a': 4, 'b': 2}, but this call's is {'x': 8}"),
        (sgd, {}, (PARAMS, X[:96]), r"takes x as f32\[256.*but x is f32\[96, 64\]"),
        (sgd, {}, (PARAMS, X.astype(np.float16)), r"x is f16"),
        (sgd, {}, (PARAMS[:2], X), "takes 5 arrays, but this call has 3"),
        (sgd, {"in_shardings": (None, P())}, (PARAMS, X), "x is pinned to"),
        (sgd, {"exchange_groups": 2}, (PARAMS, X), "made with exchange_groups=None"),
        (sgd, {"memory_limit": 1000}, (PARAMS, X), "The given plan needs"),
    ],
)
def test_a_plan_for_something_else_is_refused(fn, options, args, message):
    with pytest.raises(ShardingError, match=message):
        jaxshard.parallelize(fn, plan=made_elsewhere(), **options)(*args)


def test_a_plan_with_impossible_layouts_is_refused():
    plan = made_elsewhere()
    broken = dataclasses.replace(plan, recipe={**plan.recipe, "ops": plan.recipe["ops"][::-1]})
    with pytest.raises(ShardingError, match="not ones that this program allows"):
        jaxshard.parallelize(sgd, plan=broken)(PARAMS, X)


def test_long_planning_reports_progress_and_short_planning_is_silent(monkeypatch, capsys):
    parallelize(jnp.sin).plan(X)
    assert not capsys.readouterr().err
    lines, printed, search = [], threading.Event(), searching.compile_program

    def slow_search(program, problem, report):
        found = search(program, problem, report)
        printed.clear()
        assert printed.wait(60) and (printed.clear() or printed.wait(60))
        return found

    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.01)
    monkeypatch.setattr(
        progress, "print", lambda line, **_: (lines.append(line), printed.set()), raising=False
    )
    monkeypatch.setattr(searching, "compile_program", slow_search)
    parallelize(jnp.sin, mesh=mesh_of(8)).plan(X)
    assert re.fullmatch(r"jaxshard: planning sin, \d+ s: .* on {'x': 8}", lines[-1])


def test_measured_hardware_has_a_link_for_each_axis_and_plans():
    hardware = Hardware.measure(mesh_of(2, 2))
    assert hardware.link_bandwidth.keys() == hardware.link_latency.keys() == {"x", "y"}
    assert not hardware.overlaps and hardware.memory is None
    assert parallelize(sgd, mesh=mesh_of(2, 2), hardware=hardware).plan(PARAMS, X).hardware == hardware
    assert Hardware.measure(mesh_of(1)).link_latency == 0
    with pytest.raises(ShardingError, match="Give a Mesh"):
        Hardware.measure(AbstractMesh((2,), ("x",)))
