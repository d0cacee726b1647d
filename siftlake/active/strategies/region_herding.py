"""Uncertainty Herding over the objects or regions within images.

An image's gain is the coverage that its regions add over all regions. So ten uncertain objects of one class count
little more than one, and one uncertain object of a rare class outweighs an image full of common ones.
"""

from collections import Counter
from itertools import islice

import numpy as np

from siftlake.active.context import CandidateSet, Pick, SelectionContext
from siftlake.active.kernel_coverage import (
    MIN_UNCERTAINTY,
    apply_kernel,
    compute_max_similarity,
    estimate_kernel_width,
    iterate_lazy_greedy,
)
from siftlake.arrays import Ints, RegionFeatures, get_evenly_spaced_indices, normalise_vectors

MAX_COVERED_IMAGES = 80  # labelled images whose regions are extracted
MAX_TARGET_REGIONS = 5000  # regions over which coverage is summed
REPORTED_UNCERTAINTY = 0.3  # above it, a region is named in the pick's reason


def select_by_region_herding(
    context: SelectionContext, rows: Ints, eligible: CandidateSet, count: int, rng: np.random.Generator
) -> list[Pick]:
    """Select up to `count` of the shortlisted `rows`, or none if the model finds no region in them."""
    predictions = context.predictions
    assert predictions and predictions.extract_regions
    covered_rows = np.flatnonzero(context.covered)
    covered_rows = covered_rows[get_evenly_spaced_indices(len(covered_rows), MAX_COVERED_IMAGES)]
    regions = predictions.extract_regions(np.concatenate([rows, covered_rows]))
    is_candidate = regions.image_index < len(rows)
    if not is_candidate.any():
        return []

    vectors = normalise_vectors(regions.vectors - regions.vectors.mean(axis=0))
    targets = rng.permutation(np.flatnonzero(is_candidate))[:MAX_TARGET_REGIONS]
    target_vectors = vectors[targets]
    covered_class_counts = np.bincount(regions.class_index[~is_candidate], minlength=regions.class_index.max() + 1)
    weights = np.maximum(regions.uncertainty, MIN_UNCERTAINTY) / (1 + covered_class_counts[regions.class_index])
    weights = weights[targets].astype(np.float32)
    labelled_region_count = int((~is_candidate).sum() + count * is_candidate.sum() / len(rows))  # after this batch
    width = estimate_kernel_width(vectors, labelled_region_count, rng)
    similarities = [
        compute_max_similarity(target_vectors, vectors[regions.image_index == index]) for index in range(len(rows))
    ]
    kernel = apply_kernel(np.stack(similarities), width)  # (rows, targets)
    coverage = apply_kernel(compute_max_similarity(target_vectors, vectors[~is_candidate]), width)

    best_indices = iterate_lazy_greedy(
        np.maximum(kernel - coverage, 0) @ weights,
        lambda index: float(np.maximum(kernel[index] - coverage, 0) @ weights),
        lambda index: eligible.mask[rows[index]],
    )
    picks = []
    for index in islice(best_indices, count):
        np.maximum(coverage, kernel[index], out=coverage)
        eligible.mark_selected(rows[index])
        picks.append(Pick(int(rows[index]), _describe_regions(regions, index, predictions.classes)))
    return picks


def _describe_regions(regions: RegionFeatures, image_index: int, class_names: list[str]) -> str:
    is_reported = (regions.image_index == image_index) & (regions.uncertainty > REPORTED_UNCERTAINTY)
    region_counts = Counter(class_names[class_index] for class_index in regions.class_index[is_reported])
    summary = ", ".join(f"{name} in {count} place{'s' * (count > 1)}" for name, count in region_counts.most_common(3))
    return f"the model is unsure of {summary}" if summary else "shows what no labelled image does"
