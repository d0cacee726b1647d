"""Detects normalised coordinates in the formats that specify pixels."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import msgspec

from siftlake.formats.annotations import geometry
from siftlake.formats.annotations.schema import ImageAnnotation, ParsedAnnotations, Shape, encode_json

MAX_FRACTION = 1.05  # an object may extend slightly past its image
MAX_OUTSIDE_BOX_FRACTION = 0.1  # of normalised boxes; more indicate another meaning of the four numbers
DESCRIPTION = "Images whose coordinates were read as fractions of the image size"


def resolve_fractions(items: Sequence[ImageAnnotation], parsed: ParsedAnnotations) -> None:
    """Mark or scale `items`, which are those of one file, if all their boxes or all their polygons are normalised.

    Raise ValueError if the normalised coordinates cannot be placed on their images.
    """
    are_boxes_fractions = _are_fractions(_iterate_box_values(items))
    are_polygons_fractions = _are_fractions(_iterate_polygon_values(items))
    if not (are_boxes_fractions or are_polygons_fractions):
        return
    if are_boxes_fractions:
        _check_boxes_fit(items)
    for item in items:
        if False not in (are_boxes_fractions, are_polygons_fractions):
            item.is_relative = True
        elif item.shapes:
            _scale_to_pixels(item, scales_boxes=bool(are_boxes_fractions))
        parsed.interpreted_counts[DESCRIPTION] += bool(item.shapes)


def _are_fractions(values: Iterable[float]) -> bool | None:
    """Return None if there are no `values`. Values that are all 0 or 1 are pixels."""
    result = None
    for value in filter(math.isfinite, values):
        if abs(value) > MAX_FRACTION:
            return False
        result = result or value != round(value)
    return result


def _iterate_shapes(items: Sequence[ImageAnnotation]) -> Iterator[Shape]:
    return (shape for item in items for shape in item.shapes or ())


def _iterate_box_values(items: Sequence[ImageAnnotation]) -> Iterator[float]:
    for shape in _iterate_shapes(items):
        yield from (shape.x1, shape.y1, shape.x2 - shape.x1, shape.y2 - shape.y1)


def _iterate_polygon_values(items: Sequence[ImageAnnotation]) -> Iterator[float]:
    for shape in _iterate_shapes(items):
        if shape.outline:
            yield from geometry.flatten_points(_parse_polygons(shape))


def _parse_polygons(shape: Shape) -> geometry.Polygons:
    """Return no polygons for RLE or for a malformed outline, which is flagged later."""
    if shape.outline and shape.outline.startswith("["):
        with suppress(msgspec.MsgspecError):
            return msgspec.json.decode(shape.outline, type=geometry.Polygons)
    return []


def _check_boxes_fit(items: Sequence[ImageAnnotation]) -> None:
    are_outside = [max(shape.x2, shape.y2) > MAX_FRACTION for shape in _iterate_shapes(items)]
    if sum(are_outside) > MAX_OUTSIDE_BOX_FRACTION * len(are_outside):
        raise ValueError(
            f"its boxes are fractions of the image size, and {sum(are_outside):,} of {len(are_outside):,} leave the "
            "image as left, top, width and height, so they may be centres or corners; convert them"
        )


def _scale_to_pixels(item: ImageAnnotation, *, scales_boxes: bool) -> None:
    """Scale either the boxes or the polygons; the others are in pixels."""
    size = item.width, item.height
    if not all(size):
        raise ValueError(f"it mixes pixels with fractions of the image size, and gives no size for {item.name!r}")
    for shape in item.shapes or ():
        if scales_boxes:
            box = geometry.scale_points((shape.x1, shape.y1, shape.x2, shape.y2), *size)
            shape.x1, shape.y1, shape.x2, shape.y2 = box
        elif polygons := _parse_polygons(shape):
            shape.outline = encode_json([geometry.scale_points(polygon, *size) for polygon in polygons])
