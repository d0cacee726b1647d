"""Expands the columns that pack several values into a cell: Hugging Face's `objects` and Kaggle's `ImageId_ClassId`."""

from typing import Any

import msgspec
import polars as pl

from siftlake.formats.paths.name_variants import MEDIA_EXTENSION_PATTERN
from siftlake.formats.tables.delimited_text import format_cell
from siftlake.formats.tables.headers import LABEL_HEADERS
from siftlake.formats.tables.reader import Sheet, find_column, normalise_header

COMPOUND_KEY_HEADERS = ("imageidclassid", "imagelabel")
COMPOUND_KEY_PATTERN = f"^(.*?){MEDIA_EXTENSION_PATTERN.removesuffix('$')}_(.+)$"
NESTED_BOX_HEADER = "objects.bbox"
CLASS_KEYS = ("name", "names", "label", "labels", "category", "categories", "category_id")  # in order of preference
DEFAULT_BOX_CLASS = "object"


def split_compound_key(header: list[str], sheet: Sheet) -> tuple[list[str], Sheet]:
    """Split cells such as `a.jpg_1` into an image and a class, which becomes the last column."""
    index = find_column(list(map(normalise_header, header)), COMPOUND_KEY_HEADERS)
    if index is None or not (keys := sheet[str(index)]).str.contains(COMPOUND_KEY_PATTERN).all():
        return header, sheet
    classes = keys.str.extract(COMPOUND_KEY_PATTERN, 3).alias(str(len(header)))
    sheet = sheet.with_columns(keys.str.replace(COMPOUND_KEY_PATTERN, "${1}.${2}"), classes)
    return [*header[:index], "image", *header[index + 1 :], "class"], sheet


def expand_objects(header: list[str], sheet: Sheet) -> tuple[list[str], Sheet]:
    """Return a row for each box in the column `objects`, with its class as the last column.

    A cell is a JSON object of lists, or a list of objects. One without boxes gives a row without coordinates. If any
    cell is neither, the table is returned unchanged.
    """
    index = find_column(header, ["objects"])
    if index is None or not (cells := sheet[str(index)]).str.contains('"bbox"', literal=True).any():
        return header, sheet
    try:
        rows = [(row_index, *box) for row_index, cell in enumerate(cells) if cell for box in _parse_objects(cell)]
    except (msgspec.MsgspecError, ValueError, KeyError):
        return header, sheet
    boxes = pl.DataFrame(rows, {"index": pl.UInt32, str(index): pl.String, str(len(header)): pl.String}, orient="row")
    header = [f"image {name}" if normalise_header(name) in LABEL_HEADERS else name for name in header]
    header[index] = NESTED_BOX_HEADER
    return [*header, "label"], sheet[boxes["index"]].with_columns(boxes.drop("index"))


def _parse_objects(cell: str) -> list[tuple[str, str]]:
    """Return the cells of each box's coordinates and class."""
    objects: Any = msgspec.json.decode(cell, type=dict[str, Any] | list[dict[str, Any]])
    if isinstance(objects, dict):
        lists = {key: msgspec.convert(objects[key], list) for key in ("bbox", *CLASS_KEYS) if key in objects}
        objects = [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]
    labels = (next((fields[key] for key in CLASS_KEYS if key in fields), DEFAULT_BOX_CLASS) for fields in objects)
    boxes = [(format_cell(fields["bbox"]), format_cell(label)) for fields, label in zip(objects, labels, strict=True)]
    return boxes or [("", "")]
