"""A linear probe for tags: one logistic regression and one threshold per tag, on frozen embeddings."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from siftlake.arrays import (
    FOLD_COUNT,
    Floats,
    Ints,
    Mask,
    TagTargets,
    assign_grouped_folds,
    find_rarest_tags,
    predict_binary_probabilities,
)
from siftlake.parallel import map_in_threads
from siftlake.training.metrics.tagging import fit_thresholds
from siftlake.training.trainers.linear_probe import MAX_TUNING_LABELS, MIN_TUNING_LABELS, standardise_vectors
from siftlake.training.trainers.logistic_regression import fit_binary_logistic

# With the default first, for vectors that are scaled to a mean squared norm of 1.
INVERSE_PENALTIES = (100.0, 10.0, 1.0)
MIN_TUNING_POSITIVES = 30  # per tag, in the subsample of a large training set
AUDIT_INVERSE_PENALTY = 10.0
MAX_AUDIT_ROWS = 30_000  # that are fitted
MAX_AUDIT_CELLS = 3_000_000  # fitted rows times tags
MAX_LOGIT = 14
PREDICTION_BLOCK_SIZE = 4096


@dataclass(frozen=True)
class TagProbe:
    weights: Floats  # (tags, dim + 1), with the bias last
    thresholds: list[float]  # the minimum probability of each predicted tag

    def predict_probabilities(self, vectors: Floats) -> Floats:
        """Return the (n, tags) probabilities of (n, dim) `vectors`."""
        return predict_binary_probabilities(self.weights, vectors)

    def predict_tags(self, vectors: Floats) -> Mask:
        """Return whether each of (n, dim) `vectors` has each tag, (n, tags)."""
        return self.predict_probabilities(vectors) >= np.array(self.thresholds)


def fit_tag_probe(vectors: Floats, targets: TagTargets, groups: Ints, seed: int) -> TagProbe:
    """Fit a probe on (n, dim) `vectors` and (n, tags) `targets`.

    The penalty and the thresholds are chosen on out-of-fold predictions, with each of `groups` in one fold. The
    thresholds therefore use every training positive, and no validation sample.
    """
    rarest_tags = find_rarest_tags(targets)
    rows = _subsample_rows(rarest_tags, MAX_TUNING_LABELS, seed)
    folds = assign_grouped_folds(rarest_tags[rows], groups[rows], seed)
    with threadpool_limits(1, "blas"):
        if not folds.any():  # a single group
            return TagProbe(_fit_weights(vectors, targets, INVERSE_PENALTIES[0]), [0.5] * targets.shape[1])
        penalties = INVERSE_PENALTIES if len(rows) >= MIN_TUNING_LABELS else INVERSE_PENALTIES[:1]
        candidates = [_predict_out_of_fold(vectors[rows], targets[rows], folds, penalty) for penalty in penalties]
    best_index = int(np.argmin([_compute_log_loss(targets[rows], candidate) for candidate in candidates]))
    thresholds = fit_thresholds(targets[rows], candidates[best_index])
    return TagProbe(_fit_weights(vectors, targets, penalties[best_index]), thresholds)


def predict_audit_logits(vectors: NDArray[Any], is_given: Mask, groups: Ints, is_trainable: Mask, seed: int) -> Floats:
    """Return the (n, tags) out-of-fold logits of (n, dim) `vectors`, from probes fitted on the tags `is_given`.

    Each of `groups` is in one fold. Samples outside `is_trainable` are scored but never fitted.
    """
    targets = is_given.view(np.int8)
    rarest_tags = find_rarest_tags(targets)
    folds = assign_grouped_folds(rarest_tags, groups, seed)
    rows = np.flatnonzero(is_trainable)
    rows = rows[_subsample_rows(rarest_tags[rows], min(MAX_AUDIT_ROWS, MAX_AUDIT_CELLS // len(targets.T)), seed)]
    logits = np.zeros(targets.shape, np.float32)

    def predict_fold(fold: int) -> None:
        fitted_rows, validation_rows = rows[folds[rows] != fold], np.flatnonzero(folds == fold)
        if len(fitted_rows) and len(validation_rows):
            weights = _fit_weights(vectors[fitted_rows].astype(np.float32), targets[fitted_rows], AUDIT_INVERSE_PENALTY)
            for block in np.array_split(validation_rows, 1 + len(validation_rows) // PREDICTION_BLOCK_SIZE):
                logits[block] = vectors[block] @ weights[:, :-1].T + weights[:, -1]

    with threadpool_limits(1, "blas"):
        list(map_in_threads(predict_fold, range(FOLD_COUNT)))
    return logits.clip(-MAX_LOGIT, MAX_LOGIT, out=logits)


def _subsample_rows(rarest_tags: Ints, row_count: int, seed: int) -> Ints:
    """Return about `row_count` random rows, with enough further ones to represent the rare tags."""
    rates = np.maximum(row_count / len(rarest_tags), MIN_TUNING_POSITIVES / np.bincount(rarest_tags).clip(1))
    return np.flatnonzero(np.random.default_rng(seed).random(len(rarest_tags)) < rates[rarest_tags])


def _predict_out_of_fold(vectors: Floats, targets: TagTargets, folds: Ints, inverse_penalty: float) -> Floats:
    probabilities = np.empty(targets.shape, np.float32)

    def predict_fold(fold: int) -> None:
        is_held_out = folds == fold
        if is_held_out.any():
            weights = _fit_weights(vectors[~is_held_out], targets[~is_held_out], inverse_penalty)
            probabilities[is_held_out] = predict_binary_probabilities(weights, vectors[is_held_out])

    list(map_in_threads(predict_fold, range(FOLD_COUNT)))
    return probabilities


def _compute_log_loss(targets: TagTargets, probabilities: Floats) -> float:
    likelihoods = np.where(targets > 0, probabilities, 1 - probabilities)[targets >= 0]
    return float(-np.log(likelihoods + 1e-4).sum())


def _fit_weights(vectors: Floats, targets: TagTargets, inverse_penalty: float) -> Floats:
    features, mean, scale = standardise_vectors(vectors)
    coefficients, intercepts = fit_binary_logistic(features, targets, inverse_penalty)
    coefficients /= scale
    return np.column_stack([coefficients, intercepts - coefficients @ mean]).astype(np.float32)
