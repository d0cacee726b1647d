"""COCO instances JSON. Ids, outlines and fields that Siftlake does not use are preserved for export."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import batched, count
from pathlib import Path
from typing import Any

import msgspec

from siftlake.formats.annotations import geometry
from siftlake.formats.annotations.documents import MAX_BYTES_BY_SUFFIX, Document, serialise_json, write_file
from siftlake.formats.annotations.fractions import resolve_fractions
from siftlake.formats.annotations.rotation import (
    ROTATION_ATTRIBUTE,
    RotatedBox,
    apply_rotation_attributes,
    set_rotated_box,
)
from siftlake.formats.annotations.schema import (
    ClassInfo,
    ExportSelection,
    ImageAnnotation,
    ParsedAnnotations,
    Shape,
    decode_json,
    encode_json,
    round_coordinate,
)
from siftlake.formats.codecs.coco_panoptic import PanopticAnnotation, read_panoptic_annotations
from siftlake.formats.paths.escaping import disambiguate_class_names
from siftlake.tasks import DETECT

CocoId = int | float | str
JsonObject = dict[str, Any]
CREDIT_KEYS = ("info", "licenses")
IMPORTED_NAME_KEY = "as"  # in a class's `native` fields: the name that the category was imported under
ANNOTATIONS_PER_WRITE = 10_000  # a million outlines as Python lists would take gigabytes
MAX_IMAGE_COUNT = 1_000_000
XYWHA_BOX_MODE = 4  # Detectron2's centre, size and anticlockwise degrees
ROTATED_BOX_LENGTH = 5
UNLISTED_CATEGORY_FAULT = "its category is not listed"


class CocoAnnotation(msgspec.Struct, gc=False):
    image_id: CocoId
    category_id: CocoId | None
    shape: Shape


class CocoFile(msgspec.Struct):
    images: list[JsonObject]
    categories: list[JsonObject] = []
    annotations: list[Any] | None = None  # absent from a list of test images, which are unlabelled and not empty


class CocoImage(msgspec.Struct):
    id: CocoId
    file_name: str = ""
    coco_url: str = ""  # LVIS identifies an image only by this
    width: float | None = None
    height: float | None = None


class CocoCategory(msgspec.Struct):
    id: CocoId
    name: str | int


def read_annotations(document: Document) -> None:
    """Append the images, classes and credits of a COCO file to `document.parsed`."""
    parsed = document.parsed
    content = document.read_json(compact_annotation, MAX_BYTES_BY_SUFFIX[".json"])
    coco_file = msgspec.convert(content, CocoFile)
    classes_by_category = _parse_categories(coco_file.categories)
    items_by_image = _parse_images(coco_file, document.name)
    annotations = coco_file.annotations or []
    if annotations and all(isinstance(annotation, PanopticAnnotation) for annotation in annotations):
        annotated_images = [(items_by_image[normalise_id(entry.image_id)], entry) for entry in annotations]
        read_panoptic_annotations(document, annotated_images, classes_by_category)
    else:
        _add_shapes(annotations, items_by_image, classes_by_category, parsed)
        items = list(items_by_image.values())
        resolve_fractions(items, parsed)
        # Label Studio declares the size of the stored pixels, and shows the image upright.
        is_upright = isinstance(info := content.get("info"), dict) and info.get("contributor") == "Label Studio"
        for item in items:
            item.is_upright = is_upright
            apply_rotation_attributes(item)
        parsed.items += items
        parsed.classes += classes_by_category.values()
    parsed.credits = parsed.credits or encode_json({key: content[key] for key in CREDIT_KEYS if content.get(key)})


def _add_shapes(
    annotations: list[Any],
    items_by_image: dict[str, ImageAnnotation],
    classes_by_category: dict[str, ClassInfo],
    parsed: ParsedAnnotations,
) -> None:
    for annotation in annotations:
        if not isinstance(annotation, CocoAnnotation):
            raise ValueError("an annotation has no `image_id`, or none of `category_id`, `bbox` and `segmentation`")
        item = items_by_image.get(normalise_id(annotation.image_id))
        if item is None or item.shapes is None:
            parsed.unsupported_counts["annotations of images that the file does not list"] += 1
            continue
        shape = annotation.shape
        if class_info := classes_by_category.get(normalise_id(annotation.category_id)):
            shape.label = class_info.label
        else:
            shape.label = str(annotation.category_id)
            shape.fault = UNLISTED_CATEGORY_FAULT
        item.shapes.append(shape)


def normalise_id(coco_id: object) -> str:
    """Return `coco_id` as text. One file may write the same id as 7, 7.0 and "7"."""
    return str(int(coco_id)) if isinstance(coco_id, float) and coco_id.is_integer() else str(coco_id)


def compact_annotation(fields: JsonObject) -> JsonObject | CocoAnnotation | PanopticAnnotation:
    """A JSON object hook. Converting each annotation as soon as it is parsed takes a fraction of the memory."""
    if "segments_info" in fields and "image_id" in fields:
        return msgspec.convert(fields, PanopticAnnotation, strict=False)
    if (
        "image_id" not in fields
        or "file_name" in fields
        or fields.keys().isdisjoint(("category_id", "bbox", "segmentation"))
    ):
        return fields
    image_id = fields.pop("image_id")
    category_id = fields.pop("category_id", None)
    iscrowd = fields.pop("iscrowd", 0) in (1, "1")
    attributes = fields.pop("attributes") if isinstance(fields.get("attributes"), dict) else None
    if fields.get(ROTATION_ATTRIBUTE):
        attributes = {ROTATION_ATTRIBUTE: fields.pop(ROTATION_ATTRIBUTE)} | (attributes or {})
    box_xywh = fields.pop("bbox", None)
    box_xyxy = _convert_to_xyxy(box_xywh) if box_xywh else (math.nan,) * 4
    outline = fields.pop("segmentation", None)
    if outline and isinstance(outline, list) and not isinstance(outline[0], list):
        outline = [outline]
    if outline == [[]]:
        outline = None
    shape = Shape("", *box_xyxy, encode_json(outline), iscrowd, encode_json(attributes))
    if isinstance(box_xywh, list) and len(box_xywh) == ROTATED_BOX_LENGTH:
        _set_five_number_box(shape, box_xywh, fields.pop("bbox_mode", None))
    shape.native = encode_json(fields)
    return CocoAnnotation(image_id, category_id, shape)


def _set_five_number_box(shape: Shape, box: list[Any], box_mode: object) -> None:
    """Tools disagree on the origin and the angle of such a box, so it needs an outline or a `bbox_mode`."""
    if shape.outline:
        shape.x1 = shape.y1 = shape.x2 = shape.y2 = math.nan
    elif box_mode == XYWHA_BOX_MODE:
        x, y, width, height, degrees = msgspec.convert(box, list[float])
        set_rotated_box(shape, RotatedBox.from_centre(x, y, width, height, -degrees))
    else:
        shape.fault = "its bbox has a fifth number, and no `bbox_mode` or `segmentation` defines the rotation"


def _convert_to_xyxy(box_xywh: Any) -> tuple[float, float, float, float]:
    """A malformed box becomes infinite, and is flagged later."""
    try:
        x, y, width, height = map(float, box_xywh)
    except (TypeError, ValueError, OverflowError):
        return (math.inf,) * 4
    return x, y, x + width, y + height


def _parse_images(coco_file: CocoFile, file_name: str) -> dict[str, ImageAnnotation]:
    """Return an item without shapes for each image, by its normalised id."""
    if len(coco_file.images) > MAX_IMAGE_COUNT:
        raise ValueError(f"it lists more than the limit of {MAX_IMAGE_COUNT:,} images; split it")
    items_by_image = {}
    for fields in coco_file.images:
        image = msgspec.convert(fields, CocoImage, strict=False)
        if normalise_id(image.id) in items_by_image:
            raise ValueError(f"two images have the id {image.id!r}")
        items_by_image[normalise_id(image.id)] = ImageAnnotation(
            image.file_name or "/".join(image.coco_url.split("/")[-2:]),
            file_name,
            width=int(image.width or 0),
            height=int(image.height or 0),
            shapes=None if coco_file.annotations is None else [],
            native=encode_json({key: fields[key] for key in fields if key not in ("file_name", "width", "height")}),
        )
    return items_by_image


def _parse_categories(category_objects: list[JsonObject]) -> dict[str, ClassInfo]:
    """Return the class of each normalised category id, in the file's order."""
    categories = [msgspec.convert(fields, CocoCategory) for fields in category_objects]
    category_ids = [category.id for category in categories]
    labels = disambiguate_class_names([str(category.name) for category in categories], category_ids)
    classes_by_category = {
        normalise_id(category_id): ClassInfo(DETECT, label, native=encode_json(fields | {IMPORTED_NAME_KEY: label}))
        for category_id, label, fields in zip(category_ids, labels, category_objects, strict=True)
    }
    if len(classes_by_category) < len(categories):
        raise ValueError("two categories have the same id")
    return classes_by_category


