"""With no hints, the search finds each known strategy where it is due."""

import jax
import pytest
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P
from models import transformer
from support import kinds, mesh_of, split_like_one_device

import jaxshard
from jaxshard.search import solver


def plan_for(shape, model, **options):
    step, args = model
    mesh = AbstractMesh(shape, tuple("abcd"[: len(shape)]))
    return jaxshard.parallelize(step, mesh, hardware="h100", donate_argnums=0, **options).plan(*args)


def weights_bytes(model):
    return sum(4 * leaf.size for leaf in jax.tree.leaves(model[1][0][0]))


def test_a_large_batch_gets_data_parallelism_with_a_split_optimizer():
    model = transformer(2048, 2, batch=256, length=512)
    plan = plan_for((8,), model)
    (_, (adam, _)), _ = plan.in_shardings
    assert all("a" in sharding.spec for sharding in jax.tree.leaves(adam.mu["layers"]))
    assert plan.wire_bytes < 2.2 * weights_bytes(model)  # one gather and one scatter of each weight


def test_a_large_model_gets_megatron():
    model = transformer(8192, 2, batch=8, length=64)
    plan = plan_for((8,), model)
    for layer in plan.in_shardings[0][0]["layers"]:
        assert layer["widen"].spec == layer["query"].spec == P(None, "a")
        assert layer["narrow"].spec == layer["mix"].spec == P("a")
    assert plan.wire_bytes < 0.05 * weights_bytes(model)


def test_one_long_sequence_is_split_along_its_length():
    plan = plan_for((8,), transformer(512, 2, batch=1, length=32768, heads=2))
    assert any("32768@a" in collective.reason for collective in plan.collectives)
    assert plan.peak_bytes < 2 * 2 * 4 * 32768**2  # no device holds both layers' whole attention scores


def test_a_tighter_limit_trades_bytes_for_memory_until_weights_are_gathered_twice():
    model = transformer(4096, 6, batch=64, length=256)
    free = plan_for((8,), model)
    plans = [plan_for((8,), model, memory_limit=share * free.peak_bytes) for share in (0.9, 0.7)]
    assert plans[1].peak_bytes <= 0.7 * free.peak_bytes
    assert plans[1].peak_bytes < plans[0].peak_bytes <= 0.9 * free.peak_bytes
    assert free.wire_bytes < plans[0].wire_bytes < plans[1].wire_bytes


def test_folding_repeated_layers_loses_little(monkeypatch):
    model = transformer(2048, 8, batch=16, length=512)
    monkeypatch.setattr(solver, "_FOLD_ABOVE", (10**9,) * 4)
    unfolded = plan_for((4, 2), model)
    monkeypatch.setattr(solver, "_FOLD_ABOVE", (0,) * 4)
    folded = plan_for((4, 2), model)
    assert folded.seconds < 1.03 * unfolded.seconds
    assert folded.gap < 0.03


def test_four_axes_do_as_well_as_one():
    model = transformer(2048, 1, batch=256, length=512)
    assert plan_for((2, 2, 2, 2), model).seconds < 1.25 * plan_for((16,), model).seconds


@pytest.mark.parametrize(
    ("mesh", "scanned"), [((8,), False), ((4, 2), True), ((2, 2, 2), False), ((3, 2), False)], ids=str
)
def test_a_training_step_whose_sizes_do_not_divide_is_one_devices(mesh, scanned):
    step, args = transformer(
        24, 2 if scanned else 1, 5, 7, heads=3, tokens=37, scanned=scanned, abstract=False
    )
    assert kinds(split_like_one_device(step, *args, mesh=mesh_of(*mesh), tolerance=1e-3))
