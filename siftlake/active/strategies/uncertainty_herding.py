"""Uncertainty Herding (Bae, Oliveira and Sutherland, arXiv 2412.20644) on a sparse neighbour graph.

It greedily maximises the sum, over samples, of a weight times the kernel similarity to the nearest labelled or picked
sample. The weight grows with the model's uncertainty and the rarity of the predicted class; with no model, it is 1. A
candidate's gain is divided by the labels and picks of its predicted class, so that each batch is class-balanced.

A pick gains only from its Voronoi cell, about 1 / (labels + picks) of the samples. So the sum is taken over a
shortlist, and each candidate's gain over the neighbours in a few cells. Coverage itself is updated exactly.
"""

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
from siftlake.active.strategies.baselines import select_k_center
from siftlake.active.strategies.region_herding import select_by_region_herding
from siftlake.arrays import Floats, Ints, compute_mean_cosine, normalise_vectors
from siftlake.index.graph import build_neighbour_graph

CELLS_PER_NEIGHBOURHOOD = 4
NEIGHBOUR_COUNT_RANGE = (24, 1023)
KERNEL_WIDTH_FACTOR = 0.8  # narrower than for regions, which favours typical samples
PROBABILITY_EXPONENT = 3  # sharpens the predicted classes of the picks, since a probe on few labels is underconfident
SCARCE_LABEL_COUNT = 10  # per class
MAX_EXPLORATION_FRACTION = 0.5  # of a batch
MIN_HOMOGENEOUS_COSINE = 0.4  # mean over pairs; with DINOv2 it is about 0.2 for photos, and 0.6 for one sensor's images
FIRST_EXPLORATION_FRACTION, MAX_FIRST_EXPLORATION_COUNT = 0.4, 8
# The part of its own weight that a pick gains in a heterogeneous pool. There an isolated uncertain sample is mostly
# ambiguous, and its label distorts a probe. Among one sensor's images it is mostly a rare defect or pose.
HETEROGENEOUS_SELF_WEIGHT = 0.02
REGION_IMAGES_PER_PICK = 4  # images whose regions are extracted
MIN_REGION_IMAGES = 120


def select_by_herding(
    context: SelectionContext, eligible: CandidateSet, count: int, rng: np.random.Generator
) -> list[Pick]:
    """Select by herding over regions if the model has them; otherwise over images, with some k-center exploration."""
    if context.predictions and context.predictions.extract_regions:
        shortlist_size = max(MIN_REGION_IMAGES, REGION_IMAGES_PER_PICK * count)
        shortlist = _maximise_coverage(context, CandidateSet(context, shortlist_size), shortlist_size, rng)
        if picks := select_by_region_herding(context, np.array([pick.row for pick in shortlist]), eligible, count, rng):
            return picks
    picks = _maximise_coverage(context, eligible, count - _count_exploration_picks(context, count), rng)
    if len(picks) < count and eligible.mask.any():
        picks += select_k_center(context.mark_covered(picks), eligible, count - len(picks), rng)
    return picks


def _count_exploration_picks(context: SelectionContext, count: int) -> int:
    """Return how many of `count` picks to spend on outliers, which may belong to unseen classes.

    Their fraction is that of the classes that have few labels, both in absolute terms and relative to the other
    classes. Before any label, only a homogeneous pool is explored, since its typical samples tend to share one class.
    """
    class_counts = context.class_counts
    if not (len(class_counts) or context.predictions) and _is_homogeneous(context.vectors):
        return min(int(count * FIRST_EXPLORATION_FRACTION), MAX_FIRST_EXPLORATION_COUNT)
    if len(class_counts) <= 1:
        return int(count * MAX_EXPLORATION_FRACTION * len(class_counts))
    threshold = min(SCARCE_LABEL_COUNT, sum(class_counts) / len(class_counts) / 2)
    scarce_fraction = sum(label_count < threshold for label_count in class_counts) / len(class_counts)
    return int(count * min(MAX_EXPLORATION_FRACTION, scarce_fraction))


def _is_homogeneous(vectors: Floats) -> bool:
    return compute_mean_cosine(vectors) >= MIN_HOMOGENEOUS_COSINE


