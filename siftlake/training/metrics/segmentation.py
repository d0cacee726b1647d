"""Semantic segmentation metrics. Void pixels, which are -1 in the ground truth, are ignored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from siftlake.arrays import Floats, Ints
from siftlake.training.metrics.base import Score, build_class_rows, compute_bootstrap_interval, divide_or_zero
from siftlake.training.runtime import Array, ModelConfig, Prediction


class SegmentationRecord(NamedTuple):
    """The evaluation of one image."""

    pixel_counts: Ints  # (3, classes): of the ground truth, the prediction and their intersection
    error: float  # the fraction of misclassified pixels


@dataclass(frozen=True)
class SegmentationScore(Score):
    """A segmentation model's metrics. The headline is `miou`."""

    miou: float  # the mean IoU over the classes, from the pixels of all images together
    pixel_accuracy: float  # the fraction of correctly classified pixels

    def get_named_metrics(self) -> dict[str, Any]:
        return {"mIoU": self.miou, "pixel accuracy": self.pixel_accuracy}


def compute_sample_metrics(target: Array, prediction: Prediction, config: ModelConfig) -> SegmentationRecord:
    """Compare one image's `prediction` with its (height, width) ground-truth mask. A predicted -1 is wrong."""
    is_labelled = target >= 0
    true_labels, predicted_labels = target[is_labelled], prediction.labels[is_labelled]
    correct_labels = true_labels[true_labels == predicted_labels]
    label_arrays = true_labels, predicted_labels[predicted_labels >= 0], correct_labels
    pixel_counts = np.stack([np.bincount(labels, minlength=len(config.classes)) for labels in label_arrays])
    error = divide_or_zero(len(true_labels) - len(correct_labels), len(true_labels))
    return SegmentationRecord(pixel_counts, float(error))


def compute_score(
    records: Sequence[SegmentationRecord], groups: Ints, config: ModelConfig, majority_class: int
) -> SegmentationScore:
    """Aggregate `records`. `majority_class` is unused."""
    pixel_counts = np.stack([record.pixel_counts for record in records], axis=2).astype(np.float64)
    total_counts = pixel_counts.sum(axis=2)
    true_counts, predicted_counts, intersections = total_counts
    is_present = true_counts + predicted_counts > 0

    def compute_miou(image_weights: Floats) -> float:
        return float(compute_class_iou(pixel_counts @ image_weights).sum() / max(1, is_present.sum()))

    low, high = compute_bootstrap_interval(compute_miou, groups)
    class_rows = build_class_rows(
        config.classes,
        is_present,
        samples=(pixel_counts[0] > 0).sum(axis=1),
        iou=compute_class_iou(total_counts),
        precision=divide_or_zero(intersections, predicted_counts),
        recall=divide_or_zero(intersections, true_counts),
    )
    return SegmentationScore(
        samples=len(records),
        low=low,
        high=high,
        classes=class_rows,
        miou=compute_miou(np.ones(len(records), np.float32)),
        pixel_accuracy=float(divide_or_zero(intersections.sum(), true_counts.sum())),
    )


def compute_class_iou(pixel_counts: Array) -> Array:
    """Return each class's IoU from (3, classes) counts as in `SegmentationRecord`, with 0 for an absent class."""
    true_counts, predicted_counts, intersections = pixel_counts
    return np.asarray(divide_or_zero(intersections, true_counts + predicted_counts - intersections))
