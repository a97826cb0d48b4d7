"""Folds repeated layers: nodes that play the same part get one class, and so one label."""

import numpy as np

_LEAST_REPEATS = 3


def repeated_classes(kinds: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Colour refinement from each node's kind. Classes are numbered in the order they first appear.

    A class splits only if at least two of its parts repeat. Otherwise their distances from the first
    and last layer would tell all layers apart.
    """
    sources, targets, links = edges.T
    colours = kinds
    while True:
        seen = np.zeros(len(kinds), np.uint64)
        np.add.at(seen, sources, _scrambled(_scrambled(colours[targets]) + _scrambled(2 * links)))
        np.add.at(seen, targets, _scrambled(_scrambled(colours[sources]) ^ _scrambled(2 * links + 1)))
        signatures = _scrambled(seen + _scrambled(colours))
        _, first, parts, sizes = np.unique(
            signatures, return_index=True, return_inverse=True, return_counts=True
        )
        splits = np.bincount(colours[first], sizes >= _LEAST_REPEATS)[colours] >= 2
        if not splits.any():
            _, first, classes = np.unique(colours, return_index=True, return_inverse=True)
            return np.argsort(np.argsort(first))[classes]
        colours = np.unique(np.where(splits, colours.max() + 1 + parts, colours), return_inverse=True)[1]


def _scrambled(numbers: np.ndarray) -> np.ndarray:
    """SplitMix64's output function."""
    bits = numbers.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)