class _ClassBalance:
    """Tracks each class's labels and expected picks. Without class probabilities, all rows are in one class."""

    def __init__(self, context: SelectionContext, rows: Ints) -> None:
        self._memberships, self._counts = np.ones((len(rows), 1), np.float32), np.ones(1, np.float32)
        predictions = context.predictions
        if predictions and predictions.probabilities is not None and predictions.thresholds is None:
            sharpened = predictions.probabilities[rows] ** PROBABILITY_EXPONENT
            self._memberships = sharpened / sharpened.sum(axis=1, keepdims=True)
            self._counts = np.array(context.class_counts, np.float32) + 1

    def compute_factors(self, indices: int | slice) -> Floats:
        """Return the multipliers of the gains of the rows at `indices`. They never increase."""
        return np.asarray(self._memberships[indices] @ (1 / self._counts))

    def add_pick(self, index: int) -> None:
        if len(self._counts) > 1:  # a common factor would only invalidate the lazy search's bounds
            self._counts += self._memberships[index]


def _maximise_coverage(
    context: SelectionContext, eligible: CandidateSet, count: int, rng: np.random.Generator
) -> list[Pick]:
    sample_weights = _compute_sample_weights(context)
    cell_count = int(context.covered.sum()) + count
    rows, multiplicities = eligible.sample_shortlist(count, rng, sample_weights)
    vectors = _project_vectors(context, context.vectors[rows])
    neighbour_count = int(np.clip(CELLS_PER_NEIGHBOURHOOD * len(rows) / cell_count, *NEIGHBOUR_COUNT_RANGE))
    graph = build_neighbour_graph(vectors, neighbour_count)
    width = estimate_kernel_width(vectors, cell_count, rng, KERNEL_WIDTH_FACTOR)
    # These three are (rows, 1 + neighbour_count); column 0 is the row itself.
    neighbours = np.column_stack([np.arange(len(rows)), graph.rows])
    kernel = apply_kernel(np.column_stack([np.ones(len(rows), np.float32), graph.similarity]), width)
    weights = (multiplicities * sample_weights[rows])[neighbours]
    if not _is_homogeneous(context.vectors):
        weights[:, 0] -= (1 - HETEROGENEOUS_SELF_WEIGHT) * sample_weights[rows]
    coverage = apply_kernel(
        compute_max_similarity(vectors, _project_vectors(context, context.vectors[context.covered])), width
    )

    balance = _ClassBalance(context, rows)

    def compute_gains(indices: int | slice) -> Floats:
        added_coverage = np.maximum(kernel[indices] - coverage[neighbours[indices]], 0)
        return np.asarray(np.vecdot(weights[indices], added_coverage) * balance.compute_factors(indices))

    best_indices = iterate_lazy_greedy(
        compute_gains(slice(None)), lambda index: float(compute_gains(index)), lambda index: eligible.mask[rows[index]]
    )
    picked_indices = []
    nearest_pick = np.full(len(rows), len(rows))
    for index in islice(best_indices, count):
        pick_coverage = apply_kernel(vectors @ vectors[index], width)
        nearest_pick[pick_coverage > coverage] = index
        np.maximum(coverage, pick_coverage, out=coverage)
        balance.add_pick(index)
        picked_indices.append(index)
        eligible.mark_selected(rows[index])
    represented_counts = np.bincount(nearest_pick, multiplicities, len(rows)).round().astype(int) - 1
    return [
        Pick(int(rows[index]), _describe_pick(context, rows[index], represented_counts[index]))
        for index in picked_indices
    ]


def _compute_sample_weights(context: SelectionContext) -> Floats:
    if not (predictions := context.predictions):
        return np.ones(len(context.vectors), np.float32)
    weights = np.maximum(predictions.uncertainty, MIN_UNCERTAINTY)
    if predictions.probabilities is None:
        return np.asarray(weights, np.float32)
    rarity = predictions.probabilities @ (1 / np.array(context.class_counts, np.float32))
    return np.asarray(weights * rarity)


def _project_vectors(context: SelectionContext, vectors: Floats) -> Floats:
    return normalise_vectors(context.structure.projections.blended(vectors)) if context.structure else vectors


def _describe_pick(context: SelectionContext, row: int, represented_count: int) -> str:
    if represented_count > 1:
        reason = f"stands for about {represented_count:,} unlabelled samples"
    else:
        reason = "unlike the other samples"
    return f"{reason}; {context.predictions.describe_prediction(row)}" if context.predictions else reason
