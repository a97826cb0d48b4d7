import collections
import dataclasses
import json
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P
from support import FREE_LINKS, assert_same, mesh_of, normal

import jaxshard
from jaxshard import Plan, ShardingError

VERSION_1 = Path(__file__).with_name("version_1.json")
RELEASED = VERSION_1.with_name("version_1_every_record.json")
optimizer = optax.adam(0.01)


def train(state, x):
    weights, moments = state
    value, grads = jax.value_and_grad(lambda w: jnp.mean(jnp.tanh(x @ w["größe"]) ** 2))(weights)
    updates, moments = optimizer.update(grads, moments)
    return (optax.apply_updates(weights, updates), moments), value


WEIGHTS = {"größe": normal(0, 16, 32)}
ARGS = (WEIGHTS, optimizer.init(WEIGHTS)), normal(1, 64, 16)


@pytest.fixture(scope="module")
def plan():
    hardware = dataclasses.replace(FREE_LINKS, link_bandwidth={"x": 1e15, "y": 1e14}, memory="1GiB")
    step = jaxshard.parallelize(train, mesh_of(4, 2), in_shardings=(None, P(("x", "y"))), hardware=hardware)
    return step.plan(*ARGS)


@pytest.fixture
def path(plan, tmp_path):
    plan.save(tmp_path / "plan.json")
    return tmp_path / "plan.json"


def specs(shardings):
    return jax.tree.map(lambda sharding: sharding.spec, shardings)


def reloaded(fn, *args, folder, **options):
    plan = jaxshard.parallelize(fn, **{"mesh": mesh_of(8), "hardware": FREE_LINKS, **options}).plan(*args)
    plan.save(folder / "plan.json")
    return plan, Plan.load(folder / "plan.json")


def test_a_loaded_plan_is_the_whole_plan(plan, path):
    loaded = Plan.load(path)
    assert loaded.mesh.shape == plan.mesh.shape
    assert specs(loaded.in_shardings) == specs(plan.in_shardings)
    assert jax.tree.structure(loaded.out_shardings) == jax.tree.structure(plan.out_shardings)
    for field in dataclasses.fields(plan):
        if field.name not in ("mesh", "in_shardings", "out_shardings"):
            assert getattr(loaded, field.name) == getattr(plan, field.name)
    assert (str(loaded), loaded._repr_html_()) == (str(plan), plan._repr_html_())
    loaded.save(path.with_name("again.json"))
    assert json.loads(path.with_name("again.json").read_bytes()) == json.loads(path.read_bytes())


def test_a_saved_plan_runs(path):
    assert_same(jaxshard.parallelize(train, plan=path)(*ARGS), jax.jit(train)(*ARGS))


def test_loading_needs_no_devices(tmp_path):
    pod = AbstractMesh((64, 4), ("data", "model"))
    x = jax.ShapeDtypeStruct((4096, 4096), np.float32)
    plan, loaded = reloaded(lambda x: x @ x, x, folder=tmp_path, mesh=pod)
    assert loaded.mesh.shape == pod.shape and loaded.in_shardings == plan.in_shardings


def test_explicit_axes_are_kept(tmp_path):
    with jax.set_mesh(jax.make_mesh((8,), ("x",), (AxisType.Explicit,))):
        _, loaded = reloaded(jnp.sin, normal(0, 64), folder=tmp_path, mesh=None)
    assert loaded.mesh.axis_types == (AxisType.Explicit,)


def test_trees_of_other_classes_keep_their_names_and_order(tmp_path):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Model:
        z: object
        a: object
        _hidden: object

    Local = collections.namedtuple("Local", "second first")
    x, y = normal(0, 64, 3), normal(0, 3, 64)
    tree = [Model(x, y, None), Local(x, y), {("a", 1): x}, {2: y}, {frozenset(): x}]
    plan, loaded = reloaded(lambda tree: jax.tree.map(jnp.sin, tree), tree, folder=tmp_path)
    assert jax.tree.leaves(specs(loaded.in_shardings)) == jax.tree.leaves(specs(plan.in_shardings))
    model, local, by_tuple, by_number, _ = specs(loaded.out_shardings)
    assert (model["z"], local.second, by_tuple["a", 1]) == (P("x"),) * 3
    assert (model["a"], local.first, by_number[2]) == (P(None, "x"),) * 3


