"""Array type aliases, and the small NumPy routines that several packages share."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Pixels = NDArray[np.uint8]
TagTargets = NDArray[np.int8]  # one value per tag: 1 for present, 0 for absent, and -1 for unknown

FOLD_COUNT = 5
KNN_NEIGHBOUR_COUNT = 20
KNN_TEMPERATURE = 0.07


class RegionFeatures(NamedTuple):
    """One row for each object or region that a network predicts in a set of images."""

    image_index: Ints
    class_index: Ints  # the most probable class
    uncertainty: Floats  # from 0 to 1
    vectors: Floats  # (n, dim)


def normalise_vectors(vectors: ArrayLike) -> Floats:
    """Scale `vectors` to unit length along the last axis. A zero vector stays zero."""
    values = np.asarray(vectors, dtype=np.float32)
    norms = np.sqrt(np.einsum("...d,...d->...", values, values))[..., None]
    unit_vectors: Floats = values / np.maximum(norms, np.float32(1e-20))
    return unit_vectors


def get_evenly_spaced_indices(item_count: int, max_count: int) -> Ints:
    """Return at most `max_count` distinct indices, evenly spaced over `range(item_count)`."""
    return np.linspace(0, item_count - 1, min(item_count, max_count)).astype(np.int64)


def assign_grouped_folds(labels: Ints, groups: Ints, seed: int, fold_count: int = FOLD_COUNT) -> Ints:
    """Return the fold index of each sample, below `fold_count`. Samples of one group get the same fold.

    The groups of each class are assigned round-robin, so every fold contains every class that has enough groups.
    """
    _, first_sample_indices, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    random_keys = np.random.default_rng(seed).random(len(first_sample_indices))
    group_order = np.lexsort((random_keys, labels[first_sample_indices]))
    return np.asarray(np.argsort(group_order)[group_indices] % fold_count, dtype=np.int64)


def find_rarest_tags(targets: TagTargets) -> Ints:
    """Return the index of the rarest tag in each row of (n, tags) `targets`, or the tag count for a row without one."""
    is_present = targets > 0
    order = np.argsort(is_present.sum(axis=0), kind="stable")
    return np.where(is_present.any(axis=1), order[is_present[:, order].argmax(axis=1)], targets.shape[1])


def compute_mean_cosine(vectors: Floats) -> float:
    """Estimate the mean cosine between pairs of unit `vectors`, which is the squared norm of their mean."""
    mean_vector = vectors[get_evenly_spaced_indices(len(vectors), 1024)].mean(axis=0)
    return float(mean_vector @ mean_vector)


def compute_balanced_weights(labels: Ints, sample_weights: Floats | None = None) -> Floats:
    """Return weights with a mean of 1 that give each class in `labels` the same total weight.

    Within a class they are proportional to the positive `sample_weights`, or equal.
    """
    class_totals = np.bincount(labels, sample_weights)
    weights = len(labels) / (np.count_nonzero(class_totals) * class_totals[labels])
    return np.asarray(weights if sample_weights is None else weights * sample_weights, np.float32)


def predict_knn(train_vectors: Floats, train_labels: Ints, query_vectors: Floats) -> Ints:
    """Classify each row of `query_vectors` by a similarity-weighted vote of its nearest `train_vectors`.

    Both arrays are (n, dim) unit vectors.
    """
    similarities = query_vectors @ train_vectors.T
    neighbour_count = min(KNN_NEIGHBOUR_COUNT, len(train_vectors))
    neighbours = np.argpartition(-similarities, neighbour_count - 1, axis=1)[:, :neighbour_count]
    weights = np.exp(np.take_along_axis(similarities, neighbours, axis=1) / KNN_TEMPERATURE)
    votes = np.zeros((len(query_vectors), train_labels.max() + 1))
    np.add.at(votes, (np.arange(len(query_vectors))[:, None], train_labels[neighbours]), weights)
    return np.asarray(votes.argmax(axis=1), np.int64)


def predict_linear_probabilities(weights: Floats, vectors: Floats) -> Floats:
    """Return the (n, classes) softmax of a linear model. `weights` is (classes, dim + 1), with the bias last."""
    values = vectors @ weights[:, :-1].T  # updated in place, so only one (n, classes) array is allocated
    values += weights[:, -1]
    values -= values.max(axis=1, keepdims=True)
    np.exp(values, out=values)
    values /= values.sum(axis=1, keepdims=True)
    return np.asarray(values, np.float32)


def predict_binary_probabilities(weights: Floats, vectors: Floats) -> Floats:
    """Return the (n, outputs) sigmoids of a linear model. `weights` is (outputs, dim + 1), with the bias last."""
    values = vectors @ (weights[:, :-1].T / 2)  # updated in place, as above
    values += weights[:, -1] / 2
    np.tanh(values, out=values)
    values += 1
    values /= 2
    return np.asarray(values, np.float32)
