"""Out-of-fold scores: each sample is scored by a model that was fitted on neither it nor its group.

Ridge regression is linear in the labels, so wrong ones average out and are not memorised. It also has a closed form:
all folds share one pass over the features, and refitting to corrected labels costs almost nothing.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cho_solve, cholesky
from scipy.sparse import csr_array

from siftlake.arrays import Floats, Ints, Mask, get_evenly_spaced_indices, normalise_vectors
from siftlake.parallel import map_in_threads

SMOOTHING_NEIGHBOURS = 10
SMOOTHING_WEIGHT = 0.35  # of the neighbours' mean, in each iteration
SMOOTHING_ITERATIONS = 3
SAMPLES_PER_NEIGHBOUR = 50  # limits the neighbours in a small set, where the tenth is of another class
MAX_SMOOTHED_ROWS = 20_000  # more labels describe the classes better than the neighbours do
COLUMN_BLOCK_SIZE = 16
WHITENING_ROWS = 4096
WHITENING_POWER = 0.25  # of each principal component's variance; 0.5 would equalise them
WHITENING_FLOOR = 0.3  # added to each variance, as a fraction of their mean
LANDMARK_COUNT = 1024
KERNEL_SCALE = 1.5  # the kernel is exp(-KERNEL_SCALE) at the mean distance
PENALTY_JITTER = 1e-5  # as a fraction of the Gram matrix's mean diagonal; exceeds its float32 rounding errors
MAX_FITTED_ROWS = 60_000
MIN_FITTED_ROWS_PER_CLASS = 200
PREDICTION_BLOCK_SIZE = 4096


class FeatureMap(NamedTuple):
    """Computes the features of rows on demand, so that only the fitted rows' need to be stored."""

    compute_features: Callable[[Ints], Floats]
    penalty: Floats  # (features, features): the quadratic form of the weights that the regression adds to its loss

    @classmethod
    def from_vectors(cls, vectors: Floats) -> "FeatureMap":
        """Return the identity map on `vectors`, (n, dim), with their total variance as the penalty."""
        return cls(vectors.__getitem__, vectors.var(axis=0).sum() * np.eye(vectors.shape[1], dtype=np.float32))


