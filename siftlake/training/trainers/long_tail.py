"""A linear probe for skewed class sizes and for synthetic samples.

Class weights alone leave a rare class with too small a region, because its few samples understate its spread. This
probe borrows that spread from all classes, by whitening with their pooled within-class covariance. It then raises the
logits of the small classes (logit adjustment, arXiv 2007.07314).
"""

import numpy as np
from scipy.sparse import csr_array

from siftlake.arrays import Floats, Ints, Mask, get_evenly_spaced_indices
from siftlake.index.neighbour_projection import NeighbourProjection
from siftlake.training.trainers.linear_probe import (
    INVERSE_PENALTIES,
    MIN_TUNING_LABELS,
    LinearProbe,
    ProbeHyperparameters,
    fit_with_hyperparameters,
)
from siftlake.training.trainers.logistic_regression import COVARIANCE_ROWS

MIN_IMBALANCE_RATIO = 5  # of the largest class to the smallest
SUFFICIENT_CLASS_SIZE = 200  # the adjustment of a larger class tends to 0, since class weights suffice for it
LOGIT_ADJUSTMENT = 0.5  # more favours balanced test data, and less favours test data with the training imbalance
COVARIANCE_SHRINKAGE = 2.0  # added to each eigenvalue, as a multiple of their mean
SYNTHETIC_WEIGHT = 0.25  # relative to a real sample, as in DataDream (arXiv 2407.10910)


def is_long_tailed(labels: Ints) -> bool:
    """Return whether the class sizes of `labels`, numbered from 0 without gaps, call for `fit_long_tail_probe`."""
    counts = np.bincount(labels)
    is_skewed = counts.max() >= MIN_IMBALANCE_RATIO * counts.min()
    return bool(is_skewed and counts.min() < SUFFICIENT_CLASS_SIZE and len(labels) >= MIN_TUNING_LABELS)


def compute_sample_weights(labels: Ints, is_synthetic: Mask) -> Floats:
    """Return 1 for a real sample and at most SYNTHETIC_WEIGHT for a synthetic one.

    Together, the synthetic samples of a class never outweigh its real ones, if it has any.
    """
    real_counts = np.bincount(labels, ~is_synthetic)[labels]
    synthetic_counts = np.bincount(labels, is_synthetic)[labels]
    max_weights = np.where(real_counts > 0, real_counts / synthetic_counts.clip(min=1), 1)
    return np.asarray(np.where(is_synthetic, np.minimum(SYNTHETIC_WEIGHT, max_weights), 1), np.float32)


def fit_long_tail_probe(vectors: Floats, labels: Ints, is_synthetic: Mask, class_count: int) -> LinearProbe:
    """Fit a probe with `class_count` outputs on (n, dim) `vectors`. A class absent from `labels` is never predicted."""
    sample_weights = compute_sample_weights(labels, is_synthetic)
    class_sizes = np.bincount(labels, sample_weights, class_count).clip(min=1)
    projection = _fit_whitening(vectors, labels, sample_weights, class_sizes)
    hyperparameters = ProbeHyperparameters(INVERSE_PENALTIES[0] * float(sample_weights.mean()), projection)
    weights = fit_with_hyperparameters(hyperparameters, vectors, labels, class_count, sample_weights).weights
    weights[:, -1] += LOGIT_ADJUSTMENT * np.log1p(SUFFICIENT_CLASS_SIZE / class_sizes)
    return LinearProbe(weights)


def _fit_whitening(vectors: Floats, labels: Ints, sample_weights: Floats, class_sizes: Floats) -> NeighbourProjection:
    """A class contributes to the covariance in proportion to the square root of its size."""
    memberships = csr_array((sample_weights, (labels, np.arange(len(labels)))), (len(class_sizes), len(labels)))
    class_means = (memberships @ vectors / class_sizes[:, None]).astype(np.float32)
    rows = get_evenly_spaced_indices(len(labels), COVARIANCE_ROWS)
    residuals = vectors[rows] - class_means[labels[rows]]
    residuals *= np.sqrt(sample_weights[rows] / np.sqrt(class_sizes[labels[rows]]))[:, None]
    variances, axes = np.linalg.eigh(residuals.T @ residuals)
    relative_variances = variances.clip(min=0) / max(variances.mean(), np.finfo(np.float32).eps)
    return NeighbourProjection(vectors.mean(axis=0), axes / np.sqrt(relative_variances + COVARIANCE_SHRINKAGE))
