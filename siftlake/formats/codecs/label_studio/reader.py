"""Reads Label Studio's JSON export. Its `predictions` and `drafts` are not submitted labels, and are not imported."""

import math
import re
from collections import defaultdict
from copy import copy
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import msgspec
from msgspec import Struct

from siftlake.formats.annotations import geometry
from siftlake.formats.annotations.documents import Document
from siftlake.formats.annotations.rotation import RotatedBox, set_rotated_box
from siftlake.formats.annotations.schema import (
    NO_TAGS,
    UNKNOWN_CLASS,
    AnnotationProblem,
    ImageAnnotation,
    ParsedAnnotations,
    Shape,
    encode_json,
)
from siftlake.formats.codecs.label_studio import brush_rle
from siftlake.formats.paths.escaping import normalise_class_name
from siftlake.formats.paths.listing import SPLITS, is_image_name

# Names in the projects that Siftlake writes.
NEW_CLASS_CONTROL = "new_class"
NO_OBJECTS_CONTROL = "no_objects"
TAG_CONTROL = "tags"
NEW_TAG_CONTROL = "new_tags"
EXPORTED_ID_PREFIX = "siftlake"

UPLOAD_PREFIX_PATTERN = re.compile(r"^(.*upload/\d+/)?[0-9a-f]{8}-(?=.)")  # Label Studio adds it to uploaded files
REGION_TYPE_PREFIXES = ("rectangle", "polygon", "ellipse", "brush", "magicwand")


class Result(Struct):
    """The value of one control. Results with the same `id` describe the same region."""

    type: str
    value: dict[str, Any] = {}
    id: str | int | None = None
    from_name: str = ""  # the name of the control
    original_width: int | None = None
    original_height: int | None = None
    score: float | None = None
    origin: str | None = None  # `manual`, `prediction` or `prediction-changed`

    @property
    def is_region(self) -> bool:
        return self.type.startswith(REGION_TYPE_PREFIXES)


class User(Struct):
    id: int | None = None
    email: str | None = None


class Annotation(Struct):
    result: list[Result] | None = None
    completed_by: int | str | User | None = None
    was_cancelled: bool = False
    ground_truth: bool = False
    updated_at: str | None = None
    lead_time: float | None = None  # seconds that a person spent on it
    parent_prediction: int | None = None
    score: float | None = None


class Task(Struct):
    data: dict[str, Any]
    annotations: list[Annotation] = []
    predictions: list[Any] = []
    file_upload: str | int | None = None


class ProjectLayout(NamedTuple):
    """What the results of all tasks show about the project's controls."""

    has_regions: bool
    has_several_controls: bool  # of classes; each is then a label set
    tag_controls: set[str]  # the names of those that take several choices

    def get_label_set(self, control_name: str) -> str | None:
        return control_name if self.has_several_controls else None


def read_annotations(document: Document) -> None:
    """Append each annotator's latest annotation of each task to `document.parsed`."""
    parsed = document.parsed
    content = document.read_json()
    if isinstance(content, list) and content and isinstance(content[0], dict) and "data" not in content[0]:
        raise ValueError("its tasks have no `data`; export as JSON, not JSON-MIN")
    tasks = msgspec.convert(content, list[Task], strict=False)
    results = [result for task in tasks for annotation in task.annotations for result in annotation.result or ()]
    region_ids = _collect_region_ids(results)
    class_choices = [result for result in results if _is_class_choice(result, region_ids)]
    control_names = {result.from_name for result in class_choices}
    multiple_choice_names = {result.from_name for result in class_choices if len(set(_extract_texts(result))) > 1}
    layout = ProjectLayout(
        has_regions=any(result.is_region for result in results),
        has_several_controls=len(control_names - {TAG_CONTROL}) > 1,
        tag_controls=multiple_choice_names | (control_names & {TAG_CONTROL}),
    )
    parsed.label_choices |= {text for result in class_choices for text in _extract_texts(result)}
    for task in tasks:
        image = _parse_image(task, document.name)
        items_by_annotator = dict[str | None, list[ImageAnnotation]]()
        for annotation in sorted(task.annotations, key=lambda entry: (entry.ground_truth, entry.updated_at or "")):
            if not annotation.was_cancelled:
                annotator = _get_annotator(annotation)
                items_by_annotator.pop(annotator, None)  # so that the dict is ordered by each one's latest annotation
                items_by_annotator[annotator] = _parse_annotation(annotation, image, parsed, layout)
        image.is_suggestion = bool(task.predictions and not task.annotations)
        parsed.items += [item for items in items_by_annotator.values() for item in items] or [image]


