"""Writes YOLO label files and their `data.yaml`."""

import math
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import yaml

from siftlake.formats.annotations import geometry
from siftlake.formats.annotations.documents import write_file
from siftlake.formats.annotations.geometry import Rle
from siftlake.formats.annotations.rotation import find_rotated_box
from siftlake.formats.annotations.schema import ExportSelection, ImageAnnotation, Shape
from siftlake.tasks import DETECT

REQUIRED_SPLITS = ("train", "val")  # Ultralytics refuses a data.yaml without them


def get_image_path(item: ImageAnnotation) -> str:
    return f"images/{item.split or 'train'}/{item.name}"


def write_annotations(selection: ExportSelection, output_directory: Path, *, task: str = "detect") -> None:
    """Write a label file for each image, with a row for each object. `task` is a key of ROW_CONVERTERS."""
    class_names = selection.get_class_names(DETECT)
    class_ids = {name: class_id for class_id, name in enumerate(class_names)}
    for item in selection.items:
        rows = []
        for shape in item.shapes or ():
            coordinates = ROW_CONVERTERS[task](shape, item, selection)
            fractions = geometry.flatten_points(
                (x / item.width, y / item.height) for x, y in geometry.iterate_points(coordinates)
            )
            rows.append(" ".join([str(class_ids[shape.label]), *map(_format_fraction, fractions)]) + "\n")
        label_path = (output_directory / "labels" / item.name.removeprefix("images/")).with_suffix(".txt")
        write_file(label_path, "".join(rows))
    splits = {item.split or "train" for item in selection.items}.union(REQUIRED_SPLITS)
    for split in REQUIRED_SPLITS:
        for directory in ("images", "labels"):
            (output_directory / directory / split).mkdir(parents=True, exist_ok=True)
    config: dict[str, Any] = {split: f"images/{split}" for split in ("train", "val", "test") if split in splits}
    if task != "detect":
        config["task"] = task  # the rows alone can be ambiguous
    config |= {"nc": len(class_names), "names": class_names}
    write_file(output_directory / "data.yaml", yaml.safe_dump(config, sort_keys=False, allow_unicode=True))


def _convert_to_cxcywh(shape: Shape, item: ImageAnnotation, selection: ExportSelection) -> list[float]:
    return [(shape.x1 + shape.x2) / 2, (shape.y1 + shape.y2) / 2, shape.x2 - shape.x1, shape.y2 - shape.y1]


def _convert_to_polygon(shape: Shape, item: ImageAnnotation, selection: ExportSelection) -> list[float]:
    """A row has one polygon, so further parts and holes are connected to the first by a line of zero width."""
    outline = geometry.parse_outline(shape.outline or "[]")
    if isinstance(outline, Rle):
        selection.lost["RLE outlines were traced as polygons"] += 1
        outline = geometry.trace_contours(geometry.rasterise_outline(outline, item.width, item.height), holes=True)
    elif len(geometry.filter_valid_polygons(outline)) > 1:
        selection.lost["outlines in several parts were joined into one polygon"] += 1
    polygons = geometry.filter_valid_polygons(outline)
    if not polygons:
        selection.lost["boxes were written as polygons of four corners"] += 1
        return geometry.create_rectangle(shape.x1, shape.y1, shape.x2, shape.y2)
    first, *others = polygons
    joined = first + geometry.flatten_points(first[:2] + polygon + polygon[:2] for polygon in others)
    return _clip_polygon(joined, item, selection)


def _convert_to_corners(shape: Shape, item: ImageAnnotation, selection: ExportSelection) -> list[float]:
    """Return a rotated box as it is, and for any other outline the smallest rectangle that contains it."""
    outline = geometry.parse_outline(shape.outline or "[]")
    is_rotated_box = find_rotated_box(outline) is not None
    if isinstance(outline, Rle):
        outline = geometry.trace_contours(geometry.rasterise_outline(outline, item.width, item.height))
    vertices = geometry.flatten_points(geometry.filter_valid_polygons(outline))
    if not vertices:
        return geometry.create_rectangle(shape.x1, shape.y1, shape.x2, shape.y2)
    if not is_rotated_box:
        vertices = cv2.boxPoints(cv2.minAreaRect(np.array(vertices, np.float32).reshape(-1, 2))).ravel().tolist()
    return _clip_polygon(vertices, item, selection)


def _clip_polygon(polygon: list[float], item: ImageAnnotation, selection: ExportSelection) -> list[float]:
    """Ultralytics discards an image that has a coordinate outside it."""
    clipped = geometry.flatten_points(
        (min(max(x, 0), item.width), min(max(y, 0), item.height)) for x, y in geometry.iterate_points(polygon)
    )
    selection.lost["polygons were clipped to their image"] += clipped != polygon
    return clipped


ROW_CONVERTERS = {"detect": _convert_to_cxcywh, "segment": _convert_to_polygon, "obb": _convert_to_corners}


def _format_fraction(fraction: float) -> str:
    return f"{fraction:.10f}".rstrip("0").rstrip(".") if math.isfinite(fraction) else "0"
