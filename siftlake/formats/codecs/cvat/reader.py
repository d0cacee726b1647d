"""Reads CVAT XML 1.1, for images and for video."""

import re
from collections import defaultdict
from copy import copy

from siftlake.formats.annotations import geometry
from siftlake.formats.annotations.documents import Document, Element, add_xml_element
from siftlake.formats.annotations.geometry import Rle
from siftlake.formats.annotations.rotation import RotatedBox, set_rotated_box
from siftlake.formats.annotations.schema import (
    NO_OBJECTS,
    NO_TAGS,
    UNKNOWN_CLASS,
    AnnotationProblem,
    ClassInfo,
    ImageAnnotation,
    ParsedAnnotations,
    Shape,
    decode_json,
    encode_json,
)
from siftlake.formats.paths.escaping import normalise_class_name
from siftlake.formats.paths.listing import SPLITS
from siftlake.formats.tables.prediction_scores import parse_score
from siftlake.tasks import DETECT, TAG

SHAPE_TAGS = ("box", "polygon", "ellipse", "mask")
BOX_ATTRIBUTES = ("xtl", "ytl", "xbr", "ybr")
BUILTIN_ATTRIBUTES = ("occluded", "z_order")
# CVAT sets `source` to `file` on everything uploaded, so suggestions are marked with attributes, which it preserves.
SUGGESTED_ATTRIBUTE = "model suggested"
ACCEPTED_ATTRIBUTE = "accepted"
FRAME_NAME_PATTERN = re.compile(r"frame_(\d{6,12})(\.png)?", re.IGNORECASE)


def read_annotations(document: Document) -> None:
    """Append the contents of a CVAT XML file to `document.parsed`."""
    read_xml_tree(document.read_xml(), document.name, document.parsed)


def read_xml_tree(root: Element, file_name: str, parsed: ParsedAnnotations) -> None:
    """Append the images, video frames and classes under the element `root` to `parsed`."""
    if root.tag != "annotations":
        raise ValueError("its root is not <annotations>")
    images = _list_images(root, file_name)
    declared_names = [normalise_class_name(name.text or "") for name in root.iterfind("meta//labels/label/name")]
    has_tags = NO_TAGS in declared_names or any(_has_several_tags(elements) for _, elements in images)
    items = [item for image, elements in images for item in _parse_image(image, elements, parsed, has_tags=has_tags)]
    parsed.items += items
    parsed.label_choices |= {*declared_names, *_list_image_classes(items)}
    if has_tags:
        tag_labels = root.iterfind("meta//labels/label[type='tag']")
        tag_names = (normalise_class_name(label.findtext("name", "")) for label in tag_labels)
        parsed.classes += [ClassInfo(TAG, name) for name in tag_names if name not in ("", NO_OBJECTS, NO_TAGS)]
    parsed.classes += _parse_object_classes(root, items)


def _list_images(root: Element, file_name: str) -> list[tuple[ImageAnnotation, list[Element]]]:
    """Return an unlabelled item for each image or video frame, with the elements that annotate it."""
    videos = {task.findtext("id"): task.findtext("source", "") for task in root.iterfind("meta/project/tasks/task")}
    video = root.findtext("meta/source") or root.findtext("meta/task/source") or next(iter(videos.values()), "")
    is_video = root.findtext("meta/*/mode") == "interpolation" or bool(video)
    images = []
    for element in root.iterfind("image"):
        item = ImageAnnotation(element.attrib["name"], file_name, split=SPLITS.get(element.get("subset", "").lower()))
        item.width, item.height = int(element.get("width", 0)), int(element.get("height", 0))
        if is_video and (frame_match := FRAME_NAME_PATTERN.fullmatch(item.name)):
            item.aliases = (item.name,)
            item.name = videos.get(element.get("task_id"), video)
            item.frame = int(frame_match[1])
        images.append((item, list(element.iterfind("*"))))
    if len(videos) > 1 and root.find("track") is not None:
        raise ValueError("it has tracks of several tasks, whose frames CVAT numbers as one; export each task alone")
    width, height = (int(root.findtext(f"meta//original_size/{tag}") or 0) for tag in ("width", "height"))
    for frame, elements in _group_tracks_by_frame(root).items():
        aliases = (f"frame_{frame:06}",)  # the frame's file name in an export that includes images
        images.append((ImageAnnotation(video, file_name, aliases, frame=frame, width=width, height=height), elements))
    return images


