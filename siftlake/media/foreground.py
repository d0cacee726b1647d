"""Foreground extraction from a photo, using its depth image and a depth image of the empty scene."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from siftlake.arrays import Floats, Mask, Pixels
from siftlake.errors import InvalidImageError

NOISE_THRESHOLD = 4  # standard deviations by which the object's depth differs from the background's
MAD_TO_STANDARD_DEVIATION = 1.4826
MIN_HEIGHT_FRACTION = 0.002  # of the background's distance
MIN_AREA_FRACTION = 0.002  # of the image
MAX_SHIFT_FRACTION = 0.015  # of the image's longer side: how far a contour point may move to an edge
SMOOTHING_WINDOW = 9  # contour points


def extract_foreground(rgb: Pixels, depth: NDArray[Any], background: NDArray[Any]) -> Pixels:
    """Return the largest object in `rgb` (rows, columns, 3) on black, cropped to its bounding box.

    `depth` and `background` have one shape, and cover the same field of view as `rgb` at any resolution.
    """
    mask = _segment_by_depth(depth, background).astype(np.uint8)
    mask = np.asarray(cv2.resize(mask * 255, rgb.shape[1::-1], interpolation=cv2.INTER_LINEAR) > 127, np.uint8)
    contours = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]
    largest_contour = max(contours, key=cv2.contourArea, default=None)
    if largest_contour is None or cv2.contourArea(largest_contour) < MIN_AREA_FRACTION * mask.size:
        raise InvalidImageError("nothing stands out from the background in its depth image")
    contour = _snap_to_edges(largest_contour[:, 0].astype(np.float32), rgb)
    object_mask = cv2.fillPoly(np.zeros_like(mask), [contour], 1)
    left, top, width, height = cv2.boundingRect(object_mask)
    return np.asarray((rgb * object_mask[..., None])[top : top + height, left : left + width], np.uint8)


def _segment_by_depth(depth: NDArray[Any], background: NDArray[Any]) -> Mask:
    """Return where `depth` differs from `background`. 0 and NaN mark pixels that the camera could not measure."""
    if depth.shape != background.shape:
        raise InvalidImageError(f"its depth image is {depth.shape[::-1]}, and the background {background.shape[::-1]}")
    is_measured = (depth > 0) & (background > 0)
    if not is_measured.any():
        raise InvalidImageError("its depth image is empty")
    height = np.where(is_measured, background.astype(np.float32) - depth, 0).astype(np.float32)
    smoothed_height = cv2.medianBlur(height, 5)
    noise = MAD_TO_STANDARD_DEVIATION * np.median(np.abs(height - smoothed_height)[is_measured])
    threshold = max(NOISE_THRESHOLD * noise / 2, MIN_HEIGHT_FRACTION * np.median(background[is_measured]))
    mask = (np.abs(smoothed_height) > threshold).astype(np.uint8)
    return np.asarray(cv2.morphologyEx(mask, cv2.MORPH_OPEN, np.ones((3, 3), np.uint8)) > 0)


def _snap_to_edges(contour: Floats, rgb: Pixels) -> NDArray[np.int32]:
    """Move each point of `contour` (n, 2) along its normal to the strongest nearby Sobel gradient."""
    from scipy.ndimage import map_coordinates, median_filter, uniform_filter1d

    gradient = np.hypot(cv2.Sobel(rgb, cv2.CV_32F, 1, 0), cv2.Sobel(rgb, cv2.CV_32F, 0, 1)).max(axis=2)
    tangents = np.roll(contour, -SMOOTHING_WINDOW // 2, axis=0) - np.roll(contour, SMOOTHING_WINDOW // 2, axis=0)
    normals = tangents[:, ::-1] * [1, -1] / (np.linalg.norm(tangents, axis=1, keepdims=True) + 1e-9)
    max_shift = max(2, round(MAX_SHIFT_FRACTION * max(rgb.shape[:2])))
    offsets = np.arange(-max_shift, max_shift + 1)
    candidates = contour[:, None] + offsets[:, None] * normals[:, None]
    edge_strength = map_coordinates(gradient, candidates.T[::-1], order=1).T
    edge_strength = uniform_filter1d(edge_strength, SMOOTHING_WINDOW, axis=0, mode="wrap")
    proximity = 1 - np.abs(offsets) / (3 * max_shift)  # prefers the nearer of two equally strong edges
    shifts = offsets[((edge_strength + 1) * proximity).argmax(axis=1)]
    shifts = median_filter(shifts, SMOOTHING_WINDOW, mode="wrap")
    return np.asarray((contour + shifts[:, None] * normals).round(), np.int32)
