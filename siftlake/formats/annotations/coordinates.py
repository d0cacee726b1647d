"""Transforms annotations to the pixel coordinates of the upright image, and flags invalid objects."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import msgspec

from siftlake.formats.annotations import geometry
from siftlake.formats.annotations.geometry import COORDINATE_DECIMALS, Outline, Rle
from siftlake.formats.annotations.rotation import snap_to_rotated_box
from siftlake.formats.annotations.schema import ImageAnnotation, Shape, decode_json, encode_json
from siftlake.media.mask import MaskValues
from siftlake.media.raw_image import EXIF_TRANSFORMS, apply_orientation

CLIP_TOLERANCE_PIXELS = 0.01  # clipping by less only undoes a format's rounding, and is not counted
MAX_VISIBILITY = 2  # of a COCO keypoint
FIRST_TRANSPOSING_ORIENTATION = 5  # the EXIF orientations from 5 to 8 swap width and height
ZERO_AREA_FAULT = "zero area"


class SizeMismatchError(ValueError):
    """The annotation was made on an image of another size."""


@dataclass(frozen=True)
class CoordinateTransform:
    """Maps an annotation's coordinates to pixels of the upright image, whose size is `width` by `height`."""

    width: int
    height: int
    orientation: int = 1  # EXIF; other than 1 if the annotation was made on the unrotated pixels
    relative: bool = False  # the annotation's coordinates are fractions of the image size

    @classmethod
    def from_sizes(
        cls,
        declared_size: tuple[int, int],
        image_size: tuple[int, int],
        read_orientation: Callable[[], int],
        relative: bool = False,
    ) -> Self:
        """Return the transform for an annotation that declares `declared_size`, or raise SizeMismatchError.

        Sizes are (width, height), and a declared 0 means unknown. `read_orientation` is called only if
        `declared_size` is the transpose of the upright `image_size`.
        """
        declared_width, declared_height = declared_size
        width, height = image_size
        if declared_size == image_size or not (declared_width and declared_height):
            return cls(width, height, 1, relative)
        aspect_error = abs(declared_width * height - declared_height * width)
        if relative and aspect_error <= max(*declared_size, *image_size):  # annotated on a resized copy
            return cls(width, height, 1, relative)
        if declared_size == (height, width) and (orientation := read_orientation()) >= FIRST_TRANSPOSING_ORIENTATION:
            return cls(width, height, orientation, relative)
        raise SizeMismatchError(
            f"it was made on {declared_width} x {declared_height} pixels, and the image has {width} x {height}"
        )

    @property
    def stored_size(self) -> tuple[int, int]:
        """The (width, height) before the EXIF orientation is applied."""
        is_transposed = self.orientation >= FIRST_TRANSPOSING_ORIENTATION
        return (self.height, self.width) if is_transposed else (self.width, self.height)

    @property
    def is_identity(self) -> bool:
        return not self.relative and self.orientation == 1

    def transform_point(self, x: float, y: float) -> tuple[float, float]:
        if self.relative:
            stored_width, stored_height = self.stored_size
            x, y = x * stored_width, y * stored_height
        swaps_axes, y_direction, x_direction = EXIF_TRANSFORMS.get(self.orientation, (0, 1, 1))
        if swaps_axes:
            x, y = y, x
        x = x if x_direction > 0 else self.width - x
        y = y if y_direction > 0 else self.height - y
        return round(x, COORDINATE_DECIMALS), round(y, COORDINATE_DECIMALS)

    def transform_pixels(self, values: MaskValues) -> MaskValues:
        return apply_orientation(values, self.orientation)


def transform_shapes(item: ImageAnnotation, transform: CoordinateTransform) -> int:
    """Transform and clip the shapes of `item` in place, and set `fault` on the invalid ones.

    Return the number of boxes that were clipped to the image.
    """
    width, height = transform.width, transform.height
    is_identity = transform.is_identity
    clipped_count = 0
    for shape in item.shapes or ():
        is_inside = 0 <= shape.x1 < shape.x2 <= width and 0 <= shape.y1 < shape.y2 <= height
        if is_identity and is_inside and not shape.outline:
            continue
        transform_shape(shape, transform, item.has_rotated_boxes)
        if not shape.fault:
            clipped_count += _clip_box(shape, width, height)
    return clipped_count


