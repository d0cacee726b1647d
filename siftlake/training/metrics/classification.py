"""Classification metrics and temperature calibration.

They use NumPy directly: importing `sklearn.metrics` takes longer than scoring 1,000 classes does.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from siftlake.arrays import Floats, Ints, Mask
from siftlake.training.metrics.base import (
    Score,
    build_class_rows,
    compute_bootstrap_interval,
    compute_wilson_interval,
    divide_or_zero,
    sample_bootstrap_weights,
)
from siftlake.training.runtime import Array, ModelConfig, Prediction

CALIBRATION_BIN_COUNT = 10
SMALL_CLASS_SIZE = 5  # scored samples
MAX_STORED_CONFUSION_CLASSES = 200
CANDIDATE_TEMPERATURES = np.geomspace(0.2, 5, 65)
TEMPERATURE_PRIOR_WEIGHT = 2  # in nats; it keeps the temperature near 1 when there are few labels


class ClassificationRecord(NamedTuple):
    """The evaluation of one sample."""

    target: int
    predicted: int
    probabilities: Floats
    error: float  # the confidence of a wrong prediction; 0 for a correct one


@dataclass(frozen=True)
class ClassificationScore(Score):
    """A classifier's metrics. The headline is the accuracy, with a Wilson interval."""

    accuracy: float  # the fraction of correct predictions
    macro_f1: float  # the mean F1 over the classes
    macro_f1_low: float  # the lower bound of its 95% interval
    macro_f1_high: float  # the upper bound
    mcc: float  # the Matthews correlation coefficient
    auroc: float | None  # the mean one-vs-rest area under the ROC curve; None if only one class occurs
    aupr: float | None  # the mean one-vs-rest average precision; None if only one class occurs
    calibration_error: float  # the expected calibration error over ten confidence bins
    majority: float | None  # the accuracy of always predicting the most frequent training class, if that is known
    confusion: list[list[int]]  # true class by predicted class, in the order of `classes`

    def get_named_metrics(self) -> dict[str, Any]:
        return {
            "accuracy": self.accuracy,
            "macro F1": self.macro_f1,
            "MCC": self.mcc,
            "AUROC": self.auroc,
            "AUPR": self.aupr,
            "calibration error": self.calibration_error,
            "majority baseline": self.majority,
        }

    @property
    def selection_metric(self) -> float:
        return self.macro_f1


def compute_sample_metrics(target: int, prediction: Prediction, config: ModelConfig) -> ClassificationRecord:
    """Compare one `prediction` with the true class index `target`."""
    assert prediction.probabilities is not None
    predicted = int(prediction.labels[0])
    error = float(prediction.confidences[0]) * (predicted != target)
    return ClassificationRecord(target, predicted, prediction.probabilities, error)


def compute_score(
    records: Sequence[ClassificationRecord], groups: Ints, config: ModelConfig, majority_class: int
) -> ClassificationScore:
    """Aggregate `records`. `majority_class` is the most frequent training class, or -1 if that is unknown."""
    targets, predicted, probabilities, _ = map(np.array, zip(*records, strict=True))
    class_count = len(config.classes)
    is_correct = targets == predicted
    accuracy = float(is_correct.mean())
    confusion = np.bincount(targets * class_count + predicted, minlength=class_count**2).reshape(class_count, -1)
    true_counts, predicted_counts, true_positives = confusion.sum(axis=1), confusion.sum(axis=0), confusion.diagonal()
    is_present = true_counts + predicted_counts > 0

    curve_areas = np.full((2, class_count), np.nan)
    ranked_classes = np.flatnonzero((true_counts > 0) & (true_counts < len(targets)))
    for class_index in ranked_classes:
        curve_areas[:, class_index] = compute_curve_areas(targets == class_index, probabilities[:, class_index])
    auroc, aupr = curve_areas[:, ranked_classes].mean(axis=1).tolist() if len(ranked_classes) else (None, None)

    class_rows = build_class_rows(
        config.classes,
        is_present,
        samples=true_counts,
        precision=divide_or_zero(true_positives, predicted_counts),
        recall=divide_or_zero(true_positives, true_counts),
        f1=divide_or_zero(2 * true_positives, true_counts + predicted_counts),
        auroc=curve_areas[0],
        aupr=curve_areas[1],
    )
    low, high = compute_wilson_interval(accuracy, len(np.unique(groups)))
    f1_low, f1_high = compute_bootstrap_interval(lambda weights: resample_macro_f1(targets, predicted, weights), groups)
    return ClassificationScore(
        samples=len(targets),
        low=low,
        high=high,
        classes=class_rows,
        accuracy=accuracy,
        macro_f1=compute_macro_f1(targets, predicted),
        macro_f1_low=f1_low,
        macro_f1_high=f1_high,
        mcc=_compute_mcc(accuracy, true_counts / len(targets), predicted_counts / len(targets)),
        auroc=auroc,
        aupr=aupr,
        calibration_error=_compute_calibration_error(is_correct, probabilities[np.arange(len(targets)), predicted]),
        majority=float((targets == majority_class).mean()) if majority_class >= 0 else None,
        confusion=confusion[is_present][:, is_present].tolist(),
    )


def compute_macro_f1(targets: Ints, predicted: Ints, weights: Floats | None = None) -> float:
    """Return the mean F1 over the classes that occur in `targets` or `predicted`, with optional sample `weights`."""
    weights = np.ones(len(targets), np.float32) if weights is None else weights
    f1_scores, total_weights = _compute_class_f1(targets, predicted, weights)
    return float(f1_scores[total_weights > 0].mean())