def whole_floats_as_integers(text):
    return json.dumps(
        json.loads(text, parse_float=lambda s: int(float(s)) if float(s) % 1 == 0 else float(s))
    )


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: json.dumps(json.loads(text), indent="\t", sort_keys=True, ensure_ascii=False).encode(),
        lambda text: whole_floats_as_integers(text).encode(),
        lambda text: json.dumps(json.loads(text, parse_int=float)).encode(),
    ],
)
def test_a_resaved_file_reads_like_a_clean_one(plan, path, resave):
    path.write_bytes(resave(path.read_text()))
    loaded = Plan.load(path)
    assert (str(loaded), loaded.recipe, loaded.hardware) == (str(plan), plan.recipe, plan.hardware)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda good: good[: len(good) // 2], "damaged: it is not whole JSON"),
        (lambda good: good.replace(b'"ops": [0', b'"ops": [1'), "damaged: .* checksum"),
        (lambda good: good.replace(b'"plan": {', b'"other": {'), "damaged: .* checksum"),
        (lambda good: good.replace(b'"version": 1', b'"version": "one"'), "its version is 'one'"),
        (lambda good: good.replace(b'"version": 1', b'"version": 2'), "version 2.* Upgrade jaxshard"),
        (lambda good: b"", "not a jaxshard plan: it is empty"),
        (lambda good: b"\x80\x04\x95 a pickle", "not a jaxshard plan: it is not JSON"),
        (lambda good: b"[1, 2]", 'not a jaxshard plan: it is JSON, but has no "format"'),
        (lambda good: b'{"format": "checkpoint"}', "its format is 'checkpoint'"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(path, spoil, cause):
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ShardingError, match=rf"plan\.json .*{cause}"):
        Plan.load(path)


def test_a_bad_path_is_refused(plan, tmp_path):
    with pytest.raises(ShardingError, match=r"absent\.json cannot be read: No such file"):
        Plan.load(tmp_path / "absent.json")
    with pytest.raises(ShardingError, match="cannot be written: No such file"):
        plan.save(tmp_path / "absent" / "plan.json")


def test_a_failed_save_leaves_the_old_file_and_nothing_else(plan, path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(ShardingError, match="No space left"):
        dataclasses.replace(plan, name="newer").save(path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_saving_keeps_a_link_and_the_permissions(plan, path):
    path.chmod(0o600)
    (link := path.with_name("latest.json")).symlink_to(path)
    dataclasses.replace(plan, name="newer").save(link)
    assert link.is_symlink() and Plan.load(path).name == "newer" and path.stat().st_mode & 0o777 == 0o600


def test_version_1_still_opens():
    """Never write this file again: it stands for those that users have."""
    plan = Plan.load(VERSION_1)
    assert dict(plan.mesh.shape) == {"x": 8}
    assert specs(plan.in_shardings) == ({"w": P("x")}, P(None, "x"))
    assert [(c.kind, c.bytes, c.source) for c in plan.collectives] == [("psum", 448, "model.py:2")]
    assert "f32[64@x, 16]" in str(plan) and "return x @ p[" in plan._repr_html_()


def test_a_released_plan_with_every_record_opens_whole(tmp_path):
    """Commit ae9ed81 wrote the plan, its text and its page. Never write them again."""
    plan = Plan.load(RELEASED)
    assert all(getattr(plan, field.name) for field in dataclasses.fields(plan) if field.name != "gap")
    plan.save(tmp_path / "again.json")
    before, after = (json.loads(path.read_bytes())["plan"] for path in (RELEASED, tmp_path / "again.json"))
    assert {name: after[name] for name in before} == before
    assert plan.text(full=True) + "\n" == RELEASED.with_suffix(".txt").read_text("utf-8")
    assert plan._repr_html_().partition("</style>")[2] + "\n" == RELEASED.with_suffix(".html").read_text(
        "utf-8"
    )


@pytest.mark.parametrize("change", [{"alternatives": ["a rewrite that is gone"]}, {"program": "0" * 64}])
def test_a_plan_that_no_longer_replays_asks_for_a_new_one(plan, change):
    older = dataclasses.replace(plan, recipe=plan.recipe | change)
    with pytest.raises(ShardingError, match=r"this version of JAX or jaxshard .* Drop `plan=`"):
        jaxshard.parallelize(train, plan=older)(*ARGS)


def test_a_huge_file_is_refused_without_being_read_whole(tmp_path):
    with open(path := tmp_path / "weights.safetensors", "wb") as stream:
        stream.truncate(1 << 40)
    with pytest.raises(ShardingError, match=r"safetensors is not a jaxshard plan: it is larger than 128"):
        Plan.load(path)
