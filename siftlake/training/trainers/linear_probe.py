"""A linear probe: logistic regression on frozen embeddings."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from siftlake.arrays import (
    Floats,
    Ints,
    assign_grouped_folds,
    compute_balanced_weights,
    get_evenly_spaced_indices,
    predict_linear_probabilities,
)
from siftlake.parallel import map_in_threads
from siftlake.training.trainers.logistic_regression import fit_logistic

if TYPE_CHECKING:
    from siftlake.index.neighbour_projection import NeighbourProjection

# Inverse L2 penalties, with the default first, for vectors that are scaled to a mean squared norm of 1.
INVERSE_PENALTIES = (10.0, 1.0, 100.0)
MIN_TUNING_LABELS = 100  # with fewer labels, hyperparameter selection is dominated by noise
MAX_TUNING_LABELS = 5000  # larger training sets are subsampled for hyperparameter selection
HOLDOUT_FOLD_COUNT = 2
ABSENT_CLASS_LOGIT = -50


@dataclass(frozen=True)
class LinearProbe:
    weights: Floats  # (classes, dim + 1), with the bias last

    def predict_probabilities(self, vectors: Floats) -> Floats:
        """Return the (n, classes) probabilities of (n, dim) `vectors`."""
        return predict_linear_probabilities(self.weights, vectors)


class ProbeHyperparameters(NamedTuple):
    inverse_penalty: float
    projection: "NeighbourProjection | None" = None


@contextmanager
def _limit_blas_threads() -> Iterator[None]:
    """Use one BLAS thread per fit: candidates are fitted in parallel, and small products gain nothing from more."""
    with threadpool_limits(1, "blas"):
        yield


@_limit_blas_threads()
def fit_probe(
    vectors: Floats, labels: Ints, groups: Ints, seed: int, projection: "NeighbourProjection | None" = None
) -> LinearProbe:
    """Select hyperparameters and fit a class-balanced probe on (n, dim) `vectors`.

    `labels` contains at least two classes, numbered from 0 without gaps. `projection` is applied to the vectors unless
    it increases the holdout loss.
    """
    hyperparameters = select_hyperparameters(vectors, labels, groups, seed, projection)
    return _fit_projected(hyperparameters, vectors, labels, int(labels.max()) + 1)


@_limit_blas_threads()
def select_hyperparameters(
    vectors: Floats, labels: Ints, groups: Ints, seed: int, projection: "NeighbourProjection | None" = None
) -> ProbeHyperparameters:
    """Select the penalty, and whether to use `projection`, by class-balanced log loss on held-out groups.

    A candidate replaces the default only if its loss is lower by more than one standard error.
    """
    class_count = int(labels.max()) + 1
    indices = get_evenly_spaced_indices(len(labels), MAX_TUNING_LABELS)
    vectors, labels = vectors[indices], labels[indices]
    is_holdout = assign_grouped_folds(labels, groups[indices], seed) < HOLDOUT_FOLD_COUNT
    if len(labels) < MIN_TUNING_LABELS or is_holdout.all():
        return ProbeHyperparameters(INVERSE_PENALTIES[0], projection)
    holdout_labels = labels[is_holdout]

    def compute_holdout_losses(candidate: ProbeHyperparameters) -> Floats:
        probe = _fit_projected(candidate, vectors[~is_holdout], labels[~is_holdout], class_count)
        likelihoods = probe.predict_probabilities(vectors[is_holdout])[np.arange(len(holdout_labels)), holdout_labels]
        return np.asarray(-np.log(likelihoods + 1e-4) * compute_balanced_weights(holdout_labels))

    projections = [projection, None] if projection else [None]
    candidates = [ProbeHyperparameters(*pair) for pair in product(INVERSE_PENALTIES, projections)]
    losses = np.array(list(map_in_threads(compute_holdout_losses, candidates)))
    differences = losses - losses[0]
    standard_errors = differences.std(axis=1) / np.sqrt(len(holdout_labels))
    return candidates[int(np.argmin(differences.mean(axis=1) + standard_errors))]


@_limit_blas_threads()
def fit_with_hyperparameters(
    hyperparameters: ProbeHyperparameters,
    vectors: Floats,
    labels: Ints,
    class_count: int,
    sample_weights: Floats | None = None,
) -> LinearProbe:
    """Fit a class-balanced probe with `class_count` outputs. A class absent from `labels` is never predicted.

    `sample_weights` are the relative weights of the samples within each class.
    """
    return _fit_projected(hyperparameters, vectors, labels, class_count, sample_weights)


def standardise_vectors(vectors: Floats) -> tuple[Floats, Floats, float]:
    """Return `vectors` centred and with a mean squared norm of 1, then the mean and the scale that were removed."""
    mean = vectors.mean(axis=0)
    features = vectors - mean
    scale = float(np.sqrt(np.einsum("nd,nd->n", features, features).mean())) or 1.0
    features /= scale
    return features, mean, scale


def _fit_projected(
    hyperparameters: ProbeHyperparameters,
    vectors: Floats,
    labels: Ints,
    class_count: int,
    sample_weights: Floats | None = None,
) -> LinearProbe:
    inverse_penalty, projection = hyperparameters
    features = projection(vectors) if projection else vectors
    weights = _fit_weights(features, labels, class_count, inverse_penalty, sample_weights)
    return LinearProbe(projection.fold_into_weights(weights) if projection else weights)


def _fit_weights(
    vectors: Floats, labels: Ints, class_count: int, inverse_penalty: float, sample_weights: Floats | None
) -> Floats:
    weights = np.zeros((class_count, vectors.shape[1] + 1), np.float32)
    present_classes = np.unique(labels)
    weights[:, -1] = np.where(np.isin(np.arange(class_count), present_classes), 0, ABSENT_CLASS_LOGIT)
    if len(present_classes) > 1:
        features, mean, scale = standardise_vectors(vectors)
        if len(present_classes) == 2:
            # Two softmax rows of ±w/2 have half the penalty of the single row w of binary logistic regression.
            inverse_penalty /= 2
        dense_labels = np.searchsorted(present_classes, labels)
        coefficients, intercepts = fit_logistic(features, dense_labels, inverse_penalty, sample_weights)
        coefficients /= scale
        weights[present_classes] = np.column_stack([coefficients, intercepts - coefficients @ mean])
    return weights
