"""Pascal VOC: an XML file for each image. Coordinates are read and written unchanged, without an offset of one."""

import math
import re
from collections import defaultdict
from pathlib import Path, PurePosixPath

from siftlake.formats.annotations.documents import Document, Element, add_xml_element, serialise_xml, write_file
from siftlake.formats.annotations.fractions import resolve_fractions
from siftlake.formats.annotations.geometry import MIN_POLYGON_COORDINATES, flatten_points, parse_outline
from siftlake.formats.annotations.rotation import (
    RotatedBox,
    apply_rotation_attributes,
    find_rotated_box,
    set_rotated_box,
)
from siftlake.formats.annotations.schema import (
    UNKNOWN_CLASS,
    ExportSelection,
    ImageAnnotation,
    Shape,
    decode_json,
    encode_json,
    round_coordinate,
)
from siftlake.formats.paths.escaping import normalise_class_name
from siftlake.formats.tables.prediction_scores import is_score_name
from siftlake.tasks import DETECT

FLAG_DEFAULTS = {"pose": "Unspecified", "truncated": "0", "difficult": "0", "occluded": "0"}
BOX_TAGS = ("xmin", "ymin", "xmax", "ymax")
STANDARD_TAGS = {"name", "bndbox", *FLAG_DEFAULTS, *BOX_TAGS}
ROTATED_BOX_TAGS = ("cx", "cy", "w", "h", "angle")  # of roLabelImg's `robndbox`; the angle is in clockwise radians
OUTLINE_TAGS = ("polygon", "robndbox", "rotated_bndbox", "bndbox")  # the elements that may list vertices
JPEG_SUFFIX_PATTERN = re.compile(r"(?i)\.(jpe?g|jpe|jfif)$")
VERTEX_TAG_PATTERN = re.compile(r"[xy](\d*|_(left|right)_(top|bottom))")


def read_annotations(document: Document) -> None:
    """Append the image of a Pascal VOC file to `document.parsed`.

    The image is identified by the file's own name. The `filename` element is often stale, so it is only an alias.
    """
    root = document.read_xml()
    if root.tag != "annotation":
        raise ValueError("its root is not <annotation>")
    item = ImageAnnotation(document.name[: -len(".xml")], document.name, is_sidecar=True)
    if file_name := root.findtext("filename", "").strip():
        item.aliases = (file_name,)
    width = _parse_number(root.findtext("size/width"))
    height = _parse_number(root.findtext("size/height"))
    if math.isfinite(width + height):
        item.width, item.height = int(width), int(height)
    item.shapes = [_parse_object(element) for element in root.iterfind("object")]
    resolve_fractions([item], document.parsed)
    apply_rotation_attributes(item)
    document.parsed.unsupported_counts["parts of objects"] += len(root.findall("object/part"))
    document.parsed.items.append(item)


def _parse_number(text: str | None) -> float:
    try:
        return float((text or "").replace(",", "."))
    except ValueError:
        return math.nan


def _parse_object(element: Element) -> Shape:
    x1, y1, x2, y2 = (_parse_number(element.findtext(f"bndbox/{tag}")) for tag in BOX_TAGS)
    attributes = encode_json(_parse_attributes(element))
    outline = _parse_outline(element)
    label = normalise_class_name(element.findtext("name", ""))
    fault = None if label else "it has no class"
    shape = Shape(label or UNKNOWN_CLASS, x1, y1, x2, y2, outline, attributes=attributes, fault=fault)
    if not outline and list(element.iterchildren("robndbox")):
        x, y, width, height, radians = (_parse_number(element.findtext(f"robndbox/{tag}")) for tag in ROTATED_BOX_TAGS)
        set_rotated_box(shape, RotatedBox.from_centre(x, y, width, height, math.degrees(radians)))
    return shape


def _parse_outline(element: Element) -> str | None:
    """Return the polygon of an object's vertices, which have tags such as `x`, `x1` or `x_left_top`."""
    for container in element.iterchildren(*OUTLINE_TAGS):
        if container.tag == "bndbox" and len(container) < MIN_POLYGON_COORDINATES:
            continue
        vertices = [child for child in container.iterfind(".//*") if VERTEX_TAG_PATTERN.fullmatch(child.tag)]
        xs, ys = ([_parse_number(child.text) for child in vertices if child.tag[0] == axis] for axis in "xy")
        if len(xs) == len(ys) and len(vertices) >= MIN_POLYGON_COORDINATES:
            return encode_json([flatten_points(zip(xs, ys, strict=True))])
    return None


