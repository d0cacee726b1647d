"""Splits the text of a CSV file, a space-separated list or a JSON Lines file into rows of cells."""

import csv
import io
import re
from collections.abc import Iterable, Iterator

import msgspec

from siftlake.formats.paths.listing import MEDIA_SUFFIXES

DELIMITERS = "\t;,|"  # the earlier one wins a tie
DELIMITER_SAMPLE_LENGTH = 2**16  # characters
_MEDIA_EXTENSION = rf"\.(?:{'|'.join(sorted(MEDIA_SUFFIXES))})"
# A line of a space-separated list: a file name, which may contain spaces, and then its values.
LIST_LINE = re.compile(rf'(?i)([^"\t;,|]+?{_MEDIA_EXTENSION}) +([^\s;,|].*)')
LIST_CELL = re.compile(r'"([^"]*)"|(\S+)')


def split_delimited_text(text: str, *, may_be_list: bool) -> Iterator[list[str]]:
    """Yield the cells of each row. Raise ValueError for unbalanced quotation marks.

    Spaces separate the cells if most lines start with a file name and a space, or if `may_be_list` is set and most
    lines have no delimiter.
    """
    sample_lines = [line for line in map(str.strip, text[:DELIMITER_SAMPLE_LENGTH].splitlines()) if line]
    # The sniffers of `csv` and DuckDB expect a constant column count, and fail on title rows and short rows.
    line_counts = {delimiter: sum(delimiter in line for line in sample_lines) for delimiter in DELIMITERS}
    delimiter = max(DELIMITERS, key=line_counts.__getitem__)
    starts_with_name = 2 * sum(bool(LIST_LINE.fullmatch(line)) for line in sample_lines) >= len(sample_lines) > 0
    if starts_with_name or (may_be_list and 3 * line_counts[delimiter] < len(sample_lines)):
        return _split_at_spaces(_iterate_lines(text), _count_list_columns(sample_lines))
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # a run-length mask can exceed the default
    return _split_at_delimiter(_iterate_lines(text), delimiter)


def split_json_lines(text: str) -> Iterator[list[str]]:
    """Yield the keys of all the objects, then each object's values. Nested values are written as JSON."""
    content = text.encode().replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    keys = list(dict.fromkeys(key for fields in _parse_json_lines(content) for key in fields))
    yield keys
    for fields in _parse_json_lines(content):
        yield [format_cell(fields.get(key)) for key in keys]


def format_cell(value: object) -> str:
    """Return a Python value as the text of a cell: JSON for a list or a mapping, and '' for None."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bool | list | dict):
        return msgspec.json.encode(value, enc_hook=str).decode()
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _iterate_lines(text: str) -> Iterable[str]:
    """StringIO would use four bytes for each character."""
    return io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8")


def _split_at_delimiter(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        yield from reader
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num}: {error}. Check the quotation marks") from error


def _count_list_columns(lines: list[str]) -> int:
    """Return the number of words in the header above the first file name, which is 2 if there is no header."""
    lines = [line for line in lines if not line.startswith("#")]
    name_index = next((index for index, line in enumerate(lines) if LIST_LINE.fullmatch(line)), None)
    header_lines = lines[:1] if name_index is None else lines[:name_index][-1:]
    return max(2, *(len(LIST_CELL.findall(line)) for line in header_lines), 0)


def _split_at_spaces(lines: Iterable[str], column_count: int) -> Iterator[list[str]]:
    """The last cell takes the rest of the line, so a class name may contain spaces."""
    for line in map(str.strip, lines):
        cells = [quoted or word for quoted, word in LIST_CELL.findall(line)]
        if len(cells) > column_count and (match := LIST_LINE.fullmatch(line)):
            cells = [match[1], *(quoted or word for quoted, word in LIST_CELL.findall(match[2]))]
        if len(cells) > column_count:
            cells[column_count - 1 :] = [" ".join(cells[column_count - 1 :])]
        yield [] if line.startswith("# ") else cells


def _parse_json_lines(content: bytes) -> Iterator[dict[str, object]]:
    decoder = msgspec.json.Decoder(dict[str, object])
    for line_number, line in enumerate(io.BytesIO(content), 1):
        try:
            if line.strip():
                yield decoder.decode(line)
        except (msgspec.MsgspecError, RecursionError) as error:
            raise ValueError(f"line {line_number} is not a JSON object: {error}") from error