def resample_macro_f1(targets: Ints, predicted: Ints, bootstrap_weights: Floats) -> float:
    """Return the macro F1 of one bootstrap resample. With weights of 1, it equals `compute_macro_f1`.

    Weights cannot change the F1 of a class with one sample, and barely change it with a few. Such a class is therefore
    also weighted by its mean sample weight; otherwise the interval at 1,000 classes is several times too narrow.
    """
    f1_scores, total_weights = _compute_class_f1(targets, predicted, bootstrap_weights)
    counts = np.bincount(targets, minlength=len(f1_scores)) + np.bincount(predicted, minlength=len(f1_scores))
    class_weights = np.where(counts <= 2 * SMALL_CLASS_SIZE, divide_or_zero(total_weights, counts), 1)
    return float(np.average(f1_scores, weights=class_weights))


def drop_large_confusion(score: Score) -> Score:
    """Return `score` without a large confusion matrix, for a run record, which every later command has to parse."""
    if isinstance(score, ClassificationScore) and len(score.confusion) > MAX_STORED_CONFUSION_CLASSES:
        return replace(score, confusion=[])
    return score


def compute_curve_areas(is_positive: Mask, scores: Floats) -> tuple[float, float]:
    """Return AUROC and average precision as scikit-learn defines them, without its slow per-class input validation."""
    positives, negatives = np.sort(scores[is_positive]), np.sort(scores[~is_positive])
    below, below_or_tied = np.searchsorted(negatives, positives), np.searchsorted(negatives, positives, "right")
    true_positives = len(positives) - np.searchsorted(positives, positives)
    precisions = true_positives / (true_positives + len(negatives) - below)
    return float((below + below_or_tied).mean() / 2 / len(negatives)), float(precisions.mean())


def bootstrap_macro_f1(
    targets: Ints, predictions: Sequence[Ints], groups: Ints, weights: Floats
) -> tuple[list[float], Floats]:
    """Return the macro F1 of each model's `predictions`, and the (models, resamples) array of its bootstrap values.

    The resamples include two pseudo-observations of the rarest class, each of weight 0.5: only the first model predicts
    one correctly, and only it misclassifies the other. Without them, a single changed prediction would be significant.
    """
    classes, counts = np.unique(targets, return_counts=True)
    rarest, most_frequent = classes[np.argsort(counts)[[0, -1]]]
    padded_targets = np.append(targets, [rarest, rarest])
    padded_predictions = [np.append(predictions[0], [rarest, most_frequent])]
    padded_predictions += [np.append(predicted, [most_frequent, rarest]) for predicted in predictions[1:]]
    padded_weights = np.append(weights, [0.5, 0.5])
    padded_groups = np.append(groups, groups.max() + np.array([1, 2]))
    resampled = [
        [compute_macro_f1(padded_targets, predicted, padded_weights * resample) for predicted in padded_predictions]
        for resample in sample_bootstrap_weights(padded_groups)
    ]
    return [compute_macro_f1(targets, predicted, weights) for predicted in predictions], np.transpose(resampled)


def estimate_gain_probability(
    before: Sequence[ClassificationRecord], after: Sequence[ClassificationRecord], groups: Ints
) -> float:
    """Return the fraction of paired bootstrap resamples in which `after` has a higher macro F1 than `before`."""
    rows = [(old.target, old.predicted, new.predicted) for old, new in zip(before, after, strict=True)]
    targets, predicted_before, predicted_after = np.array(rows).T
    gains = [
        resample_macro_f1(targets, predicted_after, weights) - resample_macro_f1(targets, predicted_before, weights)
        for weights in sample_bootstrap_weights(groups)
    ]
    return float(np.mean(np.array(gains) > 0))


def fit_temperature(records: Sequence[ClassificationRecord], class_count: int) -> float:
    """Return the divisor of the first `class_count` logits that best calibrates the top-1 confidence of `records`."""
    targets, predicted, probabilities, _ = map(np.array, zip(*records, strict=True))
    logits = np.log(probabilities[:, :class_count].astype(np.float64) + 1e-30)
    logits -= logits.max(axis=1, keepdims=True)

    def compute_loss(temperature: float) -> float:
        confidences = (1 / np.exp(logits / temperature).sum(axis=1)).clip(1e-4, 1 - 1e-4)
        log_loss = -np.log(np.where(targets == predicted, confidences, 1 - confidences)).sum()
        return float(log_loss + TEMPERATURE_PRIOR_WEIGHT * np.log(temperature) ** 2)

    return float(min(CANDIDATE_TEMPERATURES, key=compute_loss))


def _compute_class_f1(targets: Ints, predicted: Ints, weights: Floats) -> tuple[Any, Any]:
    """Return each class's weighted F1, and the total weight of its targets and its predictions."""
    class_count = max(targets.max(), predicted.max()) + 1
    total_weights = np.bincount(targets, weights, class_count) + np.bincount(predicted, weights, class_count)
    true_positives = np.bincount(targets, weights * (targets == predicted), class_count)
    return divide_or_zero(2 * true_positives, total_weights), total_weights


def _compute_mcc(accuracy: float, true_fractions: Array, predicted_fractions: Array) -> float:
    covariance = accuracy - true_fractions @ predicted_fractions
    variance_product = (1 - true_fractions @ true_fractions) * (1 - predicted_fractions @ predicted_fractions)
    return float(divide_or_zero(covariance, np.sqrt(np.maximum(variance_product, 0))))


def _compute_calibration_error(is_correct: Mask, confidences: Floats) -> float:
    bins = (confidences * CALIBRATION_BIN_COUNT * 0.999).astype(int)  # a confidence of 1 belongs to the last bin
    return float(np.abs(np.bincount(bins, is_correct - confidences)).sum() / len(confidences))
