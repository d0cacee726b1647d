"""COCO results: a list of scored objects that refer to images and categories by id."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from siftlake.formats.annotations.documents import MAX_BYTES_BY_SUFFIX, Document
from siftlake.formats.annotations.fractions import resolve_fractions
from siftlake.formats.annotations.schema import ImageAnnotation, ParsedAnnotations
from siftlake.formats.codecs.coco import CocoAnnotation, JsonObject, compact_annotation, normalise_id
from siftlake.formats.paths.escaping import normalise_class_name

FORMAT = "COCO results"


class _Result(NamedTuple):
    annotation: CocoAnnotation
    file_name: str | None  # Ultralytics adds it
    category_name: str | None  # SAHI adds it


def read_results(document: Document) -> None:
    """Append an item for each image of a results file to `document.parsed`.

    An item's `name` is its image id, and its alias any `file_name`. A shape's label is its category's name if every
    entry has one, and otherwise its category id.
    """
    _add_results(document.read_json(_compact_result, MAX_BYTES_BY_SUFFIX[".json"]), document.name, document.parsed)


def convert_results(entries: Sequence[Any], name: str, parsed: ParsedAnnotations) -> None:
    """Do as `read_results` for a list of dicts, which may hold arrays, tensors and pycocotools' bytes."""
    _add_results(json.loads(json.dumps(entries, default=_convert_value), object_hook=_compact_result), name, parsed)


def _convert_value(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode()
    if not hasattr(value, "tolist"):
        raise ValueError(f"it holds a {type(value).__name__}")
    return value.tolist()


def _compact_result(fields: JsonObject) -> Any:
    if "image_id" not in fields:
        return fields
    file_name, category_name = fields.pop("file_name", None), fields.pop("category_name", None)
    fields.pop("keypoints", None)
    annotation = compact_annotation(fields)
    if not isinstance(annotation, CocoAnnotation):
        return annotation
    return _Result(annotation, file_name and str(file_name), category_name and str(category_name))


def _add_results(results: list[Any], file_name: str, parsed: ParsedAnnotations) -> None:
    for number, result in enumerate(results, 1):
        if not isinstance(result, _Result) or (result.annotation.category_id is None and not result.category_name):
            raise ValueError(f"entry {number:,} has no `image_id` or no `category_id`")
    has_names = all(result.category_name for result in results)
    items: dict[tuple[str, str | None], ImageAnnotation] = {}
    for annotation, image_name, category_name in results:
        key = normalise_id(annotation.image_id), image_name
        if key not in items:
            items[key] = ImageAnnotation(key[0], file_name, (image_name,) if image_name else (), shapes=[])
        annotation.shape.label = normalise_class_name(
            category_name if has_names else normalise_id(annotation.category_id)
        )
        items[key].shapes.append(annotation.shape)  # type: ignore[union-attr]
    parsed.items += items.values()
    resolve_fractions(parsed.items, parsed)
