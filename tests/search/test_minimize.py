import itertools

import numpy as np
import pytest

from jaxshard.search.fold import repeated_classes
from jaxshard.search.minimize import minimize


def energy_of(labels, unary, pairs):
    return sum(cost[x] for cost, x in zip(unary, labels)) + sum(t[labels[a], labels[b]] for a, b, t in pairs)


@pytest.mark.parametrize("seed", range(12))
def test_the_true_minimum_lies_between_the_bound_and_the_energy(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 4, 8)
    unary = [rng.random(size) for size in sizes]
    pairs = [(a, b, rng.random((sizes[a], sizes[b]))) for a, b in rng.integers(0, 8, (4 * seed, 2)).tolist()]
    least = min(energy_of(labels, unary, pairs) for labels in itertools.product(*map(range, sizes)))
    labels, energy, bound = minimize(unary, pairs)
    assert energy == pytest.approx(energy_of(labels, unary, pairs))
    assert bound - 1e-9 <= least <= energy + 1e-9 <= 1.03 * least


def test_layers_fold_onto_one_but_different_roles_stay_apart():
    kinds = np.array([0, 0, 1, 2] * 30)  # the two nodes of kind 0 have different neighbours
    edges = np.array([(i, i + 1, 0) for i in range(len(kinds) - 1)])
    classes = repeated_classes(kinds, edges)
    assert len(set(classes[40:44])) == 4
    assert (classes[8:-12] == classes[12:-8]).all()
