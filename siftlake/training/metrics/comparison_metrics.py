"""The metrics by which `evaluate` compares two models, overall and by class, as functions of a subset of samples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from siftlake.arrays import Floats, Ints, Mask
from siftlake.tasks import CLASSIFY, DETECT, INSTANCE, SEGMENT, TAG
from siftlake.training.metrics import tagging
from siftlake.training.metrics.base import divide_or_zero
from siftlake.training.metrics.classification import ClassificationRecord
from siftlake.training.metrics.detection import DetectionRecord, RankedDetections, count_outlines, rank_boxes_by_iou
from siftlake.training.metrics.instance import drop_masks
from siftlake.training.metrics.segmentation import SegmentationRecord, compute_class_iou
from siftlake.training.metrics.subset_metrics import build_macro_f1_metric, build_miou_metric
from siftlake.training.runtime import ModelConfig


@dataclass(frozen=True)
class ComparisonMetrics:
    """One model's metrics. Each function takes the mask of the samples to include.

    An example is one occurrence of a class in the ground truth: a label, a tag, a box, or a class in a mask.
    """

    overall: dict[str, Callable[[Mask], float]]  # by display name, with the headline metric first
    class_metric_name: str
    compute_class_scores: Callable[[Mask], Floats]  # one score per class of the model's config
    example_samples: Ints  # the sample index of each example
    example_classes: Ints  # its class index
    is_discrete: bool = True  # whether an example is either right or wrong


def _build_classification_metrics(records: Sequence[ClassificationRecord], config: ModelConfig) -> ComparisonMetrics:
    targets, predicted = np.array([(record.target, record.predicted) for record in records]).T
    is_correct = targets == predicted

    def compute_class_f1(is_included: Mask) -> Floats:
        true_count, predicted_count, correct_count = (
            np.bincount(labels, minlength=len(config.classes))
            for labels in (targets[is_included], predicted[is_included], targets[is_included & is_correct])
        )
        return np.asarray(divide_or_zero(2 * correct_count, true_count + predicted_count))

    overall = {
        "accuracy": lambda is_included: float(is_correct[is_included].mean()),
        "macro F1": build_macro_f1_metric(records, config).compute,
    }
    return ComparisonMetrics(overall, "F1", compute_class_f1, np.arange(len(records)), targets)


def _build_tag_metrics(records: Sequence[tagging.TagRecord], config: ModelConfig) -> ComparisonMetrics:
    is_true = np.array([record.target > 0 for record in records])
    is_predicted = np.array([record.is_predicted for record in records])
    compute_macro_f1 = tagging.build_macro_f1(is_true, is_predicted)

    def compute_class_f1(is_included: Mask) -> Floats:
        true, predicted = is_true[is_included], is_predicted[is_included]
        return np.asarray(divide_or_zero(2 * (true & predicted).sum(axis=0), true.sum(axis=0) + predicted.sum(axis=0)))

    overall = {
        "macro F1": lambda is_included: compute_macro_f1(is_included.astype(np.float32)),
        "mAP": tagging.build_map_metric(records, config).compute,
    }
    example_samples, example_classes = np.nonzero(is_true)
    return ComparisonMetrics(overall, "F1", compute_class_f1, example_samples, example_classes)


def _build_segmentation_metrics(records: Sequence[SegmentationRecord], config: ModelConfig) -> ComparisonMetrics:
    pixel_counts = np.stack([record.pixel_counts for record in records])

    def compute_pixel_accuracy(is_included: Mask) -> float:
        true_count, _, correct_count = pixel_counts[is_included].sum(axis=(0, 2))
        return float(divide_or_zero(correct_count, true_count))

    example_samples, example_classes = np.nonzero(pixel_counts[:, 0])
    return ComparisonMetrics(
        {"mIoU": build_miou_metric(records, config).compute, "pixel accuracy": compute_pixel_accuracy},
        "IoU",
        lambda is_included: compute_class_iou(pixel_counts[is_included].sum(axis=0)),
        example_samples,
        example_classes,
        is_discrete=False,
    )


def _build_detection_metrics(records: Sequence[DetectionRecord], config: ModelConfig) -> ComparisonMetrics:
    rankings_by_iou = rank_boxes_by_iou(records, config)
    image_indices = [ranking.target_image_indices for ranking in rankings_by_iou[0]]
    return ComparisonMetrics(
        {
            "mAP at 0.5": partial(_compute_map, rankings_by_iou[:1]),
            "mAP at 0.5:0.95": partial(_compute_map, rankings_by_iou),
        },
        "AP at 0.5",
        partial(_compute_class_precisions, rankings_by_iou[0]),
        np.concatenate(image_indices),
        np.repeat(np.arange(len(image_indices)), list(map(len, image_indices))),
    )


def _build_instance_metrics(records: Sequence[DetectionRecord], config: ModelConfig) -> ComparisonMetrics:
    metrics_by_prefix = {"mask": _build_detection_metrics(records, config)} if count_outlines(records) else {}
    metrics_by_prefix["box"] = _build_detection_metrics(drop_masks(records), config)
    overall = {
        f"{prefix} {name}": compute_metric
        for prefix, metrics in metrics_by_prefix.items()
        for name, compute_metric in metrics.overall.items()
    }
    prefix, metrics = next(iter(metrics_by_prefix.items()))
    return replace(metrics, overall=overall, class_metric_name=f"{prefix} {metrics.class_metric_name}")


def _compute_class_precisions(rankings: Sequence[RankedDetections], is_included: Mask) -> Floats:
    """Return each class's average precision, or NaN if the included images have no ground truth of it."""
    weights = is_included.astype(np.float64)
    return np.array(
        [
            ranking.compute_average_precision(weights) if is_included[ranking.target_image_indices].any() else np.nan
            for ranking in rankings
        ]
    )


def _compute_map(rankings_by_iou: Sequence[Sequence[RankedDetections]], is_included: Mask) -> float:
    precisions = np.array([_compute_class_precisions(rankings, is_included) for rankings in rankings_by_iou])
    return float(divide_or_zero(np.nansum(precisions), np.isfinite(precisions).sum()))


COMPARISON_METRIC_BUILDERS: dict[str, Callable[[Sequence[Any], ModelConfig], ComparisonMetrics]] = {
    CLASSIFY: _build_classification_metrics,
    TAG: _build_tag_metrics,
    SEGMENT: _build_segmentation_metrics,
    DETECT: _build_detection_metrics,
    INSTANCE: _build_instance_metrics,
}
