"""The paired difference between two models' scores on the same samples, with its uncertainty."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from siftlake.arrays import Ints, Mask
from siftlake.training.metrics.base import Z_95

MAX_FOLDS = 50


class Metric(NamedTuple):
    """One model's score as a function of the samples that are included."""

    compute: Callable[[Mask], float]
    resolution: float  # the approximate effect of one changed prediction; 0 for a continuous score


def compute_difference_interval(before: Metric, after: Metric, groups: Ints) -> tuple[float, float]:
    """Return the 95% interval of `after` minus `before`, as `compute_jackknife_intervals` estimates it."""
    _, low, high = compute_jackknife_intervals(
        lambda is_included: after.compute(is_included) - before.compute(is_included), groups, after.resolution
    )
    return float(low), float(high)


def compute_jackknife_intervals(
    compute_differences: Callable[[Mask], Any], groups: Ints, resolutions: Any, group_counts: Ints | None = None
) -> tuple[Any, Any, Any]:
    """Return one or several paired differences and their 95% bounds, by a delete-a-group jackknife and Student's t.

    `groups` are numbered from 0 without gaps. `group_counts` has the number of groups that each difference depends
    on; by default all. One group has no variance estimate and gives (-1, 1). The variance includes one
    pseudo-observation of size `resolutions` in each direction, so that a few identical differences are not significant.
    """
    from scipy.special import stdtrit

    differences = compute_differences(np.ones(len(groups), bool))
    group_count = int(groups.max()) + 1
    margins = np.full(np.shape(differences), np.nan)
    if (fold_count := min(group_count, MAX_FOLDS)) > 1:
        folds = np.random.default_rng(0).permutation(group_count)[groups] % fold_count
        variances = (fold_count - 1) * np.var(
            [compute_differences(folds != fold) for fold in range(fold_count)], axis=0
        )
        degrees_of_freedom = np.minimum(fold_count, group_count if group_counts is None else group_counts) - 1
        margins = np.sqrt(stdtrit(degrees_of_freedom, 0.975) ** 2 * variances + 2 * (Z_95 * resolutions) ** 2)
    return differences, np.fmax(-1.0, differences - margins), np.fmin(1.0, differences + margins)
