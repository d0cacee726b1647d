"""Metrics of multi-label tags, and the choice of each tag's threshold.

A target has one value per tag: 1 for present, 0 for absent, and -1 for unknown, which no metric counts.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from siftlake.arrays import Floats, Ints, Mask
from siftlake.training.metrics.base import (
    Score,
    build_class_rows,
    compute_bootstrap_interval,
    divide_or_zero,
    sample_bootstrap_weights,
)
from siftlake.training.metrics.paired_comparison import Metric
from siftlake.training.runtime import Array, ModelConfig, Prediction

THRESHOLD_LOGITS = np.linspace(-6, 4, 101)  # the candidates
THRESHOLD_SMOOTHING = 0.4  # the scale, in logits, of the soft decisions from which F1 is estimated
THRESHOLD_SHRINKAGE = 0.3  # the F1 that one logit of distance from the shared threshold costs a tag with one positive
DEFAULT_THRESHOLD_SHRINKAGE = 0.1  # the same, for the distance of the shared threshold from a probability of 0.5


class TagRecord(NamedTuple):
    """The evaluation of one sample. Each array has one value per tag."""

    target: Array
    is_predicted: Mask
    probabilities: Floats
    error: float  # 1 minus the Jaccard index of the true and the predicted tags


@dataclass(frozen=True)
class TaggingScore(Score):
    """The metrics of a model that predicts tags. The headline is `macro_f1`."""

    macro_f1: float  # the mean F1 over the tags that occur or are predicted, each at its own threshold
    micro_f1: float  # the F1 of all decisions together
    map: float  # the mean average precision over the tags that occur, which does not depend on the thresholds
    exact_match: float  # the fraction of samples whose predicted tags are exactly the true ones

    def get_named_metrics(self) -> dict[str, Any]:
        return {
            "macro F1": self.macro_f1,
            "micro F1": self.micro_f1,
            "mAP": self.map,
            "exact match": self.exact_match,
        }

    @property
    def selection_metric(self) -> float:
        return self.map


def compute_sample_metrics(target: Array, prediction: Prediction, config: ModelConfig) -> TagRecord:
    """Compare one `prediction` with its `target`."""
    assert prediction.probabilities is not None
    is_predicted = np.zeros(len(target), bool)
    is_predicted[prediction.labels] = True
    is_predicted &= target >= 0
    union_size = int(np.count_nonzero(is_predicted | (target > 0)))
    error = np.count_nonzero(is_predicted != (target > 0)) / max(1, union_size)
    return TagRecord(target, is_predicted, prediction.probabilities, float(error))


def compute_score(records: Sequence[TagRecord], groups: Ints, config: ModelConfig, majority_class: int) -> TaggingScore:
    """Aggregate `records`. `majority_class` is unused."""
    targets, is_predicted, probabilities, errors = map(np.array, zip(*records, strict=True))
    is_true = targets > 0
    true_counts, predicted_counts = is_true.sum(axis=0), is_predicted.sum(axis=0)
    true_positives = (is_true & is_predicted).sum(axis=0)
    unit_weights = np.ones(len(records), np.float32)
    precisions = _build_average_precisions(targets, probabilities)(unit_weights)
    compute_f1 = build_macro_f1(is_true, is_predicted)
    low, high = compute_bootstrap_interval(compute_f1, groups)
    class_rows = build_class_rows(
        config.classes,
        true_counts + predicted_counts > 0,
        samples=true_counts,
        precision=divide_or_zero(true_positives, predicted_counts),
        recall=divide_or_zero(true_positives, true_counts),
        f1=divide_or_zero(2 * true_positives, true_counts + predicted_counts),
        aupr=precisions,
    )
    return TaggingScore(
        samples=len(records),
        low=low,
        high=high,
        classes=class_rows,
        macro_f1=compute_f1(unit_weights),
        micro_f1=float(divide_or_zero(2 * true_positives.sum(), true_counts.sum() + predicted_counts.sum())),
        map=_average_defined_values(precisions),
        exact_match=float((errors == 0).mean()),
    )


def build_macro_f1(is_true: Mask, is_predicted: Mask) -> Callable[[Floats], float]:
    """Return the macro F1 of two (samples, tags) arrays as a function of the sample weights."""
    hits = 2 * (is_true & is_predicted).astype(np.float32)
    totals = is_true.astype(np.float32) + is_predicted

    def compute_macro_f1(weights: Floats) -> float:
        weighted_totals = weights @ totals
        f1_scores = divide_or_zero(weights @ hits, weighted_totals)
        return float(f1_scores.sum() / max(1, int(np.count_nonzero(weighted_totals))))

    return compute_macro_f1


def compute_map(targets: Array, probabilities: Floats) -> float:
    """Return the mean average precision of (samples, tags) `probabilities` over the tags that occur."""
    return _average_defined_values(_build_average_precisions(targets, probabilities)(np.ones(len(targets), np.float32)))


def build_map_metric(records: Sequence[TagRecord], config: ModelConfig) -> Metric:
    """Return the mAP of any subset of `records`."""
    compute_weighted_map = _build_map(records)
    positive_count = sum(np.count_nonzero(record.target > 0) for record in records)
    return Metric(
        lambda is_included: compute_weighted_map(is_included.astype(np.float32)), 1 / max(1, int(positive_count))
    )


def estimate_gain_probability(before: Sequence[TagRecord], after: Sequence[TagRecord], groups: Ints) -> float:
    """Return the fraction of paired bootstrap resamples in which `after` has a higher mAP than `before`."""
    compute_before, compute_after = _build_map(before), _build_map(after)
    resamples = sample_bootstrap_weights(groups)
    return float(np.mean([compute_after(weights) > compute_before(weights) for weights in resamples]))


def fit_thresholds(targets: Array, probabilities: Floats) -> list[float]:
    """Return the threshold of each tag that maximises its F1 on held-out (samples, tags) `probabilities`.

    The maximum on a few positives is mostly noise, so F1 is smoothed over thresholds, and each tag is shrunk towards
    the threshold that is best for all tags together. A tag without a positive gets that one.
    """
    clipped = probabilities.clip(1e-6, 1 - 1e-6)
    edges = np.linspace(-14, 14, 281)
    bins = np.digitize(np.log(clipped / (1 - clipped)), edges[1:-1])
    cells = bins + np.arange(targets.shape[1]) * (len(edges) - 1)
    positives, negatives = (
        np.bincount(cells[targets == value], minlength=targets.shape[1] * (len(edges) - 1)).reshape(-1, len(edges) - 1)
        for value in (1, 0)
    )
    centres = (edges[1:] + edges[:-1]) / 2
    is_accepted = 1 / (1 + np.exp((THRESHOLD_LOGITS - centres[:, None]) / THRESHOLD_SMOOTHING))
    true_positives, positive_counts = positives @ is_accepted, positives.sum(axis=1, keepdims=True)
    f1_scores = divide_or_zero(2 * true_positives, true_positives + negatives @ is_accepted + positive_counts)
    mean_f1 = f1_scores.sum(axis=0) / max(1, int(np.count_nonzero(positive_counts)))
    shared_penalty = DEFAULT_THRESHOLD_SHRINKAGE * THRESHOLD_LOGITS**2 / max(1, int(positive_counts.sum()))
    shared_logit = THRESHOLD_LOGITS[np.argmax(mean_f1 - shared_penalty)]
    penalties = THRESHOLD_SHRINKAGE * (THRESHOLD_LOGITS - shared_logit) ** 2 / positive_counts.clip(min=1)
    best_logits = THRESHOLD_LOGITS[np.argmax(f1_scores - penalties, axis=1)]
    return [round(float(threshold), 4) for threshold in 1 / (1 + np.exp(-best_logits))]


def _build_map(records: Sequence[TagRecord]) -> Callable[[Floats], float]:
    targets, _, probabilities, _ = map(np.array, zip(*records, strict=True))
    compute_precisions = _build_average_precisions(targets, probabilities)
    return lambda weights: _average_defined_values(compute_precisions(weights))


def _build_average_precisions(targets: Array, probabilities: Floats) -> Callable[[Floats], Array]:
    """Return each tag's average precision as a function of the sample weights. It is NaN without a positive."""
    rankings = []
    for tag_targets, scores in zip(targets.T, probabilities.T, strict=True):
        rows = np.flatnonzero(tag_targets >= 0)
        rows = rows[np.argsort(-scores[rows], kind="stable")]
        positive_rows = rows[tag_targets[rows] > 0]
        # The index, among all rows and among the positives, of the last one that ties with each positive.
        ends = [
            np.searchsorted(-scores[ranked], -scores[positive_rows], "right") - 1 for ranked in (rows, positive_rows)
        ]
        rankings.append((rows[: 1 + ends[0].max(initial=-1)], positive_rows, *ends))

    def compute_average_precisions(weights: Floats) -> Array:
        results = np.full(len(rankings), np.nan)
        for index, (rows, positive_rows, row_ends, positive_ends) in enumerate(rankings):
            positive_weights = weights[positive_rows].astype(np.float64)
            if positive_weights.any():
                retrieved_weights = weights[rows].cumsum(dtype=np.float64)[row_ends]
                precisions = divide_or_zero(positive_weights.cumsum()[positive_ends], retrieved_weights)
                results[index] = precisions @ positive_weights / positive_weights.sum()
        return results

    return compute_average_precisions


def _average_defined_values(values: Array) -> float:
    return float(np.nansum(values) / max(1, int(np.count_nonzero(~np.isnan(values)))))
