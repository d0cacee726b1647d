"""Projects embeddings to two dimensions, for plotting."""

import numpy as np
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE
from threadpoolctl import threadpool_limits

from siftlake.arrays import Floats, Ints, get_evenly_spaced_indices

MIN_POINTS = 10
LANDMARK_COUNT = 2000
BLOCK_SIZE = 8192
MAX_INTERPOLATION_DISTANCE = 0.04  # so that a landmark in another cluster cannot pull a point between the clusters


def project_tsne(vectors: Floats, seed: int) -> Floats:
    """Return t-SNE coordinates of `vectors`, (n, 2), from 0 to 1. Only short distances are meaningful."""
    with threadpool_limits(1, "blas"):
        # The jitter separates identical vectors.
        jitter = np.random.default_rng(seed).normal(0, 1e-4, (len(vectors), max(2, vectors.shape[1])))
        reduced = PCA(min(32, *jitter.shape), random_state=seed).fit_transform(vectors + jitter)
        tsne = TSNE(perplexity=min(20, (len(vectors) - 1) / 3), max_iter=400, angle=0.8, random_state=seed)
        points = tsne.fit_transform(reduced)
    return np.asarray((points - points.min(axis=0)) / np.maximum(np.ptp(points, axis=0), 1e-9), np.float32)


def project_with_landmarks(vectors: Floats, seed: int) -> Floats:
    """Return coordinates like `project_tsne` for any number of `vectors`.

    Only LANDMARK_COUNT of them go through t-SNE. Each other one is interpolated between its three nearest landmarks.
    """
    landmark_rows = get_evenly_spaced_indices(len(vectors), LANDMARK_COUNT)
    landmarks = vectors[landmark_rows]
    landmark_points = project_tsne(landmarks, seed)
    points = interpolate_points(vectors, landmarks, landmark_points, seed)
    points[landmark_rows] = landmark_points
    return points


def interpolate_points(vectors: Floats, landmarks: Floats, landmark_points: Floats, seed: int) -> Floats:
    """Return (n, 2) coordinates for `vectors` between the `landmark_points` of their three nearest `landmarks`."""
    points = np.empty((len(vectors), 2), np.float32)
    for start in range(0, len(vectors), BLOCK_SIZE):
        similarity = vectors[start : start + BLOCK_SIZE] @ landmarks.T
        neighbours = []
        for _ in range(3):
            neighbours.append(similarity.argmax(axis=1))
            similarity[np.arange(len(similarity)), neighbours[-1]] = -2
        nearest, *others = landmark_points[np.array(neighbours)]
        weights = np.random.default_rng([seed, start]).random((2, len(nearest), 1)) / 2
        directions = [other - nearest for other in others]
        offsets = sum(
            weight * direction * (np.abs(direction).max(axis=1, keepdims=True) < MAX_INTERPOLATION_DISTANCE)
            for weight, direction in zip(weights, directions, strict=True)
        )
        jitter = np.random.default_rng(start).normal(0, 0.003, nearest.shape)
        points[start : start + BLOCK_SIZE] = nearest + offsets + jitter
    return points.clip(0, 1)


def find_grid_representatives(points: Floats, column_count: int, row_count: int) -> tuple[Ints, Ints]:
    """For each occupied cell of a grid, return the index of the point nearest its centre, and its (column, row)."""
    scaled = points * np.array([column_count, row_count]) * 0.9999
    order = np.argsort(np.abs(scaled % 1 - 0.5).sum(axis=1))
    cells, first_indices = np.unique(scaled[order].astype(np.int64), axis=0, return_index=True)
    return order[first_indices], cells