def _parse_attributes(element: Element) -> dict[str, str]:
    """Return an object's non-default flags, its CVAT attributes and its confidence scores."""
    attributes = {}
    texts = {child.tag: child.text or "" for child in reversed(element)}  # the first of each tag
    for name, default in FLAG_DEFAULTS.items():
        value = texts.get(name, "").strip()
        if value not in ("", default):
            attributes[name] = value
    for attribute in element.iterfind("attributes/attribute"):
        attributes[attribute.findtext("name", "")] = attribute.findtext("value", "")
    for child in (*element.iterfind("*"), *element.iterfind("bndbox/*")):
        if child.tag not in STANDARD_TAGS and child.text and is_score_name(child.tag):
            attributes[child.tag] = child.text.strip()
    return attributes | {name: value for name, value in element.attrib.items() if is_score_name(name)}


def get_image_path(item: ImageAnnotation) -> str:
    """VOC readers append `.jpg` to an image's id."""
    return "JPEGImages/" + JPEG_SUFFIX_PATTERN.sub(".jpg", item.name)


def write_annotations(selection: ExportSelection, output_directory: Path) -> None:
    """Write an XML file for each image, an image list for each split, and the class lists."""
    lines_by_split = defaultdict(list)
    for item in selection.items:
        image_path = PurePosixPath(item.name.removeprefix("JPEGImages/"))
        content = serialise_xml(_build_annotation(item, image_path))
        write_file(output_directory / "Annotations" / image_path.with_suffix(".xml"), content)
        lines_by_split[item.split or "default"].append(f"{image_path.with_suffix('')}\n")
    if trainval_lines := lines_by_split.get("train", []) + lines_by_split.get("val", []):
        lines_by_split["trainval"] = trainval_lines  # the default list of Detectron2's and MMDetection's VOC readers
    for split, lines in lines_by_split.items():
        write_file(output_directory / "ImageSets" / "Main" / f"{split}.txt", "".join(lines))
    class_names = selection.get_class_names(DETECT)
    write_file(output_directory / "classes.txt", "".join(f"{name}\n" for name in class_names))  # for labelImg
    write_file(output_directory / "labelmap.txt", "".join(f"{name}:::\n" for name in class_names))  # for CVAT


def _build_annotation(item: ImageAnnotation, image_path: PurePosixPath) -> Element:
    root = add_xml_element(None, "annotation")
    add_xml_element(root, "folder", "JPEGImages")
    add_xml_element(root, "filename", str(image_path))
    size = add_xml_element(root, "size")
    for tag, value in (("width", item.width), ("height", item.height), ("depth", 3)):
        add_xml_element(size, tag, value)
    add_xml_element(root, "segmented", 0)
    for shape in item.shapes or ():
        _add_object(root, shape)
    return root


def _add_rotated_box(element: Element, box: RotatedBox) -> None:
    """Readers that do not know `robndbox` use the bounds in `bndbox`."""
    add_xml_element(element, "type", "robndbox")
    container = add_xml_element(element, "robndbox")
    x1, y1, x2, y2, degrees = box
    values = (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1, math.radians(degrees)
    for tag, value in zip(ROTATED_BOX_TAGS, values, strict=True):
        add_xml_element(container, tag, round_coordinate(value))


def _add_object(root: Element, shape: Shape) -> None:
    element = add_xml_element(root, "object")
    attributes = decode_json(shape.attributes)
    add_xml_element(element, "name", shape.label)
    for name, default in FLAG_DEFAULTS.items():
        value = attributes.pop(name, default)
        add_xml_element(element, name, int(value) if isinstance(value, bool) else value)
    box = add_xml_element(element, "bndbox")
    for tag, coordinate in zip(BOX_TAGS, (shape.x1, shape.y1, shape.x2, shape.y2), strict=True):
        add_xml_element(box, tag, round_coordinate(coordinate))
    if rotated_box := find_rotated_box(parse_outline(shape.outline or "[]")):
        _add_rotated_box(element, rotated_box)
    if attributes:
        attribute_list = add_xml_element(element, "attributes")
        for name, value in attributes.items():
            attribute = add_xml_element(attribute_list, "attribute")
            add_xml_element(attribute, "name", name)
            add_xml_element(attribute, "value", value)