def transform_shape(shape: Shape, transform: CoordinateTransform, may_be_rotated_box: bool) -> None:
    """Transform `shape` in place without clipping it, and set its `fault` if it is invalid."""
    has_box = not (shape.outline and math.isnan(shape.x1))
    if has_box:
        shape.fault = shape.fault or _find_box_fault(shape)
    if has_box and not transform.is_identity:
        x1, y1 = transform.transform_point(shape.x1, shape.y1)
        x2, y2 = transform.transform_point(shape.x2, shape.y2)
        box = (x1, y1, x2, y2) if shape.fault else geometry.compute_bounds([[x1, y1, x2, y2]])
        shape.x1, shape.y1, shape.x2, shape.y2 = box
    if shape.outline and not shape.fault:
        _transform_outline(shape, transform, has_box, may_be_rotated_box)
    if not transform.is_identity and shape.native:
        _transform_coco_fields(shape, transform)
    shape.fault = shape.fault or _find_box_fault(shape)


def _clip_box(shape: Shape, width: int, height: int) -> bool:
    """Clip the box of `shape` to the image, and return whether it extended beyond it by more than the tolerance."""
    x1, y1, x2, y2 = max(shape.x1, 0.0), max(shape.y1, 0.0), min(shape.x2, width), min(shape.y2, height)
    if x1 >= x2 or y1 >= y2:
        shape.fault = "outside the image"
        return False
    overshoot = max(-shape.x1, -shape.y1, shape.x2 - width, shape.y2 - height)
    shape.x1, shape.y1, shape.x2, shape.y2 = map(float, (x1, y1, x2, y2))
    return overshoot > CLIP_TOLERANCE_PIXELS


def _find_box_fault(shape: Shape) -> str | None:
    if not all(map(math.isfinite, (shape.x1, shape.y1, shape.x2, shape.y2))):
        return "its corners are not numbers"
    if shape.x2 < shape.x1 or shape.y2 < shape.y1:
        return "inverted"
    return ZERO_AREA_FAULT if shape.x2 == shape.x1 or shape.y2 == shape.y1 else None


def _transform_outline(shape: Shape, transform: CoordinateTransform, has_box: bool, may_be_rotated_box: bool) -> None:
    try:
        outline = geometry.parse_outline(str(shape.outline))
        if isinstance(outline, Rle):
            outline = _transform_rle(outline, transform)
        else:
            outline = _transform_polygons(outline, transform, may_be_rotated_box)
    except (msgspec.MsgspecError, OverflowError):
        shape.fault = "its outline is neither polygons nor RLE"
    except ValueError as error:
        shape.fault = str(error)
    else:
        if not transform.is_identity:
            shape.outline = encode_json(outline)
        if not has_box:
            shape.x1, shape.y1, shape.x2, shape.y2 = geometry.compute_bounds(outline)


def _transform_rle(rle: Rle, transform: CoordinateTransform) -> Outline:
    if rle.size[::-1] != transform.stored_size:
        raise ValueError(f"its RLE is {rle.size[1]} x {rle.size[0]}, which the image is not")
    rle.parse_runs()  # raises ValueError if they are malformed
    if transform.orientation == 1:
        return rle
    upright_pixels = transform.transform_pixels(geometry.rasterise_outline(rle, *transform.stored_size))
    return geometry.parse_outline(geometry.encode_rle(upright_pixels))


def _transform_polygons(
    polygons: geometry.Polygons, transform: CoordinateTransform, may_be_rotated_box: bool
) -> Outline:
    """Points slightly outside the image are not clipped."""
    if any(len(polygon) % 2 for polygon in polygons):
        raise ValueError("a polygon has an odd number of coordinates")
    if not transform.is_identity:
        polygons = [
            geometry.flatten_points(transform.transform_point(x, y) for x, y in geometry.iterate_points(polygon))
            for polygon in polygons
        ]
    limit = 2 * max(transform.width, transform.height)
    if any(polygon and not -limit <= min(polygon) <= max(polygon) <= limit for polygon in polygons):
        raise ValueError("a polygon lies far outside the image")
    return list(map(snap_to_rotated_box, polygons)) if may_be_rotated_box else polygons


def _transform_coco_fields(shape: Shape, transform: CoordinateTransform) -> None:
    """Transform the keypoints, a flat list of (x, y, visibility) triples, and remove an area that is not in pixels."""
    native_fields = decode_json(shape.native)
    if not isinstance(native_fields, dict):
        return
    if transform.relative:
        native_fields.pop("area", None)
    keypoints = native_fields.get("keypoints")
    if isinstance(keypoints, list) and all(isinstance(value, int | float) for value in keypoints):
        transform = replace(transform, relative=transform.relative and max(keypoints, default=0) <= MAX_VISIBILITY)
        for offset in range(0, len(keypoints) - 2, 3):
            x, y, visibility = keypoints[offset : offset + 3]
            if visibility:  # an unlabelled keypoint stays at (0, 0)
                keypoints[offset : offset + 2] = transform.transform_point(x, y)
    shape.native = encode_json(native_fields)
