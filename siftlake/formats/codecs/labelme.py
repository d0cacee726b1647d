"""Reads LabelMe's JSON, which AnyLabeling and other tools also write: a file for each image."""

import base64
import math
from typing import Any

import msgspec
from msgspec import Struct

from siftlake.errors import InvalidImageError
from siftlake.formats.annotations import geometry
from siftlake.formats.annotations.documents import Document
from siftlake.formats.annotations.fractions import resolve_fractions
from siftlake.formats.annotations.rotation import snap_to_rotated_box
from siftlake.formats.annotations.schema import (
    UNKNOWN_CLASS,
    AnnotationProblem,
    ImageAnnotation,
    ParsedAnnotations,
    Shape,
    decode_json,
    encode_json,
)
from siftlake.formats.paths.escaping import normalise_class_name
from siftlake.media.mask import decode_mask

REGION_TYPES = ("rectangle", "polygon", "circle", "mask", "rotation", "oriented_rectangle")
RESERVED_LABELS = ("__ignore__", "_background_")  # of regions that are not objects


class LabelMeShape(Struct):
    label: str | int | None = None
    points: list[tuple[float, float]] = []
    shape_type: str | None = None  # early versions have only polygons, and omit it
    group_id: int | str | None = None
    flags: dict[str, Any] | None = None
    attributes: dict[str, Any] | None = None
    description: str | None = None
    difficult: bool | None = None
    score: float | None = None
    mask: str | None = None  # a PNG in Base64, whose top left corner is at the first point


class LabelMeFile(Struct, rename="camel"):
    shapes: list[LabelMeShape]
    flags: dict[str, Any] | None = None
    image_path: str | None = None
    image_width: int | None = None
    image_height: int | None = None


def read_annotations(document: Document) -> None:
    """Append the objects and the class label of a LabelMe file to `document.parsed`."""
    parsed = document.parsed
    content = msgspec.convert(document.read_json(), LabelMeFile, strict=False)
    item = ImageAnnotation(document.name[: -len(".json")], document.name, is_sidecar=True)
    item.aliases = (content.image_path,) if content.image_path else ()
    item.width, item.height = content.image_width or 0, content.image_height or 0
    _add_class_label(item, content.flags or {}, parsed)
    shapes = _parse_shapes(content.shapes, item, parsed)
    if shapes or not (content.shapes or content.flags):  # a file without any annotation confirms an empty image
        item.shapes = shapes
    resolve_fractions([item], parsed)
    parsed.items.append(item)


def _add_class_label(image: ImageAnnotation, flags: dict[str, Any], parsed: ParsedAnnotations) -> None:
    choices = {normalise_class_name(name): value for name, value in flags.items() if name not in RESERVED_LABELS}
    labels = [name for name, value in choices.items() if name and value is True]
    parsed.label_choices.update(choices)
    if len(labels) > 1:
        reason = "it has several flags, and a sample has one label"
        parsed.problems.append(AnnotationProblem(image.file, image.name, reason))
    elif labels:
        parsed.items.append(msgspec.structs.replace(image, label=labels[0]))


def _parse_shapes(entries: list[LabelMeShape], item: ImageAnnotation, parsed: ParsedAnnotations) -> list[Shape]:
    """Polygons with the same class and `group_id` are the parts of one object."""
    shapes = []
    shapes_by_group = dict[tuple[str, int | str | None], Shape]()
    for entry in entries:
        shape_type = entry.shape_type or "polygon"
        if shape_type not in REGION_TYPES or entry.label in RESERVED_LABELS:
            parsed.unsupported_counts[f"{entry.label if shape_type in REGION_TYPES else shape_type} shapes"] += 1
            continue
        shape = _parse_shape(entry, shape_type, item)
        is_grouped = shape_type == "polygon" and entry.group_id is not None and not shape.fault
        group_shape = shapes_by_group.setdefault((shape.label, entry.group_id), shape) if is_grouped else shape
        if group_shape is shape:
            shapes.append(shape)
        else:
            group_shape.outline = encode_json(decode_json(group_shape.outline) + decode_json(shape.outline))
    return shapes


def _parse_shape(entry: LabelMeShape, shape_type: str, item: ImageAnnotation) -> Shape:
    fields = {"description": entry.description, "difficult": entry.difficult, "score": entry.score}
    fields |= (entry.flags or {}) | (entry.attributes or {})
    label = "" if entry.label is None else normalise_class_name(str(entry.label))
    shape = Shape(label or UNKNOWN_CLASS, attributes=encode_json({key: fields[key] for key in fields if fields[key]}))
    try:
        _set_geometry(shape, entry, shape_type, item)
    except (ValueError, IndexError, OverflowError, InvalidImageError):
        shape.fault = f"its {shape_type} has missing or wrong numbers"
    if not label:
        shape.fault = "it has no class"
    return shape


def _set_geometry(shape: Shape, entry: LabelMeShape, shape_type: str, item: ImageAnnotation) -> None:
    polygon = geometry.flatten_points(entry.points)
    if shape_type == "mask":
        left, top = map(int, entry.points[0])
        patch = decode_mask(base64.b64decode(entry.mask or "")).values > 0
        shape.outline = geometry.encode_patch(patch, left, top, (item.width, item.height))
    elif shape_type == "circle":
        centre, rim_point = entry.points
        radius = math.dist(centre, rim_point)
        shape.outline = encode_json([geometry.create_ellipse(*centre, radius, radius)])
    elif shape_type == "rectangle" and len(set(polygon[0::2])) <= 2:  # two corners in any order, or all four
        shape.x1, shape.y1, shape.x2, shape.y2 = geometry.compute_bounds([polygon])
    else:
        shape.outline = encode_json([polygon if shape_type == "polygon" else snap_to_rotated_box(polygon)])
