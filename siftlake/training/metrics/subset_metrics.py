"""Each task's selection metric as a function of a subset of the samples, for paired comparisons."""

from collections.abc import Sequence

import numpy as np

from siftlake.arrays import Mask
from siftlake.training.metrics.classification import ClassificationRecord, compute_macro_f1
from siftlake.training.metrics.detection import DetectionRecord, RankedDetections, rank_boxes_by_iou
from siftlake.training.metrics.paired_comparison import Metric
from siftlake.training.metrics.segmentation import SegmentationRecord, compute_class_iou
from siftlake.training.runtime import ModelConfig


def build_macro_f1_metric(records: Sequence[ClassificationRecord], config: ModelConfig) -> Metric:
    """Return the macro F1 of any subset of `records`."""
    targets, predicted = np.array([(record.target, record.predicted) for record in records]).T
    return Metric(lambda is_included: compute_macro_f1(targets[is_included], predicted[is_included]), 1 / len(records))


def build_miou_metric(records: Sequence[SegmentationRecord], config: ModelConfig) -> Metric:
    """Return the mIoU of any subset of `records`."""
    pixel_counts = np.stack([record.pixel_counts for record in records])

    def compute_miou(is_included: Mask) -> float:
        total_counts = pixel_counts[is_included].sum(axis=0)
        present_class_count = total_counts.any(axis=0).sum()
        return float(compute_class_iou(total_counts).sum() / max(1, present_class_count))

    return Metric(compute_miou, 0)


def build_map_metric(records: Sequence[DetectionRecord], config: ModelConfig) -> Metric:
    """Return the mean of mAP at 0.5 and mAP at 0.5:0.95 of any subset of `records`."""
    rankings_by_iou = rank_boxes_by_iou(records, config)

    def compute_mean_map(is_included: Mask) -> float:
        precisions = [_compute_average_precisions(rankings, is_included) or [0] for rankings in rankings_by_iou]
        return float(np.mean(precisions[0]) + np.mean(precisions)) / 2

    target_count = sum(len(ranking.target_image_indices) for ranking in rankings_by_iou[0])
    return Metric(compute_mean_map, 1 / max(1, target_count))


def build_mean_error(
    records: Sequence[ClassificationRecord | SegmentationRecord | DetectionRecord], resolution: float
) -> Metric:
    """Return the misclassification rate, or the mean fraction of wrong pixels or unmatched boxes, of any subset."""
    errors = np.array([get_sample_error(record) for record in records], float)
    return Metric(lambda is_included: float(errors[is_included].mean()), resolution)


def _compute_average_precisions(rankings: Sequence[RankedDetections], is_included: Mask) -> list[float]:
    """Return the average precision of each class that has ground truth in the included images."""
    image_weights = is_included.astype(np.float32)
    return [
        ranking.compute_average_precision(image_weights)
        for ranking in rankings
        if is_included[ranking.target_image_indices].any()
    ]


def get_sample_error(record: ClassificationRecord | SegmentationRecord | DetectionRecord) -> float:
    """Return 1 or 0 for a wrong or correct class, or else the fraction of wrong pixels or unmatched boxes."""
    return record.target != record.predicted if isinstance(record, ClassificationRecord) else record.error
