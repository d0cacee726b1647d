"""Reads the annotations of COCO panoptic, whose segments are the colours of a PNG file for each image."""

import glob
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct

from siftlake.errors import InvalidImageError
from siftlake.formats.annotations import geometry
from siftlake.formats.annotations.documents import Document
from siftlake.formats.annotations.mask_conversion import VOID_VALUE, assign_pixel_values
from siftlake.formats.annotations.schema import VOID, ClassInfo, ImageAnnotation, MaskAnnotation, Shape, decode_json
from siftlake.media.files import read_and_hash_file
from siftlake.media.mask import MAX_MASK_VALUE, MaskValues, decode_mask, find_distinct_values, remap_values
from siftlake.tasks import SEGMENT


class Segment(Struct, gc=False):
    id: int  # red + 256 * green + 65,536 * blue
    category_id: int | str
    iscrowd: int | bool = 0


class PanopticAnnotation(Struct):
    image_id: int | float | str
    file_name: str
    segments_info: list[Segment]


def read_panoptic_annotations(
    document: Document,
    annotated_images: Sequence[tuple[ImageAnnotation, PanopticAnnotation]],
    categories: Mapping[str, ClassInfo],
) -> None:
    """Append to `document.parsed` each image's mask of all classes, and its objects of the classes that are things.

    `categories` maps each category id, as text, to its class of objects.
    """
    parsed = document.parsed
    mask_classes = [ClassInfo(SEGMENT, VOID, VOID_VALUE), *map(_convert_to_mask_class, categories.values())]
    pixel_values = assign_pixel_values(mask_classes)
    legend = {value: label for label, value in pixel_values.items()}
    things = {key: info for key, info in categories.items() if decode_json(info.native).get("isthing", 1)}
    directory = _find_png_directory(document, [annotation for _, annotation in annotated_images])
    for image, annotation in annotated_images:
        path = directory / Path(annotation.file_name).name
        parsed.consumed_uris.add(str(path))
        try:
            content, content_hash = read_and_hash_file(str(path))
            segment_ids = _decode_segment_ids(content)
            labels_by_id = _map_segment_labels(segment_ids, annotation, categories)
        except InvalidImageError as error:
            parsed.unreadable_files[str(path)] = str(error)
            continue
        parsed.digest.update(content_hash.encode())
        value_mapping = {segment_id: pixel_values[label] for segment_id, label in labels_by_id.items()}
        mask = MaskAnnotation(partial(_load_mask, path, value_mapping), legend)
        parsed.items.append(msgspec.structs.replace(image, shapes=None, native=None, mask=mask))
        if things:
            parsed.items.append(msgspec.structs.replace(image, shapes=_extract_things(segment_ids, annotation, things)))
    parsed.classes += things.values()
    parsed.classes += [ClassInfo(SEGMENT, label, value) for label, value in pixel_values.items()]


def _convert_to_mask_class(info: ClassInfo) -> ClassInfo:
    category_id = decode_json(info.native)["id"]
    is_pixel_value = isinstance(category_id, int) and 0 <= category_id <= MAX_MASK_VALUE
    return ClassInfo(SEGMENT, info.label, category_id if is_pixel_value else None)


def _find_png_directory(document: Document, annotations: list[PanopticAnnotation]) -> Path:
    """Return the directory that is named after the JSON file, or else one whose PNG has the expected segments."""
    if (conventional_directory := document.path.with_suffix("")).is_dir():
        return conventional_directory
    if annotation := next((annotation for annotation in annotations if annotation.segments_info), None):
        for path in document.root.rglob(glob.escape(Path(annotation.file_name).name)):
            if _has_segments(path, annotation):
                return path.parent
    raise ValueError(f"it is COCO panoptic, and its PNG files are not in {conventional_directory.name}/ beside it")


def _has_segments(path: Path, annotation: PanopticAnnotation) -> bool:
    try:
        segment_ids = find_distinct_values(_decode_segment_ids(read_and_hash_file(str(path))[0]))
    except InvalidImageError:
        return False
    return set(segment_ids) - {0} == {segment.id for segment in annotation.segments_info} - {0}


def _decode_segment_ids(content: bytes) -> MaskValues:
    mask = decode_mask(content)
    if not (mask.is_rgb or mask.palette):
        return mask.values
    colours = mask.values if mask.is_rgb else np.array(mask.palette, np.uint32)[mask.values]
    segment_ids = colours.view(np.uint32).byteswap()
    segment_ids >>= 8
    return segment_ids


def _map_segment_labels(
    segment_ids: MaskValues, annotation: PanopticAnnotation, categories: Mapping[str, ClassInfo]
) -> dict[int, str]:
    labels_by_id = {0: VOID}
    for segment in annotation.segments_info:
        if str(segment.category_id) not in categories:
            raise InvalidImageError(f"its segment {segment.id} has the unlisted category {segment.category_id!r}")
        labels_by_id[segment.id] = categories[str(segment.category_id)].label
    used_ids = find_distinct_values(segment_ids)
    if unlisted_ids := set(used_ids) - labels_by_id.keys():
        raise InvalidImageError(f"it has the segment id {min(unlisted_ids)}, which `segments_info` does not list")
    return {segment_id: labels_by_id[segment_id] for segment_id in used_ids}


def _extract_things(
    segment_ids: MaskValues, annotation: PanopticAnnotation, things: Mapping[str, ClassInfo]
) -> list[Shape]:
    outlines = geometry.encode_regions(segment_ids)
    return [
        Shape(things[str(segment.category_id)].label, outline=outlines[segment.id], iscrowd=bool(segment.iscrowd))
        for segment in annotation.segments_info
        if str(segment.category_id) in things and segment.id in outlines
    ]


def _load_mask(path: Path, value_mapping: dict[int, int]) -> MaskValues:
    return remap_values(_decode_segment_ids(read_and_hash_file(str(path))[0]), value_mapping)