def _parse_image(task: Task, file_name: str) -> ImageAnnotation:
    """Return an unlabelled item with the task's sample id, and its image's name with and without the upload prefix."""
    texts = [value for value in task.data.values() if isinstance(value, str)]
    url = str(task.data.get("image") or next(filter(is_image_name, texts), None) or next(iter(texts), ""))
    url_parts = urlsplit(url)
    name = unquote(url_parts.query[2:] if url_parts.query.startswith("d=") else url_parts.path)
    upload_names = [task.file_upload] if isinstance(task.file_upload, str) and is_image_name(task.file_upload) else []
    unprefixed_names = [UPLOAD_PREFIX_PATTERN.sub("", text) for text in (name, *upload_names)]
    _, *aliases = dict.fromkeys([name, url, *upload_names, *unprefixed_names])
    sample_id = str(task.data.get("sample_id", ""))
    split = SPLITS.get(str(task.data.get("split")))
    return ImageAnnotation(name, file_name, tuple(aliases), sample_id=sample_id, is_relative=True, split=split)


def _get_annotator(annotation: Annotation) -> str | None:
    """Return None for unedited labels that Siftlake exported, which Label Studio attributes to the uploader."""
    results = annotation.result or ()
    is_exported = bool(results) and all(str(result.id).startswith(EXPORTED_ID_PREFIX) for result in results)
    if is_exported and annotation.lead_time is None:
        return None
    user = annotation.completed_by
    name = (user.email or user.id) if isinstance(user, User) else user
    return None if name is None else normalise_class_name(str(name))


def _collect_region_ids(results: list[Result]) -> set[str | int | None]:
    return {result.id for result in results if result.is_region} - {None}


def _is_class_choice(result: Result, region_ids: set[str | int | None]) -> bool:
    """Return whether `result` is a class label for the whole image."""
    is_choice = result.type in ("choices", "taxonomy")
    return is_choice and result.id not in region_ids and result.from_name != NO_OBJECTS_CONTROL


def _parse_annotation(
    annotation: Annotation,
    image: ImageAnnotation,
    parsed: ParsedAnnotations,
    layout: ProjectLayout,
) -> list[ImageAnnotation]:
    """Return an item for the regions, and one for each class control.

    If the project has regions, an annotation without results confirms that the image has no objects.
    """
    template = _add_provenance(image, annotation)
    results = annotation.result or []
    region_ids = _collect_region_ids(results)
    results_by_region = defaultdict(list)
    labels_by_set = dict[str | None, list[str]]()
    for index, result in enumerate(results):
        if result.id in region_ids or result.is_region:
            results_by_region[result.id or index].append(result)
        elif _is_class_choice(result, region_ids):
            labels = [] if result.from_name in layout.tag_controls else _extract_texts(result)
            labels_by_set.setdefault(layout.get_label_set(result.from_name), []).extend(labels)
        elif result.from_name not in (NO_OBJECTS_CONTROL, NEW_CLASS_CONTROL, NEW_TAG_CONTROL):
            parsed.unsupported_counts[f"{result.type} results"] += 1
    if typed_labels := _extract_control_texts(results, NEW_CLASS_CONTROL):
        labels_by_set[None] = typed_labels
    items = _parse_tags(template, annotation, layout)
    if results_by_region or _extract_control_texts(results, NO_OBJECTS_CONTROL) or (layout.has_regions and not results):
        items.append(_add_shapes(template, list(results_by_region.values())))
    for label_set, labels in labels_by_set.items():
        if len(set(labels)) > 1:
            reason = "it has several choices, and a sample has one label"
            parsed.problems.append(AnnotationProblem(image.file, image.name, reason))
        elif labels:
            items.append(msgspec.structs.replace(template, label_set=label_set, label=labels[0]))
    return items


def _parse_tags(template: ImageAnnotation, annotation: Annotation, layout: ProjectLayout) -> list[ImageAnnotation]:
    """Return an item for each control of tags. If a person chose nothing in one, the image has no tags."""
    results = annotation.result or []
    region_ids = _collect_region_ids(results)
    choices = [result for result in results if _is_class_choice(result, region_ids)]
    tags_by_set = dict[str | None, list[str]]()
    for control_name in sorted(layout.tag_controls):
        tags = _extract_control_texts(choices, control_name)
        is_only_control = not (layout.has_regions or layout.has_several_controls) and control_name != TAG_CONTROL
        if tags or (is_only_control and not choices) or template.is_verified:
            tags_by_set.setdefault(layout.get_label_set(control_name), []).extend(tags)
    if typed_tags := _extract_control_texts(results, NEW_TAG_CONTROL):
        tags_by_set.setdefault(layout.get_label_set(TAG_CONTROL), []).extend(typed_tags)
    return [
        msgspec.structs.replace(template, label_set=label_set, tags=sorted(set(tags) - {NO_TAGS}))
        for label_set, tags in tags_by_set.items()
    ]


