"""Writes class labels as one directory per class, or class labels and tags as a CSV table."""

import json
from pathlib import Path, PurePosixPath

import polars as pl

from siftlake.formats.annotations.documents import write_file
from siftlake.formats.annotations.schema import ExportSelection, ImageAnnotation, decode_json
from siftlake.formats.paths.directory_layout import is_reserved_name
from siftlake.formats.paths.escaping import escape_path_part
from siftlake.formats.paths.listing import VIDEO_SUFFIXES
from siftlake.formats.tables.csv_escaping import format_safe_csv
from siftlake.formats.tables.headers import TAG_HEADER, is_known_header
from siftlake.formats.tables.prediction_scores import is_score_name
from siftlake.formats.tables.reader import normalise_header
from siftlake.tasks import CLASSIFY, TAG


def get_class_directory_path(item: ImageAnnotation) -> str:
    """Return `split/class/file`. A class with a reserved name, such as `train`, has its first letter escaped."""
    label = item.label or ""
    class_directory = escape_path_part(label, escape_first=is_reserved_name(label)) or "unlabelled"
    path = PurePosixPath(item.name)
    is_video_frame = path.parent.suffix[1:].lower() in VIDEO_SUFFIXES
    file_name = f"{path.parent.stem}-{path.name}" if is_video_frame else path.name
    return "/".join(filter(None, [item.split, class_directory, file_name]))


def get_image_path(item: ImageAnnotation) -> str:
    return f"images/{item.name}"


def write_table(selection: ExportSelection, output_directory: Path) -> None:
    """Write labels.csv, with a column for each metadata key. Tags are a JSON list, or blank if unlabelled.

    A key that an import would take for a sample, label, tag, annotator or score column gets the prefix `meta `.
    """
    columns = {
        "sample_id": [item.sample_id for item in selection.items],
        "path": [item.name for item in selection.items],
        "label": [item.label for item in selection.items],
        "split": [item.split for item in selection.items],
    }
    if TAG in selection.tasks:
        tag_lists = (item.tags for item in selection.items)
        columns[TAG_HEADER] = [None if tags is None else json.dumps(tags, ensure_ascii=False) for tags in tag_lists]
    if CLASSIFY not in selection.tasks:
        del columns["label"]
    metadata_rows = [decode_json(item.meta) for item in selection.items]
    for key in dict.fromkeys(key for row in metadata_rows for key in row if normalise_header(key) != "split"):
        name = normalise_header(key)
        header = f"meta {key}" if is_known_header(name) or name == TAG_HEADER or is_score_name(key) else key
        values = (row.get(key) for row in metadata_rows)
        columns[header] = [value if value is None or isinstance(value, str) else json.dumps(value) for value in values]
    table = pl.DataFrame(columns, dict.fromkeys(columns, pl.String))
    write_file(output_directory / "labels.csv", format_safe_csv(table).encode("utf-8-sig"))
