"""The base class of scores, and confidence intervals.

Samples within a group are correlated, so every interval treats a group as one independent observation.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from siftlake.arrays import Floats, Ints, Mask

Z_95 = 1.96
BOOTSTRAP_RESAMPLE_COUNT = 200  # the number of bootstrap resamples


@dataclass(frozen=True)
class Score:
    """A model's metrics on a set of samples."""

    samples: int  # the number of samples that were scored
    low: float  # the lower bound of the 95% interval of `headline`
    high: float  # its upper bound
    classes: list[dict[str, Any]]  # one row of metrics per class that occurs or is predicted

    def get_named_metrics(self) -> dict[str, Any]:
        """Return the metrics by display name, with the headline metric first."""
        raise NotImplementedError

    @property
    def headline(self) -> tuple[str, float]:
        """The display name and value of the main metric."""
        return next(iter(self.get_named_metrics().items()))

    @property
    def selection_metric(self) -> float:
        """The metric that model selection maximises."""
        return self.headline[1]


def compute_wilson_interval(proportion: float, trial_count: int) -> tuple[float, float]:
    """Return the 95% Wilson interval of `proportion`.

    Unlike SciPy's, it needs no integer success count, so `trial_count` can be the number of groups.
    """
    correction = Z_95**2 / trial_count
    centre = (proportion + correction / 2) / (1 + correction)
    margin = Z_95 * math.sqrt((proportion * (1 - proportion) + correction / 4) / trial_count) / (1 + correction)
    return max(0.0, centre - margin), min(1.0, centre + margin)


def sample_bootstrap_weights(groups: Ints) -> Iterator[Floats]:
    """Yield the sample weights of each Bayesian bootstrap resample. Samples of one group get the same weight."""
    rng = np.random.default_rng(0)
    return (
        rng.standard_exponential(int(groups.max()) + 1, np.float32)[groups] for _ in range(BOOTSTRAP_RESAMPLE_COUNT)
    )


def compute_bootstrap_interval(compute_metric: Callable[[Floats], float], groups: Ints) -> tuple[float, float]:
    """Return the 95% interval of `compute_metric`, which maps sample weights to a value from 0 to 1.

    Few groups underestimate the variance, so the interval is widened by Student's t, and one group gives (0, 1).
    A metric that is constant under resampling, such as a perfect score, gets the Wilson interval.
    """
    from scipy.special import stdtrit

    group_count = len(np.unique(groups))
    if group_count == 1:
        return 0.0, 1.0
    estimate = compute_metric(np.ones(len(groups), np.float32))
    resampled = [compute_metric(weights) for weights in sample_bootstrap_weights(groups)]
    if np.ptp(resampled) < 1e-6:
        return compute_wilson_interval(min(1.0, estimate), group_count)
    scale = stdtrit(group_count - 1, 0.975) / Z_95 * math.sqrt((group_count + 1) / (group_count - 1))
    low, high = (estimate + (np.quantile(resampled, [0.025, 0.975]) - np.median(resampled)) * scale).clip(0, 1)
    return float(low), float(high)


def divide_or_zero(numerator: Any, denominator: Any) -> Any:
    """Divide element-wise, with 0 wherever `denominator` is not positive."""
    return np.divide(numerator, denominator, out=np.zeros(np.shape(numerator)), where=np.asarray(denominator) > 0)


def build_class_rows(classes: list[str], is_included: Iterable[bool], **metrics: Any) -> list[dict[str, Any]]:
    """Return one row per included class from `metrics`, which are arrays over `classes`. NaN becomes None."""
    columns = {name: np.asarray(values).tolist() for name, values in metrics.items()}
    return [
        {"label": label}
        | {name: None if math.isnan(column[index]) else column[index] for name, column in columns.items()}
        for index, (label, include) in enumerate(zip(classes, is_included, strict=True))
        if include
    ]


def compute_paired_interval(
    correct_before: Mask | Floats, correct_after: Mask | Floats, groups: Ints
) -> tuple[float, float]:
    """Return the 95% interval of the accuracy gain between two models on the same samples.

    The variance includes one pseudo-observation in each direction, so a few changed predictions are not significant.
    """
    differences = correct_after.astype(np.float64) - correct_before
    gain = float(differences.mean())
    margin = Z_95 * math.sqrt((np.bincount(groups, differences - gain) ** 2).sum() + 2) / len(differences)
    return max(-1.0, gain - margin), min(1.0, gain + margin)
