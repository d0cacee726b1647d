"""Detection metrics, computed with pycocotools. Ground-truth boxes are rows of x1, y1, x2, y2, class and iscrowd."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from siftlake.arrays import Floats, Ints
from siftlake.defaults import MATCH_IOU
from siftlake.training.metrics.base import Score, build_class_rows, compute_bootstrap_interval, divide_or_zero
from siftlake.training.runtime import Array, ModelConfig, Prediction, Size, compute_box_iou

COCO_MAX_DETECTIONS = 100  # per class and image
RECALL_POINTS = np.linspace(0, 1, 101)


class InstanceMasks(NamedTuple):
    """The compressed RLE of each ground-truth and each predicted box of one image."""

    size: Size
    targets: list[Any]
    predictions: list[Any]
    has_outline: Array  # for each of `targets`; the others are rectangles, which are ignored like crowd regions


class DetectionRecord(NamedTuple):
    """The evaluation of one image."""

    target: Array
    prediction: Prediction
    error: float  # the unmatched fraction of the ground-truth boxes and the predictions above the threshold
    masks: InstanceMasks | None = None  # if set in every record, IoU is that of the masks, unless none has an outline


@dataclass(frozen=True)
class DetectionScore(Score):
    """A detector's metrics. The headline is `map50`."""

    map50: float  # the mean average precision at an IoU of 0.5
    map50_95: float  # the mean average precision over IoU thresholds from 0.5 to 0.95
    precision: float  # of the boxes at or above the model's confidence threshold, at an IoU of 0.5
    recall: float  # at the same confidence threshold and IoU

    def get_named_metrics(self) -> dict[str, Any]:
        return {
            "mAP at 0.5": self.map50,
            "mAP at 0.5:0.95": self.map50_95,
            "precision": self.precision,
            "recall": self.recall,
        }

    @property
    def selection_metric(self) -> float:
        return (self.map50 + self.map50_95) / 2


class RankedDetections(NamedTuple):
    """One class's predicted boxes by descending confidence, and the locations of its ground-truth boxes."""

    confidences: Array
    is_true_positive: Array
    image_indices: Ints  # of each predicted box
    target_image_indices: Ints  # of each ground-truth box

    def compute_average_precision(self, image_weights: Array) -> float:
        """Return COCO's 101-point interpolated average precision, with a weight for each image."""
        return float(self.compute_precision_curve(image_weights).mean())

    def compute_precision_curve(self, image_weights: Array) -> Floats:
        """Return the interpolated precision at each of RECALL_POINTS, with a weight for each image."""
        weights = image_weights[self.image_indices]
        true_positives = np.cumsum(weights * self.is_true_positive)
        precisions = divide_or_zero(true_positives, np.cumsum(weights))
        recalls = true_positives / image_weights[self.target_image_indices].sum()
        interpolated_precisions = np.append(np.maximum.accumulate(precisions[::-1])[::-1], 0)
        return np.asarray(interpolated_precisions[np.searchsorted(recalls, RECALL_POINTS)])


def compute_sample_metrics(target: Array, prediction: Prediction, config: ModelConfig) -> DetectionRecord:
    """Compare one image's `prediction` with its (n, 6) ground-truth boxes."""
    is_overlapping = compute_box_iou(target, np.asarray(prediction.boxes)) >= MATCH_IOU
    error = compute_unmatched_fraction(target, prediction, is_overlapping, config.threshold)
    return DetectionRecord(target, prediction, error)


def compute_unmatched_fraction(target: Array, prediction: Prediction, is_overlapping: Array, threshold: float) -> float:
    """Return `DetectionRecord.error`. `is_overlapping` is (true boxes, predicted boxes)."""
    is_match = (is_overlapping & (target[:, 4:5] == prediction.labels))[:, prediction.confidences >= threshold]
    false_negatives = (~is_match.any(axis=1) & (target[:, 5] == 0)).sum()
    false_positives = (~is_match.any(axis=0)).sum()
    return float((false_negatives + false_positives) / (1 + sum(is_match.shape)))


