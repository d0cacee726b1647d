"""Two-sample tests for a shift in the images or in the class distribution."""

import math

import numpy as np
from scipy.special import chdtrc

from siftlake.arrays import FOLD_COUNT, Floats, Ints, assign_grouped_folds, get_evenly_spaced_indices
from siftlake.curation.out_of_fold import FeatureMap, OutOfFoldRidge

MIN_SAMPLES = 20  # per subset
MAX_SAMPLES = 500  # per subset
MIN_DRIFT_AUC = 0.65
MIN_CLASS_SHIFT = 0.1
SIGNIFICANCE_LEVEL = 0.001


def measure_separability(
    vectors: Floats, groups: Ints, query_rows: Ints, reference_rows: Ints, seed: int
) -> tuple[float, bool]:
    """Return the out-of-fold AUC of a classifier of `query_rows` against `reference_rows`, and whether it shows drift.

    The rows index `vectors`, (n, dim), and `groups`, (n,). An AUC of 0.5 means that they are indistinguishable.
    """
    subsets = [rows[get_evenly_spaced_indices(len(rows), MAX_SAMPLES)] for rows in (query_rows, reference_rows)]
    rows = np.concatenate(subsets)
    is_query = np.arange(len(rows)) < len(subsets[0])
    fold_groups = groups[rows]
    sizes = [len(np.unique(groups[subset])) for subset in subsets]
    if min(sizes) < FOLD_COUNT:  # a subset of one or two sites cannot be held out by group, so each sample is a group
        fold_groups = rows
        sizes = [len(subset) for subset in subsets]
    folds = assign_grouped_folds(is_query.astype(np.int64), fold_groups, seed)
    ridge = OutOfFoldRidge(FeatureMap.from_vectors(vectors[rows]), folds, np.ones(len(rows), bool))
    scores = ridge.predict(is_query[:, None].astype(np.float32))[:, 0]
    auc = float(np.sign(scores[is_query, None] - scores[~is_query]).mean() + 1) / 2
    null_std = math.sqrt((sum(sizes) + 1) / (12 * math.prod(sizes)))  # of the Mann-Whitney statistic
    p_value = math.erfc((auc - 0.5) / null_std / math.sqrt(2))
    return auc, auc >= MIN_DRIFT_AUC and p_value < SIGNIFICANCE_LEVEL


def measure_class_shift(query_labels: Ints, reference_labels: Ints, group_count: int) -> tuple[float, bool]:
    """Return the total variation distance between two class distributions, and whether it shows drift.

    The chi-squared test uses `group_count`, the number of groups that the labels lie in, as its sample size.
    """
    classes = np.union1d(query_labels, reference_labels)
    observed = np.array(
        [
            np.bincount(np.searchsorted(classes, labels), minlength=len(classes))
            for labels in (query_labels, reference_labels)
        ]
    )
    shift = float(np.abs(observed[0] / len(query_labels) - observed[1] / len(reference_labels)).sum() / 2)
    expected = np.outer(observed.sum(axis=1), observed.sum(axis=0)) / observed.sum()
    size_correction = group_count / observed.sum() if group_count >= MIN_SAMPLES else 1
    statistic = ((observed - expected) ** 2 / expected).sum() * size_correction
    return shift, bool(shift >= MIN_CLASS_SHIFT and chdtrc(len(classes) - 1, statistic) < SIGNIFICANCE_LEVEL)
