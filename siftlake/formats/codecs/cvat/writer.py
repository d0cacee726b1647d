"""Writes a CVAT task: its label definitions, and the annotations and suggestions to upload."""

from pathlib import Path
from typing import Any

from siftlake.formats.annotations import geometry
from siftlake.formats.annotations.documents import Element, add_xml_element, serialise_json, serialise_xml, write_file
from siftlake.formats.annotations.geometry import Rle
from siftlake.formats.annotations.rotation import find_rotated_box
from siftlake.formats.annotations.schema import (
    NO_OBJECTS,
    NO_TAGS,
    ExportSelection,
    ImageAnnotation,
    Shape,
    decode_json,
    round_coordinate,
)
from siftlake.formats.codecs.cvat.reader import (
    ACCEPTED_ATTRIBUTE,
    BOX_ATTRIBUTES,
    BUILTIN_ATTRIBUTES,
    SUGGESTED_ATTRIBUTE,
)
from siftlake.tasks import CLASSIFY, DETECT, TAG, TASK_SPECS

type LabelDefinition = dict[str, Any]


def write_task(selection: ExportSelection, output_directory: Path) -> None:
    """Write annotations.xml and labels.json."""
    label_definitions = _build_label_definitions(selection)
    subsets_by_split = {item.split: item.split or "default" for item in selection.items}
    has_splits = any(subsets_by_split)
    root = add_xml_element(None, "annotations")
    add_xml_element(root, "version", "1.1")
    meta = add_xml_element(root, "meta")
    container = add_xml_element(meta, "project" if has_splits else "task")  # only a project can have several subsets
    add_xml_element(container, "size", len(selection.items))
    add_xml_element(container, "mode", "annotation")
    for subset in subsets_by_split.values():
        add_xml_element(container, "subset", subset)
    _add_label_definitions(container, label_definitions)
    for index, item in enumerate(selection.items):
        _add_image(root, index, item, subsets_by_split[item.split] if has_splits else None)
    write_file(output_directory / "annotations.xml", serialise_xml(root))
    write_file(output_directory / "labels.json", serialise_json(label_definitions))


def _build_label_definitions(selection: ExportSelection) -> list[LabelDefinition]:
    """Return the JSON for the Raw tab of CVAT's label editor. CVAT drops attributes that a label does not declare."""
    object_classes = selection.get_class_names(DETECT)
    tag_names = [*selection.get_class_names(TAG), NO_TAGS] if TAG in selection.tasks else []
    # The inner dicts are ordered sets.
    attribute_names = {
        label: dict[str, None]() for label in (*object_classes, *selection.get_class_names(CLASSIFY), *tag_names)
    }
    for item in selection.items:
        for shape in item.shapes or ():
            custom_names = (name for name in decode_json(shape.attributes) if name not in BUILTIN_ATTRIBUTES)
            attribute_names[shape.label] |= dict.fromkeys(custom_names)
        for suggestion in filter(None, [item.suggestion, *item.suggested_tags]):
            attribute_names[suggestion.label] |= dict.fromkeys((SUGGESTED_ATTRIBUTE, ACCEPTED_ATTRIBUTE))
    if any(TASK_SPECS[task].is_spatial for task in selection.tasks):
        attribute_names[NO_OBJECTS] = {}
    return [
        {
            "name": label,
            "type": "any" if label in object_classes else "tag",
            "attributes": list(map(_build_attribute_definition, names)),
        }
        for label, names in attribute_names.items()
    ]


def _build_attribute_definition(name: str) -> dict[str, Any]:
    input_type, default = ("checkbox", "false") if name == ACCEPTED_ATTRIBUTE else ("text", "")
    return {"name": name, "mutable": False, "input_type": input_type, "default_value": default, "values": [default]}


def _add_label_definitions(parent: Element, definitions: list[LabelDefinition]) -> None:
    label_list = add_xml_element(parent, "labels")
    for definition in definitions:
        label = add_xml_element(label_list, "label")
        add_xml_element(label, "name", definition["name"])
        add_xml_element(label, "type", definition["type"])
        attribute_list = add_xml_element(label, "attributes")
        for attribute_definition in definition["attributes"]:
            attribute = add_xml_element(attribute_list, "attribute")
            for key, value in (attribute_definition | {"values": attribute_definition["default_value"]}).items():
                add_xml_element(attribute, key, value)


def _add_image(root: Element, index: int, item: ImageAnnotation, subset: str | None) -> None:
    name = item.name.removeprefix("images/")
    image = add_xml_element(root, "image", id=index, name=name, subset=subset, width=item.width, height=item.height)
    if item.label:
        add_xml_element(image, "tag", label=item.label, source="manual")
    for tag_name in [] if item.tags is None else item.tags or [NO_TAGS]:
        add_xml_element(image, "tag", label=tag_name, source="manual")
    if item.shapes == []:
        add_xml_element(image, "tag", label=NO_OBJECTS, source="manual")
    for suggestion in filter(None, [item.suggestion, *item.suggested_tags]):
        tag = add_xml_element(image, "tag", label=suggestion.label, source="auto")
        add_xml_element(tag, "attribute", suggestion.label, name=SUGGESTED_ATTRIBUTE)
        add_xml_element(tag, "attribute", "false", name=ACCEPTED_ATTRIBUTE)
    for group_id, shape in enumerate(item.shapes or (), 1):
        _add_shape(image, shape, group_id, item)


def _add_shape(image: Element, shape: Shape, group_id: int, item: ImageAnnotation) -> None:
    attributes = decode_json(shape.attributes)
    is_occluded = attributes.pop("occluded", 0) in ("1", 1, "true")
    z_order = str(attributes.pop("z_order", 0))
    for tag, coordinates in _encode_geometry(shape, group_id, item):
        element = add_xml_element(
            image, tag, label=shape.label, source="manual", occluded=int(is_occluded), z_order=z_order, **coordinates
        )
        for name, value in attributes.items():
            add_xml_element(element, "attribute", value, name=name)


def _encode_geometry(shape: Shape, group_id: int, item: ImageAnnotation) -> list[tuple[str, dict[str, object]]]:
    """Return the XML tag and the coordinate attributes of each element of `shape`. Several polygons form a group."""
    outline = geometry.parse_outline(shape.outline or "[]")
    if rotated_box := find_rotated_box(outline):
        return [("box", dict(zip((*BOX_ATTRIBUTES, "rotation"), rotated_box, strict=True)))]
    if isinstance(outline, Rle):
        left, top, right, bottom = map(int, geometry.compute_bounds(outline))
        if right > left:
            cropped_pixels = geometry.rasterise_outline(outline, item.width, item.height)[top:bottom, left:right]
            rle = ", ".join(map(str, geometry.encode_runs(cropped_pixels)))
            return [("mask", {"rle": rle, "left": left, "top": top, "width": right - left, "height": bottom - top})]
    elif polygons := geometry.filter_valid_polygons(outline):
        return [
            ("polygon", {"points": _format_points(polygon), "group_id": group_id if len(polygons) > 1 else None})
            for polygon in polygons
        ]
    coordinates = map(round_coordinate, (shape.x1, shape.y1, shape.x2, shape.y2))
    return [("box", dict(zip(BOX_ATTRIBUTES, coordinates, strict=True)))]


def _format_points(polygon: list[float]) -> str:
    return ";".join(f"{round_coordinate(x)},{round_coordinate(y)}" for x, y in geometry.iterate_points(polygon))