def count_outlines(records: Sequence[DetectionRecord]) -> int:
    """Return the number of ground-truth objects that can be scored by their masks."""
    return sum(int(record.masks.has_outline[record.target[:, 5] == 0].sum()) for record in records if record.masks)


def compute_score(
    records: Sequence[DetectionRecord], groups: Ints, config: ModelConfig, majority_class: int
) -> DetectionScore:
    """Aggregate `records`. `majority_class` is unused."""
    evaluation = _run_coco_evaluation(records, len(config.classes))
    rankings = _rank_detections(evaluation)
    true_counts = np.array([len(ranking.target_image_indices) for ranking in rankings])
    predicted_counts = np.array([(ranking.confidences >= config.threshold).sum() for ranking in rankings])
    true_positives = np.array(
        [ranking.is_true_positive[:count].sum() for ranking, count in zip(rankings, predicted_counts, strict=True)]
    )
    # (IoU thresholds, classes), with NaN for a class without ground truth
    average_precisions = np.where(true_counts > 0, evaluation.eval["precision"][..., 0, 0].mean(axis=1), np.nan)
    scored_rankings = [ranking for ranking in rankings if len(ranking.target_image_indices)]

    def average_over_classes(values: Any) -> float:
        return float(np.nansum(values) / max(1, len(scored_rankings)))

    def compute_map50(image_weights: Floats) -> float:
        return average_over_classes([ranking.compute_average_precision(image_weights) for ranking in scored_rankings])

    low, high = compute_bootstrap_interval(compute_map50, groups)
    class_rows = build_class_rows(
        config.classes,
        true_counts + predicted_counts > 0,
        boxes=true_counts,
        ap50=average_precisions[0],
        ap50_95=average_precisions.mean(axis=0),
        precision=divide_or_zero(true_positives, predicted_counts),
        recall=divide_or_zero(true_positives, true_counts),
    )
    return DetectionScore(
        samples=len(records),
        low=low,
        high=high,
        classes=class_rows,
        map50=average_over_classes(average_precisions[0]),
        map50_95=average_over_classes(average_precisions.mean(axis=0)),
        precision=float(divide_or_zero(true_positives.sum(), predicted_counts.sum())),
        recall=float(divide_or_zero(true_positives.sum(), true_counts.sum())),
    )


def find_best_threshold(records: Sequence[DetectionRecord], config: ModelConfig) -> float:
    """Return the confidence threshold that maximises the F1 of `records`, or the current one if no box is correct."""
    rankings = rank_boxes(records, config)
    confidences, is_true_positive, _, target_image_indices = map(np.concatenate, zip(*rankings, strict=True))
    if not is_true_positive.any():
        return config.threshold
    order = np.argsort(-confidences)
    half_f1 = np.cumsum(is_true_positive[order]) / (len(target_image_indices) + np.arange(1, len(order) + 1))
    last_included = int(np.argmax(half_f1))
    return float(np.append(confidences[order], 0)[last_included : last_included + 2].mean())


def rank_boxes(records: Sequence[DetectionRecord], config: ModelConfig) -> list[RankedDetections]:
    """Return the ranked detections of each class at MATCH_IOU."""
    return _rank_detections(_run_coco_evaluation(records, len(config.classes), iou_count=1))


def rank_boxes_by_iou(records: Sequence[DetectionRecord], config: ModelConfig) -> list[list[RankedDetections]]:
    """Return, for each IoU threshold 0.5, 0.55, ..., 0.95, the ranked detections of each class."""
    evaluation = _run_coco_evaluation(records, len(config.classes))
    return [_rank_detections(evaluation, iou_index) for iou_index in range(len(evaluation.params.iouThrs))]