def get_image_path(item: ImageAnnotation) -> str:
    return f"images/{item.split or 'default'}/{item.name}"


def write_annotations(selection: ExportSelection, output_directory: Path) -> None:
    """Write `annotations/instances_<split>.json` for each split."""
    classes = selection.get_classes(DETECT)
    category_ids = dict(zip(selection.get_class_names(DETECT), _assign_ids(classes), strict=True))
    header = {"info": {}, "licenses": []} | decode_json(selection.credits)
    header["categories"] = [_build_category(info) | {"id": category_ids[info.label]} for info in classes]
    items_by_split = defaultdict(list)
    for item in selection.items:
        items_by_split[item.split or "default"].append(item)
    for split, items in items_by_split.items():
        _write_split(output_directory / "annotations" / f"instances_{split}.json", header, items, category_ids)


def _write_split(path: Path, header: JsonObject, items: list[ImageAnnotation], category_ids: dict[str, CocoId]) -> None:
    items_with_ids = list(zip(items, _assign_ids(items), strict=True))
    annotation_ids = iter(_assign_ids([shape for item in items for shape in item.shapes or ()]))
    annotations = (
        _build_annotation(shape)
        | {"id": next(annotation_ids), "image_id": image_id, "category_id": category_ids[shape.label]}
        for item, image_id in items_with_ids
        for shape in item.shapes or ()
    )
    images = [_build_image(item) | {"id": image_id} for item, image_id in items_with_ids]
    write_file(path, serialise_json(header | {"images": images}).removesuffix(b"}"))
    with path.open("ab") as file:
        file.write(b',"annotations":[')
        for batch_index, batch in enumerate(batched(annotations, ANNOTATIONS_PER_WRITE)):
            separator = b"," if batch_index else b""
            file.write(separator + serialise_json(batch)[1:-1])
        file.write(b"]}")