def _group_tracks_by_frame(root: Element) -> dict[int, list[Element]]:
    """Return the shapes on each frame. CVAT's export includes the interpolated ones between key frames."""
    elements_by_frame = defaultdict(list)
    for track in root.iterfind("track"):
        for element in track.iterfind("*[@frame]"):
            if element.get("outside") != "1":
                element.attrib.update({"label": track.attrib["label"], "source": track.get("source", "")})
                add_xml_element(element, "attribute", track.get("id"), name="track_id")
                elements_by_frame[int(element.attrib["frame"])].append(element)
    return elements_by_frame


def _has_several_tags(elements: list[Element]) -> bool:
    """Return whether a person gave the image several classes, or confirmed that it has no tags."""
    names = {element.get("label") for element in elements if element.tag == "tag" and not _is_suggestion(element)}
    return len(names - {NO_OBJECTS}) > 1 or NO_TAGS in names


def _list_image_classes(items: list[ImageAnnotation]) -> set[str]:
    return {name for item in items for name in (item.label, *(item.tags or ())) if name}


def _parse_image(
    item: ImageAnnotation, elements: list[Element], parsed: ParsedAnnotations, *, has_tags: bool
) -> list[ImageAnnotation]:
    """Return an item for the image's class label, or for its tags if the file `has_tags`, and `item` with its shapes.

    An export lists every image, so an image without elements is unlabelled and not empty.
    """
    shape_elements = [element for element in elements if element.tag in SHAPE_TAGS]
    tags = [element for element in elements if element.tag == "tag"]
    parsed.unsupported_counts.update(
        f"{element.tag} shapes" for element in elements if element.tag not in (*SHAPE_TAGS, "tag")
    )
    class_tags = [tag for tag in tags if tag.get("label") != NO_OBJECTS]
    is_confirmed_empty = len(class_tags) < len(tags)
    items = _parse_class_tags(item, class_tags, parsed, has_tags=has_tags)
    if shape_elements or is_confirmed_empty:
        item.shapes = _parse_shapes(shape_elements, item)
        item.is_suggestion = bool(shape_elements) and all(map(_is_suggestion, shape_elements))
        item.is_verified = not shape_elements or any(map(_is_verified, shape_elements))
        items.append(item)
    return items or [item]


def _parse_class_tags(
    image: ImageAnnotation, tags: list[Element], parsed: ParsedAnnotations, *, has_tags: bool
) -> list[ImageAnnotation]:
    """Return a copy of `image` with the classes of `tags`, if there are any. A person's tag overrides suggestions."""
    tags = [tag for tag in tags if not _is_suggestion(tag)] or tags
    labels = {normalise_class_name(tag.attrib["label"]) for tag in tags}
    if len(labels) > 1 and not has_tags:
        parsed.problems.append(AnnotationProblem(image.file, image.name, "it has several suggested classes"))
        return []
    if not labels:
        return []
    item = copy(image)
    if has_tags:
        item.tags = sorted(labels - {"", NO_TAGS})
    else:
        item.label = labels.pop() or None
    item.is_suggestion = _is_suggestion(tags[0])
    item.score = parse_score(encode_json(_get_attributes(tags[0])))
    item.is_verified = _is_verified(tags[0])
    return [item]


def _is_suggestion(element: Element) -> bool:
    """Return whether `element` is a model's prediction that nobody has changed or accepted."""
    if suggested_label := _get_attributes(element).get(SUGGESTED_ATTRIBUTE):
        return bool(suggested_label == element.get("label") and not _is_accepted(element))
    return bool(element.get("source") == "auto")


def _is_verified(element: Element) -> bool:
    """CVAT sets `source` to `manual` on what a person draws, and to `semi-auto` on what a person edits."""
    return element.get("source") in ("manual", "semi-auto") or _is_accepted(element)


def _is_accepted(element: Element) -> bool:
    return _get_attributes(element).get(ACCEPTED_ATTRIBUTE, "").lower() == "true"


def _get_attributes(element: Element) -> dict[str, str]:
    """Return the user-defined attributes, which are child elements."""
    return {attribute.get("name", ""): attribute.text or "" for attribute in element.iterfind("attribute")}


