"""Writes a Label Studio project: its labelling interface and its tasks."""

from pathlib import Path
from typing import Any
from urllib.parse import quote

from siftlake.formats.annotations import geometry
from siftlake.formats.annotations.documents import Element, add_xml_element, serialise_json, serialise_xml, write_file
from siftlake.formats.annotations.geometry import Rle
from siftlake.formats.annotations.rotation import find_rotated_box
from siftlake.formats.annotations.schema import NO_OBJECTS, NO_TAGS, ExportSelection, ImageAnnotation, Shape
from siftlake.formats.codecs.label_studio import brush_rle
from siftlake.formats.codecs.label_studio.reader import (
    EXPORTED_ID_PREFIX,
    NEW_CLASS_CONTROL,
    NEW_TAG_CONTROL,
    NO_OBJECTS_CONTROL,
    TAG_CONTROL,
)
from siftlake.tasks import CLASSIFY, DETECT, SEGMENT, TAG

type JsonObject = dict[str, Any]

# A region type -> the XML tag of the control that draws it.
REGION_CONTROL_TAGS = {
    "rectanglelabels": "RectangleLabels",
    "polygonlabels": "PolygonLabels",
    "brushlabels": "BrushLabels",
}
DEFAULT_REGION_TYPES = {DETECT: "rectanglelabels", SEGMENT: "brushlabels"}
MIN_DROPDOWN_CLASS_COUNT = 20  # fewer classes are shown as radio buttons


def write_project(selection: ExportSelection, output_directory: Path) -> None:
    """Write tasks.json and config.xml."""
    tasks = [_build_task(item, selection) for item in selection.items]
    annotations = (annotation for task in tasks for annotation in task.get("annotations", ()))
    used_types = {result["type"] for annotation in annotations for result in annotation["result"]}
    used_types |= {region_type for task, region_type in DEFAULT_REGION_TYPES.items() if task in selection.tasks}
    region_types = [region_type for region_type in REGION_CONTROL_TAGS if region_type in used_types]
    write_file(output_directory / "tasks.json", serialise_json(tasks))
    write_file(output_directory / "config.xml", serialise_xml(_build_interface(selection, region_types)))


def _build_interface(selection: ExportSelection, region_types: list[str]) -> Element:
    view = add_xml_element(None, "View")
    add_xml_element(view, "Image", name="image", value="$image", zoom="true", zoomControl="true")
    if CLASSIFY in selection.tasks:
        _add_class_controls(view, selection.get_class_names(CLASSIFY))
    if TAG in selection.tasks:
        _add_tag_controls(view, selection.get_class_names(TAG))
    for region_type in region_types:
        control = add_xml_element(view, REGION_CONTROL_TAGS[region_type], name=region_type, toName="image")
        for class_name in selection.get_class_names(DETECT):
            add_xml_element(control, "Label", value=class_name)
    if region_types:
        control = add_xml_element(view, "Choices", name=NO_OBJECTS_CONTROL, toName="image")
        add_xml_element(control, "Choice", value=NO_OBJECTS)
    return view


def _add_class_controls(view: Element, class_names: list[str]) -> None:
    if class_names:
        layout = "select" if len(class_names) >= MIN_DROPDOWN_CLASS_COUNT else "inline"
        control = add_xml_element(view, "Choices", name="label", toName="image", choice="single-radio", layout=layout)
        for class_name in class_names:
            add_xml_element(control, "Choice", value=class_name)
    hint = "Or type a new class"
    add_xml_element(
        view, "TextArea", name=NEW_CLASS_CONTROL, toName="image", placeholder=hint, rows=1, maxSubmissions=1
    )


def _add_tag_controls(view: Element, tag_names: list[str]) -> None:
    layout = "select" if len(tag_names) >= MIN_DROPDOWN_CLASS_COUNT else "inline"
    control = add_xml_element(view, "Choices", name=TAG_CONTROL, toName="image", choice="multiple", layout=layout)
    for tag_name in (*tag_names, NO_TAGS):
        add_xml_element(control, "Choice", value=tag_name)
    add_xml_element(view, "TextArea", name=NEW_TAG_CONTROL, toName="image", placeholder="Or type a new tag", rows=1)