def _add_provenance(image: ImageAnnotation, annotation: Annotation) -> ImageAnnotation:
    """Return a copy of `image` with the annotator, the lowest score, and whether a person has verified it."""
    results = annotation.result or []
    origins = {result.origin for result in results}
    scores = (annotation.score, *(result.score for result in results))
    item = copy(image)
    item.annotator = _get_annotator(annotation)
    item.is_verified = annotation.lead_time is not None or not origins.isdisjoint(("manual", "prediction-changed"))
    item.is_suggestion = not item.is_verified and (annotation.parent_prediction is not None or "prediction" in origins)
    item.score = min((score for score in scores if score is not None), default=None)
    return item


def _extract_control_texts(results: list[Result], control_name: str) -> list[str]:
    return [text for result in results if result.from_name == control_name for text in _extract_texts(result)]


def _extract_texts(result: Result) -> list[str]:
    """Return the chosen labels or typed texts. A taxonomy path is joined with slashes."""
    key = "text" if result.type == "textarea" else result.type
    content = msgspec.convert(result.value.get(key, []), list[str | int | list[str]] | str | int | float)
    values = content if isinstance(content, list) else [content]
    texts = (" / ".join(value) if isinstance(value, list) else str(value) for value in values)
    return [text for text in map(normalise_class_name, texts) if text]


def _add_shapes(template: ImageAnnotation, regions: list[list[Result]]) -> ImageAnnotation:
    """Return a copy of `template` with a shape for each of `regions`, which is the list of that region's results."""
    item = copy(template)
    item.shapes = []
    for results in regions:
        region = next(result for result in results if result.is_region)
        item.width = region.original_width or item.width
        item.height = region.original_height or item.height
        labels = [text for result in results if result.type.endswith("labels") for text in _extract_texts(result)]
        attributes = {
            result.from_name: ", ".join(_extract_texts(result))
            for result in results
            if not result.type.endswith("labels") and result is not region
        }
        shape = Shape(labels[0] if labels else UNKNOWN_CLASS, attributes=encode_json(attributes))
        try:
            _set_geometry(shape, region)
        except (ValueError, KeyError, TypeError, OverflowError, ZeroDivisionError):
            shape.fault = f"its {region.type} region has missing or wrong numbers"
        if len(set(labels)) != 1:
            shape.fault = "it has several classes" if labels else "it has no class"
        item.shapes.append(shape)
    return item


def _set_geometry(shape: Shape, region: Result) -> None:
    """Coordinates are percentages. A box rotates about its top left corner, and an ellipse about its centre."""
    value = region.value
    image_width, image_height = region.original_width or 0, region.original_height or 0
    if "rle" in value:
        pixels = brush_rle.decode_brush(msgspec.convert(value["rle"], list[int]), image_width, image_height)
        shape.outline = geometry.encode_rle(pixels)
        return
    if "points" in value:
        shape.outline = encode_json([[float(percentage) / 100 for x, y in value["points"] for percentage in (x, y)]])
        return
    x, y = float(value["x"]) / 100, float(value["y"]) / 100
    degrees = float(value.get("rotation") or 0)
    if "radiusX" in value:
        polygon = geometry.create_ellipse(x, y, float(value["radiusX"]) / 100, float(value["radiusY"]) / 100)
        aspect_ratio = image_width / image_height if degrees else 1
        shape.outline = encode_json([_rotate_relative_polygon(polygon, degrees, (x, y), aspect_ratio)])
        return
    box = x, y, x + float(value["width"]) / 100, y + float(value["height"]) / 100
    if math.remainder(degrees, 360):
        rectangle = geometry.scale_points(geometry.create_rectangle(*box), image_width, image_height)
        corners = geometry.rotate_points(rectangle, degrees, rectangle[:2])
        set_rotated_box(shape, RotatedBox.from_corners(corners), (image_width, image_height))
    else:
        shape.x1, shape.y1, shape.x2, shape.y2 = box


def _rotate_relative_polygon(
    polygon: list[float], degrees: float, centre: tuple[float, float], aspect_ratio: float
) -> list[float]:
    """Relative coordinates have another unit on each axis, so x is scaled by `aspect_ratio` during the rotation."""
    scaled = geometry.scale_points(polygon, aspect_ratio, 1)
    rotated = geometry.rotate_points(scaled, degrees, (centre[0] * aspect_ratio, centre[1]))
    return geometry.scale_points(rotated, 1 / aspect_ratio, 1)
