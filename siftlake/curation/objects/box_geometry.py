"""Overlaps and offsets of boxes, each a row of x1, y1, x2 and y2 as fractions of the image."""

import numpy as np

from siftlake.arrays import Floats, Ints

MIN_SIDE = 2e-3
MAX_LOG_SCALE = 2.5  # of a decoded box against its reference


def get_centres(boxes: Floats) -> Floats:
    return (boxes[:, :2] + boxes[:, 2:4]) / 2


def get_sizes(boxes: Floats) -> Floats:
    """Return the widths and heights, (n, 2), which are at least MIN_SIDE."""
    return np.asarray(np.maximum(boxes[:, 2:4] - boxes[:, :2], MIN_SIDE))


def create_boxes(centres: Floats, sizes: Floats) -> Floats:
    """Return the boxes, clipped to the image."""
    starts = (centres - sizes / 2).clip(0, 1 - MIN_SIDE)
    stops = (centres + sizes / 2).clip(starts + MIN_SIDE, 1)
    return np.concatenate([starts, stops], axis=1, dtype=np.float32)


def compute_overlaps(first: Floats, second: Floats) -> tuple[Floats, Floats]:
    """Return, for each pair, the IoU and the fraction of the `first` box that is covered. Both are (n, m)."""
    widths, heights = (
        np.maximum(
            np.minimum(first[:, axis + 2, None], second[:, axis + 2])
            - np.maximum(first[:, axis, None], second[:, axis]),
            0,
        )
        for axis in (0, 1)
    )
    intersections = widths * heights
    first_areas, second_areas = _compute_areas(first)[:, None], _compute_areas(second)
    return intersections / (first_areas + second_areas - intersections), intersections / first_areas


def compute_paired_iou(first: Floats, second: Floats) -> Floats:
    """Return the IoU of corresponding rows."""
    sides = np.maximum(np.minimum(first[:, 2:4], second[:, 2:4]) - np.maximum(first[:, :2], second[:, :2]), 0)
    intersections = sides[:, 0] * sides[:, 1]
    return np.asarray(intersections / (_compute_areas(first) + _compute_areas(second) - intersections))


def encode_offsets(references: Floats, boxes: Floats) -> Floats:
    """Return R-CNN's offsets of `boxes` from `references`: the relative shift, and the log ratio of the sizes."""
    sizes = get_sizes(references)
    return np.hstack([(get_centres(boxes) - get_centres(references)) / sizes, np.log(get_sizes(boxes) / sizes)])


def apply_offsets(references: Floats, offsets: Floats) -> Floats:
    """Invert `encode_offsets`, and clip the boxes to the image."""
    sizes = get_sizes(references)
    scales = np.exp(offsets[:, 2:].clip(-MAX_LOG_SCALE, MAX_LOG_SCALE))
    return create_boxes(get_centres(references) + offsets[:, :2] * sizes, sizes * scales)


def suppress_overlapping(boxes: Floats, confidences: Floats, max_iou: float) -> Ints:
    """Return the indices that non-maximum suppression keeps, by descending confidence."""
    import cv2

    xywh = np.hstack([boxes[:, :2], get_sizes(boxes)]) * 1000
    return np.asarray(cv2.dnn.NMSBoxes(xywh.tolist(), confidences.tolist(), 0, max_iou), np.int64).ravel()


def _compute_areas(boxes: Floats) -> Floats:
    return np.asarray(np.maximum((boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1]), 1e-12))
