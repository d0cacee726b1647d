"""Injects label noise. Each function returns a copy of `labels` with an exact number of them changed."""

import numpy as np

from siftlake.arrays import Ints

BACKGROUND, TARGET = 0, 1


def add_uniform_noise(labels: Ints, rate: float, class_count: int, rng: np.random.Generator) -> Ints:
    """Change the fraction `rate` of `labels` to another class, chosen uniformly."""
    rows = rng.permutation(len(labels))[: round(rate * len(labels))]
    noisy_labels = labels.copy()
    noisy_labels[rows] = (labels[rows] + rng.integers(1, class_count, len(rows))) % class_count
    return noisy_labels


def add_signed_noise(labels: Ints, rate: float, rng: np.random.Generator) -> Ints:
    """Flip binary `labels` in one direction.

    At a `rate` of -0.5, half of the targets become background. At 0.5, as many background samples become targets.
    """
    source_class = TARGET if rate < 0 else BACKGROUND
    flip_count = round(abs(rate) * int((labels == TARGET).sum()))
    noisy_labels = labels.copy()
    noisy_labels[rng.permutation(np.flatnonzero(labels == source_class))[:flip_count]] = 1 - source_class
    return noisy_labels
