"""Scores dark, blurry and outlying images. Each score lies between 0 and 1, and is 0 unless the image is flagged.

The thresholds are relative to the data set as well as absolute, since sonar is dim and microscopy is soft by nature.
"""

import numpy as np

from siftlake.arrays import Floats
from siftlake.index.vector_index import Neighbours

OUTLIER_NEIGHBOURS = 5
MIN_OUTLIER_SAMPLE_COUNT = 20
# From this distance Tukey's inner fence suffices: in a small, varied set no distance reaches the outer one.
UNRELATED_DISTANCE = 0.75
MIN_OUTLIER_DISTANCE = 0.25  # below it, an image still visibly resembles its neighbours


def score_darkness(highlight: Floats) -> Floats:
    """Score `highlight`, the brightness of each image's brightest part, so that a lit subject on black is not dark."""
    return _score_below_threshold(highlight, float(np.clip(0.35 * np.median(highlight), 0.04, 0.25)))


def score_blurriness(sharpness: Floats) -> Floats:
    """Score each image's `sharpness`, (n,), against the median."""
    return _score_below_threshold(sharpness, float(np.clip(0.35 * np.median(sharpness), 0.02, 0.15)))


def score_outliers(graph: Neighbours) -> Floats:
    """Score the images whose distance to their neighbours exceeds both Tukey's outer fence and twice the median."""
    distances, cutoff = _measure_distances(graph)
    return np.asarray(np.maximum(1 - cutoff / np.maximum(distances, 1e-6), 0), np.float32)


def can_find_outliers(graph: Neighbours) -> bool:
    """Return False if the cutoff is beyond a cosine distance of 1, which even an unrelated image does not reach."""
    distances, cutoff = _measure_distances(graph)
    return cutoff < max(1, float(distances.max()))


def _measure_distances(graph: Neighbours) -> tuple[Floats, float]:
    """Return each image's mean cosine distance to its neighbours, and the cutoff for an outlier."""
    distances = 1 - graph.similarity[:, :OUTLIER_NEIGHBOURS].mean(axis=1)
    lower, median, upper = np.quantile(distances, [0.25, 0.5, 0.75])
    inner_fence, outer_fence = (upper + factor * (upper - lower) for factor in (1.5, 3))
    fence = min(outer_fence, max(inner_fence, UNRELATED_DISTANCE))
    return distances, float(max(fence, 2 * median, MIN_OUTLIER_DISTANCE))


def _score_below_threshold(values: Floats, threshold: float) -> Floats:
    return np.maximum(1 - values / threshold, 0).astype(np.float32)