def smooth_vectors(vectors: Floats, rows: Ints, neighbours: Ints, output_indices: Ints) -> NDArray[np.float16]:
    """Average `vectors[rows]` with their neighbours, labelled or not, which tightens the clusters.

    `neighbours`, (len(rows), k), and `output_indices` are indices into `rows`; -1 means no neighbour. The result is
    (len(output_indices), dim). Above MAX_SMOOTHED_ROWS, the vectors are only copied.
    """
    if len(output_indices) > MAX_SMOOTHED_ROWS:
        output = np.empty((len(output_indices), vectors.shape[1]), np.float16)
        for start in range(0, len(output), PREDICTION_BLOCK_SIZE):
            block = slice(start, start + PREDICTION_BLOCK_SIZE)
            output[block] = vectors[rows[output_indices[block]]]
        return output
    nearest = neighbours[:, : min(SMOOTHING_NEIGHBOURS, len(rows) // SAMPLES_PER_NEIGHBOUR)]
    row_starts = np.append(0, np.cumsum((nearest >= 0).sum(axis=1))).astype(np.int32)
    adjacency = csr_array(
        (np.ones(row_starts[-1], np.float32), nearest[nearest >= 0], row_starts), shape=(len(rows), len(rows))
    )
    adjacency = adjacency + adjacency.T
    adjacency.data *= np.repeat(SMOOTHING_WEIGHT / np.maximum(adjacency.sum(axis=1), 1), np.diff(adjacency.indptr))
    output_adjacency = adjacency[output_indices]
    output = np.empty((len(output_indices), vectors.shape[1]), np.float16)

    def smooth_columns(start: int) -> None:
        columns = slice(start, start + COLUMN_BLOCK_SIZE)
        smoothed = vectors[rows, columns]
        self_term = (1 - SMOOTHING_WEIGHT) * smoothed
        for _ in range(SMOOTHING_ITERATIONS - 1):
            smoothed = adjacency @ smoothed
            smoothed += self_term
        output[:, columns] = output_adjacency @ smoothed + self_term[output_indices]

    list(map_in_threads(smooth_columns, range(0, vectors.shape[1], COLUMN_BLOCK_SIZE)))
    return output


def fit_kernel_features(vectors: NDArray[Any], seed: int) -> FeatureMap:
    """Return the values of a Gaussian kernel at random landmarks among `vectors` (the Nyström method)."""
    whiten = _fit_whitening(vectors)
    landmarks = whiten(vectors[np.random.default_rng(seed).permutation(len(vectors))[:LANDMARK_COUNT]])
    scale = np.float32(KERNEL_SCALE / max(1 - float((landmarks @ landmarks.T).mean()), 1e-4))

    def compute_kernel(unit_vectors: Floats) -> Floats:
        values = unit_vectors @ (scale * landmarks.T)
        values -= scale
        return np.asarray(np.exp(values, out=values))

    return FeatureMap(lambda rows: compute_kernel(whiten(vectors[rows])), compute_kernel(landmarks))


def _fit_whitening(vectors: NDArray[Any]) -> Callable[[NDArray[Any]], Floats]:
    """Return a map to unit vectors that damps the principal components of `vectors`.

    In images that are not photos, those mostly encode exposure or background rather than the class.
    """
    subsample = normalise_vectors(vectors[get_evenly_spaced_indices(len(vectors), WHITENING_ROWS)])
    centre = subsample.mean(axis=0)
    subsample -= centre
    variances, components = np.linalg.eigh(subsample.T @ subsample)
    components /= (variances.clip(0) + WHITENING_FLOOR * variances.mean() + 1e-9) ** WHITENING_POWER
    return lambda batch: normalise_vectors((normalise_vectors(batch) - centre) @ components)


def subsample_training_rows(labels: Ints, is_trainable: Mask, seed: int) -> Mask:
    """Return `is_trainable`, or above MAX_FITTED_ROWS a random subset of it in which every class is represented."""
    class_sizes = np.bincount(labels[is_trainable], minlength=labels.max() + 1).clip(1)
    sampling_rates = np.maximum(MAX_FITTED_ROWS / is_trainable.sum(), MIN_FITTED_ROWS_PER_CLASS / class_sizes)
    return np.asarray(is_trainable & (np.random.default_rng(seed).random(len(labels)) < sampling_rates[labels]))


class OutOfFoldRidge:
    """Cross-validated ridge regression. `folds` has each row's fold; rows outside `is_fitted` are only scored."""

    def __init__(self, feature_map: FeatureMap, folds: Ints, is_fitted: Mask) -> None:
        self._compute_features = feature_map.compute_features
        # Each list has one entry per fold.
        self._fitted_rows = [np.flatnonzero((folds == fold) & is_fitted) for fold in np.unique(folds)]
        self._unfitted_rows = [np.flatnonzero((folds == fold) & ~is_fitted) for fold in np.unique(folds)]
        self._features = [self._compute_features(rows) for rows in self._fitted_rows]
        self._feature_mean = sum(features.sum(axis=0) for features in self._features) / max(1, int(is_fitted.sum()))
        for features in self._features:
            features -= self._feature_mean
        self._feature_sums = [features.sum(axis=0) for features in self._features]
        grams = [features.T @ features for features in self._features]
        system = sum(grams, feature_map.penalty.astype(np.float64))
        system += (PENALTY_JITTER * system.diagonal().mean() + 1e-9) * np.eye(len(system))
        self._cholesky_factors = [
            cholesky((system - gram).T, lower=True, overwrite_a=True, check_finite=False).astype(np.float32)
            for gram in grams
        ]

    def predict(self, targets: Floats) -> Floats:
        """Fit `targets`, (n, outputs), and return each row's prediction by the model of the other folds."""
        fold_targets = [targets[rows] for rows in self._fitted_rows]
        moments = [features.T @ values for features, values in zip(self._features, fold_targets, strict=True)]
        total_moment, target_total = sum(moments), sum(values.sum(axis=0) for values in fold_targets)
        fitted_count = sum(map(len, fold_targets))
        predictions = np.empty_like(targets)
        for fold, values in enumerate(fold_targets):
            target_mean = (target_total - values.sum(axis=0)) / max(1, fitted_count - len(values))
            # The features are centred, so those of the other folds sum to the negative of this fold's.
            moment = total_moment - moments[fold] + np.outer(self._feature_sums[fold], target_mean)
            weights = cho_solve((self._cholesky_factors[fold], True), moment, check_finite=False)
            predictions[self._fitted_rows[fold]] = self._features[fold] @ weights + target_mean
            intercept = target_mean - self._feature_mean @ weights
            unfitted_rows = self._unfitted_rows[fold]
            for start in range(0, len(unfitted_rows), PREDICTION_BLOCK_SIZE):
                rows = unfitted_rows[start : start + PREDICTION_BLOCK_SIZE]
                predictions[rows] = self._compute_features(rows) @ weights + intercept
        return predictions
