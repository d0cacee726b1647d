"""Linear maps and a neighbour graph, fitted without labels, that help a classifier with few labels.

Where neighbours mostly share a class, the directions in which a vector predicts the mean of its neighbourhood separate
the classes, and the neighbour projection amplifies them. Where neighbours share only a background, as with small
defects, whitening is better. The labels choose between the maps, and each can be folded into a probe's weights.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, diags_array

from siftlake.arrays import Floats, Ints, Mask, get_evenly_spaced_indices, normalise_vectors
from siftlake.index.graph import build_neighbour_graph

MIN_SAMPLES = 200  # with fewer, neighbours often belong to other classes
MAX_SAMPLES = 4000  # more do not improve the projection
NEIGHBOUR_COUNT = 10
RANDOM_WALK_STEPS = 4
MAX_LABELS = 2000
MAX_LABELLED_FRACTION = 0.5
RIDGE_PENALTY = 0.1  # as a fraction of the mean variance
IDENTITY_WEIGHT = 0.3  # retains every direction, so that enough labels can outweigh the neighbour graph
WHITENING_SHRINKAGE = 4.0  # added to each eigenvalue, as a multiple of their mean
LOG_PRIORS = (2.0, 1.5, 0.5, 0.0)  # of the fields of Projections
MAX_EVIDENCE_LABELS = 400
NOISE_VARIANCES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0)  # relative to the variance of the signal


@dataclass(frozen=True)
class NeighbourProjection:
    centre: Floats  # (dim,)
    matrix: Floats  # (dim, dim)

    def __call__(self, vectors: Floats) -> Floats:
        return np.asarray((vectors - self.centre) @ self.matrix)

    def fold_into_weights(self, weights: Floats) -> Floats:
        """Convert `weights` (classes, dim + 1), bias last, for projected vectors to weights for unprojected ones."""
        coefficients = weights[:, :-1] @ self.matrix.T
        return np.column_stack([coefficients, weights[:, -1] - coefficients @ self.centre])


class Projections(NamedTuple):
    """Each of these maps centres the pool and gives it a mean squared norm of 1."""

    neighbour: NeighbourProjection
    blended: NeighbourProjection  # `neighbour` and `identity` in equal parts
    identity: NeighbourProjection
    whitening: NeighbourProjection


@dataclass(frozen=True)
class PoolStructure:
    """What the embeddings of a pool show without their labels."""

    vectors: Floats  # (at most MAX_SAMPLES, dim), evenly spaced over the pool
    transitions: csr_array  # the step probabilities of a random walk on the neighbour graph of `vectors`
    projections: Projections

    def select_projection(self, vectors: Floats, labels: Ints) -> NeighbourProjection:
        """Return the projection with the highest posterior probability, given the `labels` of (n, dim) `vectors`.

        Unlike cross-validation, the marginal likelihood works with one label per class, and on actively selected ones.
        """
        rows = get_evenly_spaced_indices(len(labels), MAX_EVIDENCE_LABELS)
        targets = labels[rows, None] == np.unique(labels[rows])
        log_evidences = [_compute_log_evidence(project(vectors[rows]), targets) for project in self.projections]
        return self.projections[int(np.argmax(np.add(log_evidences, LOG_PRIORS)))]


def is_structure_useful(label_count: int, pool_size: int) -> bool:
    """Return False once there are enough labels to be more informative than the neighbour graph."""
    return label_count < min(MAX_LABELS, MAX_LABELLED_FRACTION * pool_size)


def fit_pool_structure(vectors: Floats, rows: Ints) -> PoolStructure | None:
    """Fit the structure of `vectors[rows]`. Return None for fewer than MIN_SAMPLES rows, or for zero variance."""
    if len(rows) < MIN_SAMPLES:
        return None
    subsample = vectors[rows[get_evenly_spaced_indices(len(rows), MAX_SAMPLES)]]
    if subsample.var(axis=0).sum() < 1e-6:
        return None
    transitions = _build_transitions(subsample - subsample.mean(axis=0))
    return PoolStructure(subsample, transitions, _fit_projections(subsample, transitions))


def build_symmetric_adjacency(neighbour_rows: Ints, edge_weights: Floats) -> csr_array:
    """Return the sum of a neighbour graph's adjacency matrix and its transpose. Both arguments are (n, neighbours)."""
    row_count, neighbour_count = neighbour_rows.shape
    row_offsets = np.arange(row_count + 1) * neighbour_count
    adjacency = csr_array((edge_weights.ravel(), neighbour_rows.ravel(), row_offsets), shape=(row_count, row_count))
    return adjacency + adjacency.T


def _build_transitions(vectors: Floats) -> csr_array:
    """Return the row-normalised adjacency matrix of the symmetrised neighbour graph of `vectors`."""
    neighbour_rows = build_neighbour_graph(normalise_vectors(vectors), NEIGHBOUR_COUNT).rows
    adjacency = build_symmetric_adjacency(neighbour_rows, np.ones(neighbour_rows.shape, np.float32))
    return csr_array(diags_array(1 / adjacency.sum(axis=1)) @ adjacency)


def _fit_projections(vectors: Floats, transitions: csr_array) -> Projections:
    centre = vectors.mean(axis=0)
    centred = neighbour_means = vectors - centre
    for _ in range(RANDOM_WALK_STEPS):
        neighbour_means = transitions @ neighbour_means
    covariance = centred.T @ centred / len(vectors)
    identity = np.eye(len(centre), dtype=np.float32)
    mean_variance = covariance.diagonal().mean() * identity

    def scale_to_unit_variance(matrix: NDArray[np.floating]) -> Floats:
        return np.asarray(matrix / np.sqrt(np.vdot(matrix, covariance @ matrix)), np.float32)

    regression = np.linalg.solve(covariance + RIDGE_PENALTY * mean_variance, centred.T @ neighbour_means)
    regression = scale_to_unit_variance(regression) * np.sqrt(np.trace(covariance))
    neighbour_metric = regression @ regression.T + IDENTITY_WEIGHT**2 * identity
    matrices = (
        np.linalg.cholesky(neighbour_metric),
        np.linalg.cholesky(neighbour_metric + identity),
        identity,
        np.linalg.inv(np.linalg.cholesky(covariance + WHITENING_SHRINKAGE * mean_variance)).T,
    )
    return Projections(*(NeighbourProjection(centre, scale_to_unit_variance(matrix)) for matrix in matrices))


def _compute_log_evidence(features: Floats, targets: Mask) -> float:
    """Return the log marginal likelihood of a linear Gaussian model of one-hot `targets`, up to a constant.

    The overall scale and the noise variance are those that maximise it. It is per class, since a label's one-hot
    values are not independent observations.
    """
    eigenvalues, eigenvectors = np.linalg.eigh((features @ features.T + 1).astype(np.float64))  # 1 is the intercept
    energies = np.square(eigenvectors.T @ (targets - targets.mean(axis=0))).sum(axis=1) + 1e-12
    variances = eigenvalues + np.array(NOISE_VARIANCES)[:, None]
    deviances = len(targets) * np.log((energies / variances).sum(axis=1)) + np.log(variances).sum(axis=1)
    return float(-deviances.min() / 2)
