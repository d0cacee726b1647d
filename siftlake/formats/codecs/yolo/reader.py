"""Reads YOLO: a text file for each image, with a row for each box or polygon in fractions of the image size."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec
import yaml

from siftlake.formats.annotations.documents import Document
from siftlake.formats.annotations.geometry import MIN_POLYGON_COORDINATES, compute_bounds, create_rectangle
from siftlake.formats.annotations.rotation import CORNER_COORDINATE_COUNT
from siftlake.formats.annotations.schema import UNKNOWN_CLASS, ClassInfo, ImageAnnotation, Shape, encode_json
from siftlake.formats.codecs.yolo.columns import BOX_LENGTH, RowLayout, infer_layout
from siftlake.formats.paths.escaping import disambiguate_class_names
from siftlake.formats.text_decoding import decode_text
from siftlake.tasks import DETECT

MAX_CLASS_COUNT = 100_000
YAML_SUFFIXES = (".yaml", ".yml")
UNLISTED_CLASS_FAULT = "its class number is not in the list of names"


class DataYaml(msgspec.Struct):
    """The fields of `data.yaml` that are used. Its `download` is never run, and its paths are only matched as text."""

    names: list[str] | dict[int, str]
    train: str | list[str] = ""
    val: str | list[str] = ""
    valid: str | list[str] = ""
    validation: str | list[str] = ""
    test: str | list[str] = ""
    task: Any = ""
    kpt_shape: Any = None


@dataclass
class YoloConfig:
    """The settings for a set of label files, from `data.yaml` or a class list."""

    class_names: list[str] = field(default_factory=list)
    split_paths: list[tuple[str, str]] = field(default_factory=list)  # a directory or image list, and its split
    task: str = ""  # `segment`, `obb` or `track` settles what the rows' numbers mean
    keypoint_value_count: int | None = None  # per row, from `kpt_shape`, as in RowLayout


def read_config(document: Document) -> YoloConfig:
    """Read a `data.yaml`, or a text file with one class name per line."""
    if not document.name.lower().endswith(YAML_SUFFIXES):
        names = document.read_lines()
        return YoloConfig(disambiguate_class_names(names, range(len(names))))
    try:
        # BaseLoader reads every scalar as text, so `007` and `no` remain class names.
        content = yaml.load(decode_text(document.read_bytes()), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from error
    data_yaml = msgspec.convert(content, DataYaml, strict=False, str_keys=True)
    names = _convert_to_name_list(data_yaml.names)
    paths_by_split = {
        "train": data_yaml.train,
        "val": data_yaml.val or data_yaml.valid or data_yaml.validation,
        "test": data_yaml.test,
    }
    split_paths = [
        (path, split)
        for split, paths in paths_by_split.items()
        for path in ([paths] if isinstance(paths, str) else paths)
    ]
    dimensions = list(map(str, data_yaml.kpt_shape)) if isinstance(data_yaml.kpt_shape, list) else []
    value_count = math.prod(map(int, dimensions)) if dimensions and all(map(str.isdecimal, dimensions)) else 0
    class_names = disambiguate_class_names(names, range(len(names)))
    return YoloConfig(class_names, split_paths, str(data_yaml.task), value_count if data_yaml.kpt_shape else None)


def _convert_to_name_list(names: list[str] | dict[int, str]) -> list[str]:
    if isinstance(names, list):
        return names
    if not 0 <= min(names, default=0) <= max(names, default=0) < MAX_CLASS_COUNT:
        raise ValueError(f"its class ids must be from 0 to {MAX_CLASS_COUNT - 1:,}")
    return [names.get(class_id, "") for class_id in range(max(names, default=-1) + 1)]


def infer_row_layout(heads: Iterable[str], config: YoloConfig) -> RowLayout:
    """Return the layout of a directory's rows, from the `heads` of its first files."""
    files = []
    for head in heads:
        rows = []
        for line in head.splitlines():
            with suppress(ValueError):
                rows.append(_parse_numbers(line)[1:])
        files.append(rows)
    return infer_layout(files, config.task, config.keypoint_value_count)


def read_label_file(document: Document, config: YoloConfig, layout: RowLayout) -> None:
    """Append the image of one label file to `document.parsed`."""
    shapes = [_parse_row(line, config, layout) for line in document.read_numeric_lines()]
    if layout.keypoint_value_count is not None:
        document.parsed.unsupported_counts["sets of keypoints"] += len(shapes)
    item = ImageAnnotation(
        document.name[: -len(".txt")], document.name, is_sidecar=True, is_relative=True, shapes=shapes
    )
    item.has_rotated_boxes = config.task != "segment"
    document.parsed.items.append(item)


def list_classes(config: YoloConfig, items: Sequence[ImageAnnotation]) -> list[ClassInfo]:
    """Return the declared classes. Without names, every id from 0 to the highest in `items` is a class."""
    if config.class_names:
        return [ClassInfo(DETECT, name) for name in config.class_names]
    class_ids = (int(shape.label) for item in items for shape in item.shapes or () if not shape.fault)
    return [ClassInfo(DETECT, str(class_id)) for class_id in range(max(class_ids, default=-1) + 1)]


def _parse_numbers(line: str) -> list[float]:
    return list(map(float, line.replace(",", ".").split()))


def _parse_row(line: str, config: YoloConfig, layout: RowLayout) -> Shape:
    try:
        class_id, *values = _parse_numbers(line)
    except ValueError:
        return Shape(UNKNOWN_CLASS, fault=f"the row {line[:80]!r} is not numbers")
    is_valid_class = class_id.is_integer() and 0 <= class_id < (len(config.class_names) or MAX_CLASS_COUNT)
    shape = Shape(config.class_names[int(class_id)] if is_valid_class and config.class_names else f"{class_id:g}")
    coordinates, score, track_id = layout.split_row(values)
    if score is not None or track_id is not None:
        attributes = {"score": score, "track_id": None if track_id is None else str(track_id)}
        shape.attributes = encode_json({name: value for name, value in attributes.items() if value is not None})
    if len(coordinates) == BOX_LENGTH:
        x, y, width, height = coordinates
        shape.x1, shape.y1, shape.x2, shape.y2 = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    elif config.task == "obb" and _is_axis_aligned_box(coordinates):
        shape.x1, shape.y1, shape.x2, shape.y2 = compute_bounds([coordinates])
    elif len(coordinates) >= MIN_POLYGON_COORDINATES and len(coordinates) % 2 == 0:
        shape.outline = encode_json([coordinates])
    else:
        shape.fault = f"its row has {len(values) + 1} numbers"
    if not is_valid_class:
        shape.fault = UNLISTED_CLASS_FAULT
    elif max((coordinates or values)[:BOX_LENGTH], default=0) > 2:
        shape.fault = "its numbers are not fractions of the image's size"
    return shape


def _is_axis_aligned_box(polygon: list[float]) -> bool:
    return len(polygon) == CORNER_COORDINATE_COUNT and polygon == create_rectangle(*compute_bounds([polygon]))
