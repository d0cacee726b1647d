"""Criteria for ending the labelling: the expected gain from more labels, and error bounds on predictions."""

from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv

from siftlake.arrays import Floats, Ints, Mask

ACCEPTED_FRACTIONS = (1.0, 0.9, 0.8, 0.65, 0.5, 0.25)  # of the predictions, the most confident first
SIGNIFICANCE_LEVEL = 0.05  # the probability that a true error rate exceeds its bound
FIT_SPAN = 4.5  # the power law is fitted from the last label count divided by this
SLOPE_FACTOR_RANGE = (0, 1.2)


def sample_expected_gain(label_counts: Ints, scores: Floats, added_count: int) -> Floats:
    """Sample the gain in score from `added_count` more labels, once for each curve in `scores`, (curves, points).

    The error follows its recent power law in `label_counts`, (points,), with a slope that is scaled by a random factor,
    plus noise of the size of the fit's residuals.
    """
    rng = np.random.default_rng(0)
    is_recent = label_counts >= min(label_counts[-1] / FIT_SPAN, label_counts[-3])
    log_counts = np.log(label_counts[is_recent])
    errors = np.maximum(1 - scores[:, is_recent].T, 1e-3)
    slope, intercept = np.polyfit(log_counts, np.log(errors), 1)
    residuals = errors - np.exp(np.outer(log_counts, slope) + intercept)
    residual_std = np.sqrt((residuals**2).sum(axis=0) / (len(log_counts) - 2))
    growth = 1 + added_count / label_counts[-1]
    future_slope = slope.clip(-1, 0) * rng.uniform(*SLOPE_FACTOR_RANGE, len(scores))
    noise = rng.normal(0, residual_std * np.sqrt(2 * min(1, np.log2(growth))))
    last_error = 1 - scores[:, -1]
    return np.asarray(np.minimum(last_error * (1 - growth**future_slope) + noise, last_error), np.float32)


@dataclass(frozen=True)
class ErrorBound:
    confidence: float  # the confidence threshold
    checked: int  # holdout samples at or above the threshold
    wrong: int  # how many of those are misclassified
    error: float  # the upper bound on the error rate


def compute_error_bounds(
    unlabelled_confidences: Floats, holdout_confidences: Floats, is_wrong: Mask, groups: Ints
) -> list[ErrorBound]:
    """Return Clopper-Pearson bounds on the error rate, by ascending threshold.

    The thresholds are quantiles of `unlabelled_confidences`; the other arrays describe the holdout samples. The bounds
    hold simultaneously, so any may be chosen. The sample size is Kish's effective size over `groups`.
    """
    quantiles = [1 - fraction for fraction in ACCEPTED_FRACTIONS]
    level = 1 - SIGNIFICANCE_LEVEL / len(ACCEPTED_FRACTIONS)
    bounds = []
    for threshold in np.quantile(unlabelled_confidences, quantiles, method="lower").tolist():
        is_accepted = holdout_confidences >= threshold
        if not is_accepted.any():
            continue
        group_sizes = np.bincount(groups[is_accepted])
        effective_size = group_sizes.sum() ** 2 / (group_sizes**2).sum()
        error_count = effective_size * is_wrong[is_accepted].mean()
        bound = betaincinv(error_count + 1, effective_size - error_count, level) if error_count < effective_size else 1
        bounds.append(ErrorBound(threshold, int(is_accepted.sum()), int(is_wrong[is_accepted].sum()), float(bound)))
    return bounds


def compute_min_holdout_size(max_error: float) -> int:
    """Return the smallest number of holdout labels that can bound the error rate by `max_error`."""
    return int(np.ceil(np.log(SIGNIFICANCE_LEVEL / len(ACCEPTED_FRACTIONS)) / np.log(1 - max_error)))
