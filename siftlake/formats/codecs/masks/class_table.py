"""Reads the table that names the values or colours of masks: `classes.csv`, `labelmap.txt`, or a list of names."""

import re

from siftlake.formats.annotations.documents import Document
from siftlake.formats.annotations.schema import ClassInfo
from siftlake.formats.paths.escaping import normalise_class_name
from siftlake.formats.tables.reader import find_column, normalise_header, pad_row, read_grids
from siftlake.media.mask import MAX_MASK_VALUE
from siftlake.tasks import SEGMENT

# A field -> its normalised headers, in order of preference.
FIELD_HEADERS = {
    "name": ("name", "classname", "classnames", "label", "class", "category"),
    "value": ("value", "pixelvalue", "id", "index", "classid", "labelid"),
    "r": ("r", "red"),
    "g": ("g", "green"),
    "b": ("b", "blue"),
    "hex": ("colour", "color", "hex"),
}
LABELMAP_ROW_PATTERN = re.compile(r"(?P<name>.*?):(?P<r>\d+),(?P<g>\d+),(?P<b>\d+)(?::.*)?")

type ClassRow = dict[str, str]  # key of FIELD_HEADERS -> cell


def read_class_table(document: Document) -> list[ClassInfo]:
    """Return the classes in `document`. If it has no column of pixel values, they are numbered in order from 0."""
    rows = _read_text_rows(document) if document.name.lower().endswith(".txt") else _read_table_rows(document)
    classes = [
        ClassInfo(
            SEGMENT,
            normalise_class_name(row["name"]),
            _parse_integer(row.get("value", str(index)), MAX_MASK_VALUE),
            _parse_colour(row),
        )
        for index, row in enumerate(rows)
    ]
    if not classes or not all(info.label for info in classes):
        raise ValueError("every row needs a class name")
    if _has_conflicting_labels({(info.value, info.label) for info in classes}):
        raise ValueError("two classes have the same value")
    labelled_colours = {(info.colour, info.label) for info in classes if info.colour is not None}
    if "value" not in rows[0] and _has_conflicting_labels(set(labelled_colours)):
        raise ValueError("two classes have the same colour")
    return classes


def _has_conflicting_labels(key_label_pairs: set[tuple[int | None, str]]) -> bool:
    return len(dict(key_label_pairs)) < len(key_label_pairs)


def _read_text_rows(document: Document) -> list[ClassRow]:
    rows = []
    for line in document.read_lines():
        if not line.startswith("# label:"):  # the header of CVAT's labelmap.txt
            match = LABELMAP_ROW_PATTERN.fullmatch(line)
            rows.append(match.groupdict() if match else {"name": line})
    return rows


def _read_table_rows(document: Document) -> list[ClassRow]:
    document.read_bytes()  # checks the size, and adds the file to the digest
    first_sheet = next(iter(read_grids(document.path).values()))
    grid = [cells for cells in first_sheet if any(cells)]
    has_single_column = all(sum(map(bool, cells)) == 1 for cells in grid)
    for header_index, header_cells in enumerate(grid):
        header = [normalise_header(cell) for cell in header_cells]
        candidates = {field: find_column(header, names) for field, names in FIELD_HEADERS.items()}
        column_indices = {field: index for field, index in candidates.items() if index is not None}
        if "name" in column_indices and (len(column_indices) > 1 or has_single_column):
            body = (pad_row(cells, len(header)) for cells in grid[header_index + 1 :] if cells != header_cells)
            return [{field: cells[index] for field, index in column_indices.items()} for cells in body]
    raise ValueError("it needs a header such as `value,name` or `name,r,g,b`")


def _parse_colour(row: ClassRow) -> int | None:
    if all(row.get(channel) for channel in "rgb"):
        return int.from_bytes(bytes(_parse_integer(row[channel], 255) for channel in "rgb"))
    match = re.fullmatch(r"#?([0-9a-fA-F]{6})", row.get("hex", ""))
    return int(match[1], 16) if match else None


def _parse_integer(text: str, max_value: int) -> int:
    match = re.fullmatch(r"([0-9]{1,9})(?:[.,]0*)?", text)
    if not match or int(match[1]) > max_value:
        raise ValueError(f"{text!r} is not a whole number from 0 to {max_value}")
    return int(match[1])