def _build_task(item: ImageAnnotation, selection: ExportSelection) -> JsonObject:
    data = {"image": f"/data/local-files/?d={quote(item.name)}", "sample_id": item.sample_id, "split": item.split}
    task: JsonObject = {"data": {key: value for key, value in data.items() if value}}
    results = [_build_choice("label", item.label)] if item.label else []
    if item.tags is not None:
        results.append(_build_choice(TAG_CONTROL, *item.tags or [NO_TAGS]))
    if item.shapes is not None:
        regions = [_build_region(shape, item, selection) for shape in item.shapes]
        results += regions or [_build_choice(NO_OBJECTS_CONTROL, NO_OBJECTS)]
    if results:
        results = [result | {"id": f"{EXPORTED_ID_PREFIX}{index}"} for index, result in enumerate(results)]
        task["annotations"] = [{"result": results, "ground_truth": False}]  # Label Studio's default is true
    suggestions_by_control = {"label": [item.suggestion] if item.suggestion else [], TAG_CONTROL: item.suggested_tags}
    predictions = [
        {
            "model_version": suggestions[0].model,
            "score": round(min(suggestion.confidence for suggestion in suggestions), 4),
            "result": [_build_choice(control_name, *(suggestion.label for suggestion in suggestions))],
        }
        for control_name, suggestions in suggestions_by_control.items()
        if suggestions
    ]
    return task | ({"predictions": predictions} if predictions else {})


def _build_choice(control_name: str, *labels: str) -> JsonObject:
    return {"from_name": control_name, "to_name": "image", "type": "choices", "value": {"choices": list(labels)}}


def _build_region(shape: Shape, item: ImageAnnotation, selection: ExportSelection) -> JsonObject:
    region_type, value = _encode_geometry(shape, item, selection)
    return {
        "from_name": region_type,
        "to_name": "image",
        "type": region_type,
        "value": value | {region_type: [shape.label]},
        "original_width": item.width,
        "original_height": item.height,
        "image_rotation": 0,
    }


def _encode_geometry(shape: Shape, item: ImageAnnotation, selection: ExportSelection) -> tuple[str, JsonObject]:
    """Return the region type and its value: a brush mask for RLE or several polygons, else a polygon or a box."""

    def convert_to_percentages(x: float, y: float) -> list[float]:
        return [100 * x / item.width, 100 * y / item.height]

    outline = geometry.parse_outline(shape.outline or "[]")
    polygons = [] if isinstance(outline, Rle) else geometry.filter_valid_polygons(outline)
    if isinstance(outline, Rle) or len(polygons) > 1:
        selection.lost["outlines in several parts were written as brush strokes"] += bool(polygons)
        pixels = geometry.rasterise_outline(outline, item.width, item.height)
        return "brushlabels", {"format": "rle", "rle": brush_rle.encode_brush(pixels)}
    if box := find_rotated_box(outline):
        left, top = convert_to_percentages(*polygons[0][:2])  # the corner about which Label Studio rotates
        width, height = convert_to_percentages(box.x2 - box.x1, box.y2 - box.y1)
        return "rectanglelabels", {"x": left, "y": top, "width": width, "height": height, "rotation": box.degrees}
    if polygons:
        points = [convert_to_percentages(x, y) for x, y in geometry.iterate_points(polygons[0])]
        return "polygonlabels", {"points": points, "closed": True}
    left, top = convert_to_percentages(shape.x1, shape.y1)
    width, height = convert_to_percentages(shape.x2 - shape.x1, shape.y2 - shape.y1)
    return "rectanglelabels", {"x": left, "y": top, "width": width, "height": height, "rotation": 0}
