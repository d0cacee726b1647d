"""Applies corrections of single objects, and the verdicts of `clean` on them, to annotations in memory."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
from msgspec.structs import replace

from siftlake.formats.annotations import geometry
from siftlake.formats.annotations.schema import ImageAnnotation, MaskAnnotation, Shape, encode_json
from siftlake.lake.schema import BOX_COLUMNS, SUGGESTED_BOX_COLUMNS, TABLES
from siftlake.lake.snapshot import Snapshot
from siftlake.media.mask import MaskValues
from siftlake.tasks import SEGMENT

IGNORED_CLASS = "(ignored)"  # no model has this class, so its pixels are void in every target

type Correction = Mapping[str, Any]  # a row with `task` and the columns of `lake.schema.OBJECT_CORRECTION`
type Box = tuple[float, float, float, float]


def apply_correction(annotation: ImageAnnotation, correction: Correction) -> bool:
    """Change `annotation` in place, and return whether it has the object that `correction` refers to."""
    new_label = correction["suggested_label"]
    if correction["task"] == SEGMENT:
        _paint_region(annotation, correction["region"], new_label)
        return True
    shapes = annotation.shapes = annotation.shapes or []
    if correction["label"] is None:
        shapes.append(Shape(new_label, *_get_suggested_box(correction)))
    elif (index := _find_shape(shapes, correction)) is None:
        return False
    elif new_label is None:
        del shapes[index]
    else:
        shapes[index] = replace(_move_shape(shapes[index], _get_suggested_box(correction)), label=new_label)
    return True


def ignore_suspect(annotation: ImageAnnotation, correction: Correction, as_mask: bool = False) -> None:
    """Change `annotation` in place, so that a loss ignores the object both as annotated and as suggested.

    Boxes become crowd boxes, and pixels get IGNORED_CLASS. With `as_mask`, the outlines are going to be rasterised.
    A duplicate is removed instead, since its original covers the region.
    """
    if correction["task"] == SEGMENT:
        _paint_region(annotation, correction["region"], IGNORED_CLASS)
        return
    if correction["kind"] == "duplicate_box":
        apply_correction(annotation, correction)
        return
    shapes = annotation.shapes = annotation.shapes or []
    ignored = []
    if (index := _find_shape(shapes, correction)) is not None:
        ignored.append(replace(shapes.pop(index), iscrowd=True))
    if correction["suggested_label"] is not None:
        ignored.append(Shape(correction["suggested_label"], *_get_suggested_box(correction), iscrowd=True))
    if as_mask:
        rectangles = (geometry.create_rectangle(shape.x1, shape.y1, shape.x2, shape.y2) for shape in ignored)
        shapes.insert(0, Shape(IGNORED_CLASS, outline=encode_json(list(rectangles))))
    else:
        shapes += ignored


def load_object_verdicts(snapshot: Snapshot, label_set: str) -> pl.DataFrame:
    """Return the verdicts of `clean` that change what training sees: those that withhold or relabel an object."""
    query = "FROM _active_object_verdicts WHERE label_set = ? AND action <> 'queue'"
    has_verdicts = any("object_verdicts" in run.outputs for run in snapshot.runs)
    return snapshot.query_frame(query, label_set) if has_verdicts else pl.DataFrame(schema=TABLES["object_verdicts"])


def apply_verdicts(annotations: Iterable[ImageAnnotation], verdicts: pl.DataFrame, as_mask: bool = False) -> None:
    """Apply the `verdicts` of `load_object_verdicts` to `annotations` in place. See `ignore_suspect` for `as_mask`."""
    annotations_by_id = {annotation.sample_id: annotation for annotation in annotations}
    for verdict in verdicts.sort("action", "issue_id").iter_rows(named=True):
        if annotation := annotations_by_id.get(verdict["sample_id"]):
            adds_box_to_mask = as_mask and verdict["label"] is None  # a box has no outline to rasterise
            if verdict["action"] == "relabel" and not adds_box_to_mask:
                apply_correction(annotation, verdict)
            else:
                ignore_suspect(annotation, verdict, as_mask)


def _get_suggested_box(correction: Correction) -> Box:
    x1, y1, x2, y2 = (correction[name] for name in SUGGESTED_BOX_COLUMNS)
    return x1, y1, x2, y2


def _find_shape(shapes: Sequence[Shape], correction: Correction) -> int | None:
    """Return the index of the last of `shapes` that has the label and the box of `correction`."""
    expected = tuple(correction[name] for name in ("label", *BOX_COLUMNS))
    keys = [(shape.label, shape.x1, shape.y1, shape.x2, shape.y2) for shape in shapes]
    return max((index for index, key in enumerate(keys) if key == expected), default=None)


def _move_shape(shape: Shape, box: Box) -> Shape:
    """Return `shape` with the corners `box`, and with its outline scaled and translated to them."""
    import cv2

    if box == (shape.x1, shape.y1, shape.x2, shape.y2):
        return shape
    x1, y1, x2, y2 = box
    moved = replace(shape, x1=x1, y1=y1, x2=x2, y2=y2, native=None)  # COCO's area and keypoints no longer apply
    if not shape.outline:
        return moved
    scale = np.array([(x2 - x1) / (shape.x2 - shape.x1), (y2 - y1) / (shape.y2 - shape.y1)])
    offset = (x1, y1) - scale * (shape.x1, shape.y1)
    outline = geometry.parse_outline(shape.outline)
    if isinstance(outline, geometry.Rle):
        size = outline.size[::-1]
        pixels = np.ascontiguousarray(geometry.rasterise_outline(outline, *size), np.uint8)
        warped = cv2.warpAffine(pixels, np.column_stack([np.diag(scale), offset]), size, flags=cv2.INTER_NEAREST)
        return replace(moved, outline=geometry.encode_rle(warped > 0))
    polygons = [(np.reshape(polygon, (-1, 2)) * scale + offset).ravel().tolist() for polygon in outline]
    return replace(moved, outline=encode_json(polygons))


def _paint_region(annotation: ImageAnnotation, region: str, label: str) -> None:
    """Give the pixels of the RLE `region` the class `label`. They are painted when the mask is loaded."""
    mask = annotation.mask
    assert mask is not None
    unused_value = min(set(range(len(mask.legend) + 1)) - mask.legend.keys())
    new_value = next((value for value, name in mask.legend.items() if name == label), unused_value)

    def load_painted() -> MaskValues:
        values = mask.load().astype(np.uint16)
        values[geometry.rasterise_outline(geometry.parse_outline(region), *values.shape[::-1])] = new_value
        return values

    annotation.mask = MaskAnnotation(load_painted, {**mask.legend, new_value: label}, mask.colours)