def _parse_shapes(elements: list[Element], item: ImageAnnotation) -> list[Shape]:
    """Polygons with the same class and `group_id` are merged into one object, as in CVAT's own COCO export."""
    shapes = []
    shapes_by_group = dict[tuple[str, str], Shape]()
    for element in elements:
        shape = _parse_shape(element, item)
        group_id = element.get("group_id", "0")
        is_grouped = element.tag == "polygon" and group_id != "0" and not shape.fault
        group_shape = shapes_by_group.setdefault((shape.label, group_id), shape) if is_grouped else shape
        if group_shape is shape:
            shapes.append(shape)
        else:
            group_shape.outline = encode_json(decode_json(group_shape.outline) + decode_json(shape.outline))
    return shapes


def _parse_shape(element: Element, item: ImageAnnotation) -> Shape:
    attributes = {name: element.get(name) for name in BUILTIN_ATTRIBUTES if element.get(name, "0") != "0"}
    attributes = {
        name: value
        for name, value in (attributes | _get_attributes(element)).items()
        if value and name not in (SUGGESTED_ATTRIBUTE, ACCEPTED_ATTRIBUTE)
    }
    if element.get("score") and not _is_verified(element):
        attributes["score"] = element.get("score")
    shape = Shape(normalise_class_name(element.get("label", "")), attributes=encode_json(attributes))
    try:
        _set_geometry(shape, element, item)
    except (ValueError, KeyError, OverflowError):
        shape.fault = f"its {element.tag} has missing or wrong numbers"
    if not shape.label:
        shape.label = UNKNOWN_CLASS
        shape.fault = "it has no class"
    return shape


def _set_geometry(shape: Shape, element: Element, item: ImageAnnotation) -> None:
    degrees = float(element.get("rotation", 0))
    if element.tag == "mask":
        shape.outline = _convert_mask_to_rle(element, item)
    elif element.tag == "polygon":
        shape.outline = encode_json([[float(text) for text in re.split("[,;]", element.attrib["points"])]])
    elif element.tag == "ellipse":
        x, y, radius_x, radius_y = _parse_numbers(element, "cx", "cy", "rx", "ry")
        shape.outline = _encode_rotated_polygon(geometry.create_ellipse(x, y, radius_x, radius_y), degrees, (x, y))
    elif degrees:
        x1, y1, x2, y2 = _parse_numbers(element, *BOX_ATTRIBUTES)
        set_rotated_box(shape, RotatedBox(x1, y1, x2, y2, degrees))
    else:
        shape.x1, shape.y1, shape.x2, shape.y2 = _parse_numbers(element, *BOX_ATTRIBUTES)


def _parse_numbers(element: Element, *attribute_names: str) -> list[float]:
    return [float(element.attrib[name]) for name in attribute_names]


def _convert_mask_to_rle(element: Element, item: ImageAnnotation) -> str:
    """CVAT's runs are row-major and cover the mask's bounding box; COCO's are column-major and cover the image."""
    left, top, width, height = map(int, _parse_numbers(element, "left", "top", "width", "height"))
    runs = Rle((height, width), [int(text) for text in element.attrib["rle"].split(",")]).parse_runs()
    if min(left, top, width, height) < 0 or left + width > item.width or top + height > item.height:
        raise ValueError("the mask extends beyond the image")
    return geometry.encode_patch(
        geometry.decode_runs(runs).reshape(height, width), left, top, (item.width, item.height)
    )


def _encode_rotated_polygon(polygon: list[float], degrees: float, centre: tuple[float, float]) -> str | None:
    return encode_json([[round(coordinate, 4) for coordinate in geometry.rotate_points(polygon, degrees, centre)]])


def _parse_object_classes(root: Element, items: list[ImageAnnotation]) -> list[ClassInfo]:
    """Return the declared labels that objects can have, or none if the file annotates no objects."""
    if all(item.shapes is None for item in items):
        return []
    shape_labels = {shape.label for item in items for shape in item.shapes or ()}
    excluded_names = {"", NO_OBJECTS, NO_TAGS} | (_list_image_classes(items) - shape_labels)
    classes = []
    for label in root.iterfind("meta//labels/label"):
        name = normalise_class_name(label.findtext("name", ""))
        if name not in excluded_names and label.findtext("type", "any") in ("any", "rectangle", *SHAPE_TAGS):
            classes.append(ClassInfo(DETECT, name))
    return classes
