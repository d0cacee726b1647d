"""Reads masks of instance ids whose classes are in another annotation of the image: its boxes, or its class mask."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl
from pycocotools import mask as coco_mask

from siftlake.defaults import MATCH_IOU
from siftlake.formats.annotations import geometry
from siftlake.formats.annotations.mask_conversion import is_background
from siftlake.formats.annotations.schema import (
    VOID_NAMES,
    ClassInfo,
    ImageAnnotation,
    MaskAnnotation,
    ParsedAnnotations,
    Shape,
)
from siftlake.formats.codecs.masks import cityscapes
from siftlake.formats.codecs.masks.instances import find_void_value
from siftlake.formats.codecs.masks.summary import MaskSummary, summarise_mask_file
from siftlake.formats.paths.annotation_matcher import AnnotationMatcher
from siftlake.media.mask import MaskValues
from siftlake.parallel import map_in_threads
from siftlake.tasks import DETECT


def read_instance_objects(
    root: Path,
    image_stems: dict[str, str],
    box_items: Sequence[ImageAnnotation],
    images: pl.DataFrame,
    parsed: ParsedAnnotations,
) -> None:
    """Give `box_items` the outlines in the files of `image_stems`, or without any, append objects to `parsed`.

    An appended object has the most frequent class among its pixels in the image's class mask, which is in `parsed`.
    """
    matcher = AnnotationMatcher(images)
    candidates = [item for item in box_items or parsed.items if not item.is_relative]
    items_by_image = {
        ids[0]: item for item, ids in zip(candidates, matcher.match(candidates), strict=True) if len(ids) == 1
    }
    summaries = map_in_threads(summarise_mask_file, (root / file for file in image_stems), chunk_size=4)
    for (file, stem), summary in zip(image_stems.items(), summaries, strict=True):
        image_ids = matcher.match_sidecar(stem)
        item = items_by_image.pop(image_ids[0], None) if len(image_ids) == 1 else None
        if isinstance(summary, str):
            parsed.unreadable_files[str(root / file)] = summary
        elif summary.is_lossy or not item or not _add_objects(file, summary, item, parsed):
            parsed.unsupported_counts["instance masks that match no boxes or class mask"] += 1
    labels = {shape.label for item in parsed.items for shape in item.shapes or ()}
    parsed.classes += [
        ClassInfo(DETECT, label) for label in dict.fromkeys(info.label for info in parsed.classes) if label in labels
    ]


def _add_objects(file: str, summary: MaskSummary, item: ImageAnnotation, parsed: ParsedAnnotations) -> bool:
    """Return whether the mask has the size of `item`, and so was used."""
    instance_ids = summary.load()
    outlines = geometry.encode_regions(instance_ids)
    outlines = {value: outlines[value] for value in outlines if value not in (0, find_void_value(summary))}
    height, width = summary.shape
    if item.mask:
        if (class_values := item.mask.load()).shape != summary.shape:
            return False
        labels = _find_majority_labels(instance_ids, class_values, item.mask)
        shapes = cityscapes.select_objects(
            file, {value: Shape(labels[value], outline=outlines[value]) for value in outlines if value in labels}
        )
        parsed.items.append(
            ImageAnnotation(item.name, file, is_sidecar=True, width=width, height=height, shapes=shapes)
        )
        parsed.interpreted_counts["Instance masks read as objects, with the classes of their class masks"] += 1
        return True
    if (item.height or height, item.width or width) != summary.shape:
        return False
    unmatched_count = _attach_outlines(item.shapes or [], list(outlines.values()))
    parsed.unsupported_counts["instance ids that match no box without an outline"] += unmatched_count
    parsed.interpreted_counts["Instance masks read as the outlines of boxes"] += 1
    return True


def _find_majority_labels(instance_ids: MaskValues, class_values: MaskValues, mask: MaskAnnotation) -> dict[int, str]:
    """Return the class of each instance id, unless that is background or void."""
    pairs, counts = np.unique(instance_ids.astype(np.int64) << 16 | class_values, return_counts=True)
    value_by_id = {pair >> 16: pair & 0xFFFF for pair in pairs[np.argsort(counts)].tolist()}
    classes = {instance_id: ClassInfo(DETECT, mask.legend[value], value) for instance_id, value in value_by_id.items()}
    return {
        instance_id: info.label
        for instance_id, info in classes.items()
        if not is_background(info) and info.label.lower() not in VOID_NAMES
    }


def _attach_outlines(shapes: Sequence[Shape], outlines: list[str]) -> int:
    """Give each of `outlines` to the box that fits it best, and return the number of those that fit none."""
    from scipy.optimize import linear_sum_assignment

    shapes = [shape for shape in shapes if not shape.outline]
    xyxy_lists = (
        [geometry.compute_bounds(geometry.parse_outline(outline)) for outline in outlines],
        [(shape.x1, shape.y1, shape.x2, shape.y2) for shape in shapes],
    )
    xywh_lists = ([[x1, y1, x2 - x1, y2 - y1] for x1, y1, x2, y2 in boxes] for boxes in xyxy_lists)
    iou = np.nan_to_num(coco_mask.iou(*xywh_lists, [0] * len(shapes))).reshape(len(outlines), len(shapes))
    pairs = [pair for pair in zip(*linear_sum_assignment(iou, maximize=True), strict=True) if iou[pair] >= MATCH_IOU]
    for outline_index, shape_index in pairs:
        shapes[shape_index].outline = outlines[outline_index]
    return len(outlines) - len(pairs)
