"""Separates a model's errors between similar classes from label noise between them.

Labels alone cannot tell the two apart, so a fitted confusion matrix contains both. It is split by a prior: noise that
is spread evenly over the classes is label noise, and the rest is the model's error, up to a bound that grows with the
model's own uncertainty between the two classes.
"""

from typing import NamedTuple

import numpy as np

from siftlake.arrays import Floats, get_evenly_spaced_indices
from siftlake.curation.noise_model import CALIBRATION_ROWS, Reals

# If a model expects to confuse this fraction of the samples with similar classes, it makes at most as many errors that
# it does not expect. That ratio grows with the square of the fraction.
REFERENCE_OVERLAP = 0.105


class ClassOverlap(NamedTuple):
    """Row i is the mean predicted distribution of the samples that a model attributes to class i."""

    matrix: Floats  # (classes, classes)
    baseline: Reals  # (classes, 1): the median off-diagonal cell of each row, which is that of an unrelated class

    @classmethod
    def from_probabilities(cls, probabilities: Floats) -> "ClassOverlap":
        subsample = probabilities[get_evenly_spaced_indices(len(probabilities), CALIBRATION_ROWS)]
        matrix = subsample.T @ subsample + np.float32(1e-12)
        matrix /= matrix.sum(axis=1, keepdims=True)
        return cls(matrix, compute_off_diagonal_medians(matrix)[:, None])


def compute_off_diagonal_medians(matrix: Reals) -> Reals:
    """Return the median of each row of the square `matrix`, without its diagonal cell."""
    return np.asarray(np.median(matrix[~np.eye(len(matrix), dtype=bool)].reshape(len(matrix), -1), axis=1))


def separate_model_errors(log_probabilities: Floats, confusion: Reals) -> tuple[Floats, Reals]:
    """Move the model's errors from `confusion`, (true class, label), into its `log_probabilities`, (n, classes).

    The likelihood of the labels hardly changes, but fewer of them count as wrong.
    """
    probabilities = np.exp(log_probabilities)
    class_fractions = probabilities.mean(axis=0) + 1e-9
    overlap, baseline = ClassOverlap.from_probabilities(probabilities)
    is_error = ~np.eye(len(confusion), dtype=bool)
    excess = (overlap - baseline).clip(0) * is_error
    uniform_noise = np.average(confusion, weights=class_fractions[:, None] * (is_error & (excess == 0)))
    # Symmetric, because a class that the model merges into another shows their overlap only in its own row.
    bounds = (excess + excess.T) / 2 * (class_fractions @ excess.sum(axis=1) / REFERENCE_OVERLAP) ** 2
    errors = (confusion - uniform_noise).clip(0, bounds)
    transfer = errors - np.diag(errors.sum(axis=1))
    probabilities += probabilities @ transfer.astype(np.float32)
    return np.log(probabilities.clip(np.finfo(np.float32).tiny)), confusion - transfer
