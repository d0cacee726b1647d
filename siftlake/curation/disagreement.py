"""Finds the boxes and masks that a model contradicts confidently enough to need a review."""

import numpy as np

from siftlake.arrays import Floats, Ints

MIN_CLASS_CONFIDENCE = 0.9
MIN_BOX_CONFIDENCE = 0.75
MIN_OVERLAP_IOU = 0.1  # below it, two boxes are different objects
MIN_MATCH_IOU = 0.5  # from it, they are the same object
MIN_OUTLINE_ERROR = 0.6  # 1 - IoU; crowded objects reach lower values with correct outlines
MIN_MASK_ERROR = 0.15
MIN_MASK_COUNT = 5  # among fewer values, even the largest lies within three interquartile ranges of the upper quartile


def find_disagreeing_box(
    iou: Floats, true_classes: Ints, predicted_classes: Ints, confidences: Floats
) -> tuple[int, int | None] | None:
    """Find the most confident predicted box that the ground truth lacks or gives another class.

    `iou` is (true boxes, predicted boxes). Returns the predicted box's index and that of the matching true box, if any;
    or None if there is no such box.
    """
    is_confirmed = ((iou >= MIN_OVERLAP_IOU) & (true_classes[:, None] == predicted_classes)).any(axis=0)
    max_iou = iou.max(axis=0, initial=0)
    is_unambiguous = (max_iou < MIN_OVERLAP_IOU) | (max_iou >= MIN_MATCH_IOU)
    disagrees = ~is_confirmed & is_unambiguous & (confidences >= MIN_BOX_CONFIDENCE)
    if not disagrees.any():
        return None
    box_index = int(np.argmax(confidences * disagrees))
    return box_index, int(iou[:, box_index].argmax()) if max_iou[box_index] >= MIN_MATCH_IOU else None


def compute_mask_error_cutoff(errors: Floats) -> float | None:
    """Return Tukey's outer fence of `errors`, each mask's fraction of wrong pixels; None if no mask could exceed it."""
    if len(errors) < MIN_MASK_COUNT:
        return None
    lower_quartile, upper_quartile = np.quantile(errors, [0.25, 0.75])
    cutoff = max(MIN_MASK_ERROR, float(upper_quartile + 3 * (upper_quartile - lower_quartile)))
    return cutoff if cutoff < 1 else None
