"""Instance segmentation metrics, which are those of detection with the IoU of masks."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from siftlake.arrays import Ints, Mask
from siftlake.defaults import MATCH_IOU
from siftlake.training.instances import InstanceTarget, RunLengthMask
from siftlake.training.metrics import detection
from siftlake.training.metrics.detection import DetectionRecord, DetectionScore, InstanceMasks
from siftlake.training.runtime import Array, ModelConfig, Prediction, Size, compute_box_iou, encode_outline


@dataclass(frozen=True)
class InstanceScore(DetectionScore):
    """An instance segmenter's metrics. The inherited ones use the IoU of masks, or of boxes if `outlines` is 0."""

    box_map50: float  # `map50` by the IoU of boxes
    box_map50_95: float  # `map50_95` by the IoU of boxes
    outlines: int  # the objects of the ground truth that have an outline; the mask metrics ignore the others

    def get_named_metrics(self) -> dict[str, Any]:
        box_metrics = {"box mAP at 0.5": self.box_map50, "box mAP at 0.5:0.95": self.box_map50_95}
        mask_metrics = {"mask mAP at 0.5": self.map50, "mask mAP at 0.5:0.95": self.map50_95} if self.outlines else {}
        return mask_metrics | box_metrics | {"precision": self.precision, "recall": self.recall}


def compute_sample_metrics(target: InstanceTarget, prediction: Prediction, config: ModelConfig) -> DetectionRecord:
    """Compare one image's `prediction` with its objects. A predicted box without an outline is its own mask."""
    boxes = np.asarray(prediction.boxes)
    outlines = prediction.outlines or [None] * len(boxes)
    masks = InstanceMasks(
        target.size,
        [_encode_target(mask, box, target.size) for mask, box in zip(target.masks, target.boxes, strict=True)],
        [_encode_prediction(outline, box, target.size) for outline, box in zip(outlines, boxes, strict=True)],
        np.array([mask is not None for mask in target.masks], bool),
    )
    iou = np.where(
        masks.has_outline[:, None],
        _compute_mask_iou(masks, target.boxes[:, 5] > 0),
        compute_box_iou(target.boxes, boxes),
    )
    error = detection.compute_unmatched_fraction(target.boxes, prediction, iou >= MATCH_IOU, config.threshold)
    return DetectionRecord(target.boxes, prediction, error, masks)


def measure_outline_errors(record: DetectionRecord) -> tuple[Array, Array]:
    """Return the outlined objects whose box and class are predicted, and 1 minus the highest mask IoU of each."""
    assert record.masks
    boxes, prediction, is_crowd = record.target, record.prediction, record.target[:, 5] > 0
    is_match = (compute_box_iou(boxes, np.asarray(prediction.boxes)) >= MATCH_IOU) & (
        boxes[:, 4:5] == prediction.labels
    )
    is_measured = is_match.any(axis=1) & record.masks.has_outline & ~is_crowd
    return boxes[is_measured], 1 - _compute_mask_iou(record.masks, is_crowd)[is_measured].max(axis=1, initial=0)


def _compute_mask_iou(masks: InstanceMasks, is_crowd: Mask) -> Array:
    """Return the (targets, predictions) IoU. For a crowd region, it is the fraction of the prediction inside it."""
    from pycocotools import mask as coco_mask

    iou = coco_mask.iou(masks.predictions, masks.targets, is_crowd.astype(np.uint8))
    return np.reshape(iou, (len(masks.predictions), len(masks.targets))).T


def compute_score(
    records: Sequence[DetectionRecord], groups: Ints, config: ModelConfig, majority_class: int
) -> InstanceScore:
    """Aggregate `records`. `majority_class` is unused."""
    box_score = detection.compute_score(drop_masks(records), groups, config, majority_class)
    return InstanceScore(
        **vars(detection.compute_score(records, groups, config, majority_class)),
        box_map50=box_score.map50,
        box_map50_95=box_score.map50_95,
        outlines=detection.count_outlines(records),
    )


def drop_masks(records: Sequence[DetectionRecord]) -> list[DetectionRecord]:
    """Return `records` for scoring by the IoU of boxes."""
    return [record._replace(masks=None) for record in records]


def _encode_prediction(outline: str | None, box_xyxy: Array, size: Size) -> Any:
    from pycocotools import mask as coco_mask

    segmentation = json.loads(outline or "[]")
    if isinstance(segmentation, dict):
        is_compressed = isinstance(segmentation["counts"], str)
        return segmentation if is_compressed else coco_mask.frPyObjects(segmentation, *size)
    x1, y1, x2, y2 = box_xyxy[:4].tolist()
    polygons = [polygon for polygon in segmentation if len(polygon) >= 6] or [[x1, y1, x2, y1, x2, y2, x1, y2]]
    return coco_mask.merge(coco_mask.frPyObjects(polygons, *size))


def _encode_target(mask: RunLengthMask | None, box_xyxy: Array, size: Size) -> Any:
    """Return the compressed RLE of `mask` in an image of `size`, or that of the box if there is no mask."""
    from pycocotools import mask as coco_mask

    if mask is None:
        return _encode_prediction(None, box_xyxy, size)
    encoded = coco_mask.frPyObjects({"size": mask.size, "counts": mask.run_lengths.tolist()}, *mask.size)
    if mask.size == size:
        return encoded
    corners = coco_mask.toBbox(encoded).reshape(2, 2).cumsum(axis=0)[:, ::-1] / mask.size * size
    rows, columns = (np.arange(int(start), np.ceil(stop)).astype(int) for start, stop in corners.T)
    patch = mask.sample_grid((rows + 0.5) / size[0], (columns + 0.5) / size[1])
    top, left = corners[0].astype(int)
    return json.loads(encode_outline(patch, top, left, size))