def _run_coco_evaluation(records: Sequence[DetectionRecord], class_count: int, iou_count: int | None = None) -> Any:
    """Evaluate at the first `iou_count` of COCO's IoU thresholds, by default at all."""
    from pycocotools.cocoeval import COCOeval

    targets = [record.target for record in records]
    detections = [
        np.column_stack([np.asarray(prediction.boxes), prediction.labels, prediction.confidences])
        for prediction in (record.prediction for record in records)
    ]
    masks = [record.masks for record in records if record.masks] if count_outlines(records) else []
    for index, entry in enumerate(masks):
        targets[index] = np.column_stack([targets[index][:, :5], np.where(entry.has_outline, targets[index][:, 5], 1)])
    with redirect_stdout(io.StringIO()):
        ground_truth = _create_coco_dataset(targets, class_count, "iscrowd")
        results = _create_coco_dataset(detections, class_count, "score")
        if masks:
            _attach_masks(ground_truth, [(entry.size, entry.targets) for entry in masks])
            _attach_masks(results, [(entry.size, entry.predictions) for entry in masks])
        evaluation = COCOeval(ground_truth, results, "segm" if masks else "bbox")
        evaluation.params.iouThrs = evaluation.params.iouThrs[:iou_count]
        evaluation.params.areaRng = evaluation.params.areaRng[:1]
        evaluation.params.maxDets = [_choose_detection_limit(targets)]
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation


def _choose_detection_limit(targets: Sequence[Array]) -> int:
    """Return COCO's limit, unless an image has more boxes of one class than that, which no model could then recall."""
    max_count = max(int(np.bincount(target[:, 4].astype(np.int64)).max(initial=0)) for target in targets)
    return COCO_MAX_DETECTIONS if max_count <= COCO_MAX_DETECTIONS else 2 * max_count


def _attach_masks(coco: Any, masks_by_image: Sequence[tuple[Size, list[Any]]]) -> None:
    for index, ((height, width), segmentations) in enumerate(masks_by_image):
        coco.imgs[index] |= {"height": height, "width": width}
        for annotation, segmentation in zip(coco.imgToAnns[index], segmentations, strict=True):
            annotation["segmentation"] = segmentation


def _create_coco_dataset(boxes_by_image: Sequence[Array], class_count: int, last_column: str) -> Any:
    """Each image has rows of x1, y1, x2, y2, class, and the value of the COCO field `last_column`."""
    from pycocotools.coco import COCO

    annotations = [
        {
            "image_id": index,
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "area": 1,
            "category_id": int(label),
            last_column: value,
        }
        for index, boxes in enumerate(boxes_by_image)
        for x1, y1, x2, y2, label, value in boxes.tolist()
    ]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": index} for index in range(len(boxes_by_image))],
        "categories": [{"id": index} for index in range(class_count)],
        "annotations": [annotation | {"id": index} for index, annotation in enumerate(annotations, 1)],
    }
    coco.createIndex()
    return coco


def _rank_detections(evaluation: Any, iou_index: int = 0) -> list[RankedDetections]:
    class_indices = evaluation.params.catIds
    detections: dict[int, list[tuple[float, bool, int]]] = {class_index: [] for class_index in class_indices}
    target_images: dict[int, list[int]] = {class_index: [] for class_index in class_indices}
    for result in filter(None, evaluation.evalImgs):
        class_index, image_index = result["category_id"], result["image_id"]
        boxes = zip(result["dtScores"], result["dtMatches"][iou_index], result["dtIgnore"][iou_index], strict=True)
        detections[class_index] += [(score, match > 0, image_index) for score, match, ignored in boxes if not ignored]
        target_images[class_index] += [image_index] * int((result["gtIgnore"] == 0).sum())
    tables = (np.array(sorted(rows, key=lambda row: -row[0])).reshape(-1, 3) for rows in detections.values())
    return [
        RankedDetections(table[:, 0], table[:, 1], table[:, 2].astype(np.int64), np.array(image_indices, np.int64))
        for table, image_indices in zip(tables, target_images.values(), strict=True)
    ]