def _build_image(item: ImageAnnotation) -> JsonObject:
    fields: JsonObject = decode_json(item.native)
    file_name = item.name.split("/", 2)[2]  # without `images/<split>/`
    return fields | {"file_name": file_name, "width": item.width, "height": item.height}


def _build_category(class_info: ClassInfo) -> JsonObject:
    """A name that the import changed to distinguish two categories is restored, unless a class map has replaced it."""
    fields: JsonObject = decode_json(class_info.native)
    imported_name = fields.pop(IMPORTED_NAME_KEY, None)
    return fields if imported_name == class_info.label else fields | {"name": class_info.label}


def _build_annotation(shape: Shape) -> JsonObject:
    x, y, width, height = map(round_coordinate, (shape.x1, shape.y1, shape.x2 - shape.x1, shape.y2 - shape.y1))
    fields: JsonObject = decode_json(shape.native) | {"bbox": [x, y, width, height]}
    if "area" not in fields:
        area = geometry.compute_area(geometry.parse_outline(shape.outline)) if shape.outline else width * height
        fields["area"] = round_coordinate(area)
    outline = decode_json(shape.outline) or []
    if isinstance(outline, list):  # pycocotools raises an error for a polygon of one or two vertices
        outline = geometry.filter_valid_polygons(outline)
    fields |= {"segmentation": outline, "iscrowd": int(shape.iscrowd)}
    if shape.attributes:
        fields["attributes"] = decode_json(shape.attributes)
    return fields


def _assign_ids(entries: Sequence[ClassInfo | ImageAnnotation | Shape]) -> list[CocoId]:
    """Each entry keeps its imported id unless an earlier entry has it. The others get the lowest unused ids."""
    imported_ids = [decode_json(entry.native).get("id") for entry in entries]
    first_indices: dict[str, int] = {}
    for index, coco_id in enumerate(imported_ids):
        if isinstance(coco_id, CocoId):
            first_indices.setdefault(normalise_id(coco_id), index)
    preserved_indices = set(first_indices.values())
    unused_ids = (coco_id for coco_id in count(1) if str(coco_id) not in first_indices)
    return [coco_id if index in preserved_indices else next(unused_ids) for index, coco_id in enumerate(imported_ids)]
