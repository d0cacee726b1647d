"""The sources of evidence for a sample's true class, other than its own votes."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.optimize import nnls
from scipy.sparse import csr_array
from scipy.special import softmax

from siftlake.arrays import Floats, Ints, Mask, get_evenly_spaced_indices
from siftlake.curation.model_errors import ClassOverlap
from siftlake.curation.noise_model import CALIBRATION_ROWS, Evidence
from siftlake.curation.noise_prior import normalise_off_diagonal

# On real images with clean labels, the best weight of the regression's scores is close to this over the result of
# `_compute_competitor_std`, or higher for well-separated classes. Labels alone cannot tell noise from uncertainty.
SCORE_WEIGHT_FACTOR = 1.03
SCORE_WEIGHT_RELATIVE_STD = 0.05
SCORE_WEIGHT_ITERATIONS = 2
MIN_SCORE_STD = 0.001
SIMILARITY_WEIGHT_MEAN = SIMILARITY_WEIGHT_STD = 0.3
BASELINE_OVERLAP_FRACTION = 0.9  # is subtracted from each overlap
GROUP_WEIGHT_MEAN = 4
GROUP_WEIGHT_STD = 4


def blend_scores(encoder_scores: Sequence[Floats], targets: Floats, is_trainable: Mask) -> Floats:
    """Return the convex combination of out-of-fold `encoder_scores` that best predicts `targets` (stacking)."""
    if len(encoder_scores) == 1:
        return encoder_scores[0]
    baseline = targets[is_trainable].mean(axis=0)
    columns = np.column_stack([(scores[is_trainable] - baseline).ravel() for scores in encoder_scores])
    weights = nnls(columns, (targets[is_trainable] - baseline).ravel())[0] + 1e-6
    return np.asarray(np.average(encoder_scores, axis=0, weights=weights), np.float32)


def build_score_evidence(scores: Floats) -> Evidence:
    """Return the regression's `scores`, (n, classes), with a prior on their weight that depends on no label."""
    subsample = scores[get_evenly_spaced_indices(len(scores), CALIBRATION_ROWS)]
    memberships = (subsample == subsample.max(axis=1, keepdims=True)).astype(np.float32)
    for _ in range(SCORE_WEIGHT_ITERATIONS):
        weight = SCORE_WEIGHT_FACTOR / max(_compute_competitor_std(subsample, memberships), MIN_SCORE_STD)
        memberships = softmax(weight * subsample, axis=1)
    return Evidence(scores, weight, SCORE_WEIGHT_RELATIVE_STD * weight)


def build_similarity_evidence(evidence: Evidence) -> Evidence:
    """Return the log overlap of each class with those that the result of `build_score_evidence` favours.

    The regression scores every unlikely class near 0, whether it resembles the likely ones or is unrelated to them.
    """
    probabilities = softmax(evidence.weight_mode * evidence.scores, axis=1)
    matrix, baseline = ClassOverlap.from_probabilities(probabilities)
    similarities = probabilities @ (matrix - BASELINE_OVERLAP_FRACTION * np.minimum(matrix, baseline))
    return Evidence(np.log(similarities), SIMILARITY_WEIGHT_MEAN, SIMILARITY_WEIGHT_STD)


def _compute_competitor_std(scores: Floats, memberships: Floats) -> float:
    """Return the within-class spread of the scores of the classes that each class is confused with.

    Both arguments are (n, classes). The scores of unrelated classes hardly vary, and would understate the spread.
    """
    class_count = scores.shape[1]
    class_sizes = memberships.sum(axis=0) + 1e-9
    means, mean_squares = (memberships.T @ values / class_sizes[:, None] for values in (scores, np.square(scores)))
    confusion = normalise_off_diagonal(memberships.T @ memberships)
    variance = np.average((confusion * (mean_squares - np.square(means))).sum(axis=1), weights=class_sizes)
    return math.sqrt(max(variance, 0) * class_count / (class_count - 1))


def count_group_labels(vote_fractions: Floats, groups: Ints, is_trainable: Mask) -> Floats:
    """Return the label counts of the other trainable samples in each sample's group, (n, classes)."""
    own_labels = vote_fractions * is_trainable[:, None]
    return np.asarray((_sum_by_key(own_labels, groups)[groups] - own_labels).clip(0))


def build_group_evidence(group_counts: Floats) -> Evidence:
    """Return the result of `count_group_labels` as scores, which saturate as the group grows."""
    scores = group_counts / (group_counts.sum(axis=1, keepdims=True) + 1)
    return Evidence(scores, GROUP_WEIGHT_MEAN, GROUP_WEIGHT_STD)


def _sum_by_key(values: Floats, keys: Ints) -> Floats:
    """Return the sum of the rows of `values` for each key from 0 to the largest of `keys`."""
    return np.asarray(csr_array((np.ones(len(keys), np.float32), (keys, np.arange(len(keys))))) @ values)
