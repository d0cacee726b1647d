"""The pixels that inpainting preserves, so that a source's labels remain valid for the generated image."""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np

from siftlake.arrays import Mask
from siftlake.tasks import CLASSIFY, DETECT, SEGMENT

STRIPE_COUNT_RANGE = (4, 8)
MARGIN_FRACTION = 0.02  # of the image's longer side, added around annotated pixels

# (the source's target, its image shape, the index of the requested class, seed) -> (h, w), True where preserved
type MaskBuilder = Callable[[Any, tuple[int, ...], int, int], Mask]


def build_stripe_mask(target: Any, shape: tuple[int, ...], class_index: int, seed: int) -> Mask:
    """Preserve alternate horizontal or vertical stripes, of random width and offset."""
    rng = np.random.default_rng(seed)
    axis = int(rng.integers(2))
    positions = np.arange(shape[axis]) / shape[axis]
    stripes = (positions * rng.uniform(*STRIPE_COUNT_RANGE) + 2 * rng.random()) % 2 < 1
    return np.broadcast_to(np.expand_dims(stripes, 1 - axis), shape[:2]).copy()


def build_box_mask(target: Any, shape: tuple[int, ...], class_index: int, seed: int) -> Mask:
    """Preserve every box of `target`, whose rows begin with x1, y1, x2, y2."""
    mask = np.zeros(shape[:2], bool)
    for x1, y1, x2, y2 in target[:, :4].astype(int):
        mask[y1 : y2 + 1, x1 : x2 + 1] = True
    return _add_margin(mask)


def build_boundary_mask(target: Any, shape: tuple[int, ...], class_index: int, seed: int) -> Mask:
    """Preserve the pixels of `class_index` in the (h, w) class map `target`, and every boundary between classes."""
    boundaries = cv2.morphologyEx(target, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) > 0
    return _add_margin(boundaries | (target == class_index))


def _add_margin(mask: Mask) -> Mask:
    kernel_size = 1 + 2 * round(MARGIN_FRACTION * max(mask.shape))
    return np.asarray(cv2.dilate(mask.astype(np.uint8), np.ones((kernel_size, kernel_size), np.uint8)) > 0)


MASK_BUILDERS: dict[str, MaskBuilder] = {
    CLASSIFY: build_stripe_mask,
    DETECT: build_box_mask,
    SEGMENT: build_boundary_mask,
}
