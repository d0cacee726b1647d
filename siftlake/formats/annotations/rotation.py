"""Rotated boxes. They are stored as polygons, from which the formats that have an angle recover it exactly."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from siftlake.formats.annotations import geometry
from siftlake.formats.annotations.schema import ImageAnnotation, Shape, decode_json, encode_json

PARAMETER_DECIMALS = 2  # as in CVAT's files
MAX_CORNER_ERROR_PIXELS = 0.25  # of a quadrilateral that is a rectangle with rounded coordinates
CORNER_COORDINATE_COUNT = 8
ROTATION_ATTRIBUTE = "rotation"  # CVAT adds it to a box in the formats that have no angle


class RotatedBox(NamedTuple):
    """An axis-aligned box in pixels, and its rotation about its centre, clockwise on screen."""

    x1: float
    y1: float
    x2: float
    y2: float
    degrees: float

    @classmethod
    def from_centre(cls, x: float, y: float, width: float, height: float, degrees: float) -> Self:
        return cls(x - width / 2, y - height / 2, x + width / 2, y + height / 2, degrees)

    @classmethod
    def from_corners(cls, polygon: Sequence[float]) -> Self:
        """Return the box whose top edge is the first edge of the clockwise quadrilateral `polygon`."""
        first, second, third, _ = geometry.iterate_points(polygon)
        degrees = math.degrees(math.atan2(second[1] - first[1], second[0] - first[0]))
        centre = sum(polygon[0::2]) / 4, sum(polygon[1::2]) / 4
        return cls.from_centre(*centre, math.dist(first, second), math.dist(second, third), degrees)

    def round_parameters(self) -> "RotatedBox":
        """Rounded parameters survive the conversion to corners and back, so an export can be recognised as unedited."""
        x1, y1, x2, y2, degrees = (round(value, PARAMETER_DECIMALS) for value in self)
        return RotatedBox(x1, y1, x2, y2, round(degrees % 360, PARAMETER_DECIMALS))

    def compute_corners(self) -> list[float]:
        """Return the polygon, clockwise from the corner that is the top left one before the rotation."""
        x1, y1, x2, y2, degrees = self.round_parameters()
        corners = geometry.rotate_points(
            geometry.create_rectangle(x1, y1, x2, y2), degrees, (x1 / 2 + x2 / 2, y1 / 2 + y2 / 2)
        )
        return [round(coordinate, geometry.COORDINATE_DECIMALS) + 0.0 for coordinate in corners]  # without -0.0


def set_rotated_box(shape: Shape, box: RotatedBox, unit_size: tuple[float, float] = (1, 1)) -> None:
    """Replace the geometry of `shape` with `box`, in coordinates whose unit is `unit_size` (width, height) pixels."""
    if not all(map(math.isfinite, box)) or min(unit_size) <= 0:
        shape.fault = "its rotated box has missing or wrong numbers"
    elif box.x2 <= box.x1 or box.y2 <= box.y1:
        shape.fault = "its rotated box has no area"
    else:
        shape.x1 = shape.y1 = shape.x2 = shape.y2 = math.nan
        corners = geometry.scale_points(box.compute_corners(), 1 / unit_size[0], 1 / unit_size[1])
        shape.outline = encode_json([corners])


def find_rotated_box(outline: geometry.Outline) -> RotatedBox | None:
    """Return the rotated box whose corners are exactly `outline`, if there is one and its angle is not 0."""
    if isinstance(outline, geometry.Rle) or list(map(len, outline)) != [CORNER_COORDINATE_COUNT]:
        return None
    box = RotatedBox.from_corners(outline[0]).round_parameters()
    return box if box.degrees % 360 and box.compute_corners() == outline[0] else None


def snap_to_rotated_box(polygon: list[float]) -> list[float]:
    """Return the corners of the rotated box that `polygon` is, in either vertex order, or else `polygon`."""
    if len(polygon) != CORNER_COORDINATE_COUNT or len(set(polygon[0::2])) <= 2:  # not rotated
        return polygon
    for candidate in (polygon, geometry.flatten_points(reversed(list(geometry.iterate_points(polygon))))):
        corners = RotatedBox.from_corners(candidate).compute_corners()
        if math.dist(corners, candidate) <= MAX_CORNER_ERROR_PIXELS:
            return corners
    return polygon


def apply_rotation_attributes(item: ImageAnnotation) -> None:
    """Rotate each box of `item` that has a non-zero `rotation` attribute, and remove that attribute."""
    for shape in item.shapes or ():
        if shape.attributes and ROTATION_ATTRIBUTE in shape.attributes and not shape.fault:
            _apply_rotation_attribute(shape, (item.width, item.height) if item.is_relative else (1, 1))


def _apply_rotation_attribute(shape: Shape, unit_size: tuple[float, float]) -> None:
    attributes = decode_json(shape.attributes)
    try:
        degrees = float(attributes.pop(ROTATION_ATTRIBUTE))
    except (KeyError, TypeError, ValueError, OverflowError):  # a user's own attribute, such as "left"
        return
    box = shape.x1, shape.y1, shape.x2, shape.y2
    if not degrees % 360 or (shape.outline and not _is_outline_of_box(decode_json(shape.outline), box)):
        return  # any other outline is rotated already
    x1, y1, x2, y2 = geometry.scale_points(box, *unit_size)
    set_rotated_box(shape, RotatedBox(x1, y1, x2, y2, degrees), unit_size)
    shape.attributes = encode_json(attributes)


def _is_outline_of_box(outline: Any, box: tuple[float, float, float, float]) -> bool:
    corners = sorted(geometry.iterate_points(geometry.create_rectangle(*box)))
    try:
        (polygon,) = outline
        return bool(np.allclose(sorted(geometry.iterate_points(polygon)), corners, atol=1e-3))
    except (TypeError, ValueError, OverflowError):
        return False
