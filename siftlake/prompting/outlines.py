"""Conversion of a predicted mask into polygons with few enough vertices to edit."""

import cv2
import numpy as np

from siftlake.arrays import Floats, Mask
from siftlake.formats.annotations.geometry import Polygons, filter_valid_polygons, trace_contours

MIN_PART_FRACTION = 0.03  # of the largest contour's area; smaller components and holes are noise
MAX_CONTOUR_COUNT = 16
RELATIVE_TOLERANCE = 0.015  # an edge's distance from the contour, relative to the square root of the contour's area
MIN_TOLERANCE, MAX_TOLERANCE = 0.75, 4.0  # in pixels


def simplify_mask(mask: Mask, max_tolerance: float = MAX_TOLERANCE) -> Polygons:
    """Return a polygon for each connected component of `mask` (height, width) that is not noise.

    No edge is further than `max_tolerance` pixels from the mask's boundary. COCO polygons have no holes, so a hole is
    joined to its component's polygon by an edge that is traversed twice.
    """
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    if not width:
        return []
    contours = [
        np.array(contour, np.float32).reshape(-1, 2) + np.array([left, top], np.float32)
        for contour in trace_contours(mask[top : top + height, left : left + width], holes=True)
    ]
    areas = np.array([cv2.contourArea(contour, oriented=True) for contour in contours])
    largest_area = areas[np.abs(areas).argmax()]
    fractions = areas / largest_area  # negative for a hole, whose contour runs in the other direction
    tolerance = float(np.clip(RELATIVE_TOLERANCE * np.sqrt(abs(largest_area)), MIN_TOLERANCE, max_tolerance))
    order = np.argsort(np.abs(fractions))[-MAX_CONTOUR_COUNT:]
    parts = [contours[index] for index in order if fractions[index] >= MIN_PART_FRACTION]
    rings = [_simplify_contour(part, tolerance) for part in parts]
    for hole in (contours[index] for index in order if fractions[index] <= -MIN_PART_FRACTION):
        index = next(
            index
            for index, part in enumerate(parts)
            if cv2.contourArea(part) > cv2.contourArea(hole) and cv2.pointPolygonTest(part, hole[0], False) >= 0
        )
        rings[index] = _join_hole(rings[index], _simplify_contour(hole, tolerance))
    return filter_valid_polygons([ring.ravel().tolist() for ring in reversed(rings)])


def _simplify_contour(contour: Floats, tolerance: float) -> Floats:
    """Apply Douglas-Peucker, with a tolerance below the contour's mean thickness so that a thin shape survives."""
    half_thickness = cv2.contourArea(contour) / cv2.arcLength(contour, closed=True)
    return np.asarray(cv2.approxPolyDP(contour, min(tolerance, half_thickness / 2), closed=True)[:, 0], np.float32)


def _join_hole(ring: Floats, hole: Floats) -> Floats:
    """Return one polygon that passes from `ring` around `hole` and back, between their nearest vertices."""
    distances = np.linalg.norm(ring[:, None] - hole, axis=2)
    ring_index, hole_index = np.unravel_index(distances.argmin(), distances.shape)
    return np.concatenate([ring[: ring_index + 1], hole[hole_index:], hole[: hole_index + 1], ring[ring_index:]])
