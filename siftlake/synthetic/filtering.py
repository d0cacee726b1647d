"""Rejection of bad generated images, and the distance between generated and real ones. Embeddings have unit norm."""

from collections.abc import Callable

import numpy as np

from siftlake.arrays import Floats, Ints, get_evenly_spaced_indices

MAX_REFERENCE_IMAGES = 4000
MAX_CALIBRATION_IMAGES = 500
COPY_DISTANCE_RATIO = 0.1  # of the median distance from a real image to its nearest neighbour in another group
MIN_PROBABILITY_RATIO = 0.1  # of the most probable class's probability
MAX_KID_IMAGES = 1000


class SyntheticImageFilter:
    """Rejects generated images by their embeddings, with cosine-distance thresholds calibrated on real images.

    `real_embeddings` is (n, d), and `groups` is (n,). `classify` maps embeddings to class probabilities; if it is
    None, no image is rejected as `drifted`.
    """

    def __init__(self, real_embeddings: Floats, groups: Ints, classify: Callable[[Floats], Floats] | None) -> None:
        reference_rows = get_evenly_spaced_indices(len(real_embeddings), MAX_REFERENCE_IMAGES)
        calibration_rows = reference_rows[get_evenly_spaced_indices(len(reference_rows), MAX_CALIBRATION_IMAGES)]
        self._reference_embeddings = real_embeddings[reference_rows]
        self._classify = classify
        distances = 1 - real_embeddings[calibration_rows] @ self._reference_embeddings.T
        same_group = groups[calibration_rows, None] == groups[reference_rows]
        nearest_distances = np.where(same_group, distances.max(), distances).min(axis=1)
        self._copy_threshold = COPY_DISTANCE_RATIO * np.median(nearest_distances)
        self._outlier_threshold = np.median(distances)

    def find_rejection_reasons(
        self, embeddings: Floats, source_embeddings: Floats, class_index: int
    ) -> list[str | None]:
        """Return the first reason that applies to each of the (n, d) `embeddings`, or None if the image passes.

        - `copy`: it is almost identical to its source.
        - `drifted`: the classifier finds another class far more probable than `class_index`.
        - `outlier`: its distance to its source and to every real image exceeds the median between real images.
        """
        image_count = len(embeddings)
        source_distances = 1 - (embeddings * source_embeddings).sum(axis=1)
        reference_distances = 1 - (embeddings @ self._reference_embeddings.T).max(axis=1)
        probabilities = self._classify(embeddings) if self._classify else np.ones((image_count, class_index + 1))
        failures = {
            "copy": source_distances <= self._copy_threshold,
            "drifted": probabilities[:, class_index] < MIN_PROBABILITY_RATIO * probabilities.max(axis=1),
            "outlier": np.minimum(source_distances, reference_distances) > self._outlier_threshold,
        }
        return [
            next((reason for reason, failed in failures.items() if failed[index]), None) for index in range(image_count)
        ]


def compute_kid(real_embeddings: Floats, generated_embeddings: Floats) -> float | None:
    """Return the kernel inception distance (Binkowski et al., arXiv 1801.01401) between two (n, d) sets.

    Lower is more similar. The estimate is unbiased, so it can be negative. It is None if a set has under two rows.
    """
    real, generated = (
        embeddings[get_evenly_spaced_indices(len(embeddings), MAX_KID_IMAGES)]
        for embeddings in (real_embeddings, generated_embeddings)
    )
    if min(len(real), len(generated)) < 2:
        return None
    cross_term = float(((real @ generated.T + 1) ** 3).mean())
    return _compute_mean_kernel(real) + _compute_mean_kernel(generated) - 2 * cross_term


def _compute_mean_kernel(embeddings: Floats) -> float:
    """Return the mean of the cubic kernel over all pairs of distinct rows."""
    kernel = (embeddings @ embeddings.T + 1) ** 3
    return float((kernel.sum() - kernel.trace()) / len(kernel) / (len(kernel) - 1))
