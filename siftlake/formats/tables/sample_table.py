"""Finds the sheet, the header and the data rows of a table, and matches the rows to samples."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from siftlake.errors import SiftlakeError, format_names
from siftlake.formats.paths.name_matcher import NameMatcher
from siftlake.formats.paths.name_variants import MEDIA_EXTENSION_PATTERN
from siftlake.formats.tables.headers import (
    ANNOTATOR_HEADERS,
    COORDINATE_HEADER,
    DIRECTORY_HEADERS,
    GENERIC_KEY_HEADERS,
    LABEL_HEADERS,
    METADATA_HEADER,
    SAMPLE_HEADER,
    SECONDARY_LABEL_HEADER,
    is_known_header,
)
from siftlake.formats.tables.nested_objects import expand_objects, split_compound_key
from siftlake.formats.tables.reader import Sheet, TableSource, find_column, normalise_header, read_sheets
from siftlake.formats.tables.sample_column import NameColumn, RowMatcher, find_name_columns, select_name_column
from siftlake.formats.tables.time_columns import TIME_HEADERS

HEAD_ROW_COUNT = 100  # the header is among this many non-blank rows


class NoSampleError(SiftlakeError):
    """No row of a table names a sample."""


@dataclass(frozen=True)
class SampleTable:
    """The data rows of a table, each matched to a sample."""

    name: str  # the file name, for messages
    header: list[str]
    has_header: bool  # if not, `header` is generated
    cells: pl.DataFrame  # a string column for each header
    sample_index: int  # of the column that names the samples
    # The columns `row` (the number in a spreadsheet, from 1), `name`, `sample_id`, and the `reason` if that is null.
    rows: pl.DataFrame

    @cached_property
    def normalised_header(self) -> list[str]:
        return list(map(normalise_header, self.header))

    def get_column(self, index: int) -> pl.Series:
        return self.cells.to_series(index)


def read_sample_table(
    source: TableSource,
    matcher: NameMatcher,
    *,
    locations: Sequence[str] = (),
    label_column: str | None = None,
    video_ids: Collection[str] = (),
    max_row_count: int | None = None,
) -> SampleTable:
    """Read the only sheet of `source` that names samples. `locations` is as in RowMatcher."""
    tables = {}
    for sheet_name, sheet in read_sheets(source, max_row_count).items():
        if table := _read_sheet(sheet, source.name, matcher, locations, label_column, video_ids):
            tables[sheet_name] = table
    if not tables:
        raise NoSampleError(
            f"No row of {source.name} names a sample. One column must contain sample ids, "
            f"or file names or paths such as {matcher.paths[0]!r}."
        )
    if len(tables) > 1:
        raise SiftlakeError(
            f"Several sheets of {source.name} name samples: {format_names(tables)}. Save each as its own file."
        )
    return next(iter(tables.values()))


def _read_sheet(
    sheet: Sheet,
    file_name: str,
    matcher: NameMatcher,
    locations: Sequence[str],
    label_column: str | None,
    video_ids: Collection[str],
) -> SampleTable | None:
    if sheet.is_empty():
        return None
    sheet = sheet.with_row_index("row", 1).filter(pl.any_horizontal(pl.exclude("row") != ""))
    header_index = _find_header_index(sheet.drop("row").head(HEAD_ROW_COUNT), matcher, label_column)
    header, sheet = _generate_header(sheet) if header_index is None else _extract_header(sheet, header_index)
    cells = sheet.drop("row")
    columns = _drop_value_columns(find_name_columns(header, cells, matcher), label_column) if len(cells) else []
    if not columns:
        return None
    hint_index = find_column(list(map(normalise_header, header)), DIRECTORY_HEADERS)
    row_matcher = RowMatcher(matcher, locations, None if hint_index is None else cells.to_series(hint_index))
    column, matches = select_name_column(columns, row_matcher.match_rows, file_name, video_ids)
    rows = describe_row_matches(matches).with_columns(row=sheet["row"], name=column.names)
    table = SampleTable(file_name, header, header_index is not None, cells, column.index, rows)
    _check_shape(table, label_column)
    _check_bare_key(table, column)
    return table


def describe_row_matches(matches: pl.DataFrame) -> pl.DataFrame:
    """Return the `sample_id` of each row from `RowMatcher.match_rows`, and the `reason` if that is null."""
    return matches.select(
        "sample_id",
        reason=pl.when(match_count=0)
        .then(pl.lit("matches no sample"))
        .when(pl.col("match_count") > 1)
        .then(pl.format("matches {} samples", "match_count")),
    )


def _find_header_index(head: pl.DataFrame, matcher: NameMatcher, label_column: str | None) -> int | None:
    """Return the index of the header in `head`, the first non-blank rows. Titles may precede it."""
    if head.is_empty():
        return None
    all_cells = pl.concat([column.unique() for column in head])
    media_names = set(all_cells.filter(all_cells.str.contains(MEDIA_EXTENSION_PATTERN)))
    # The header `video` does not refer to the file `video.mp4`.
    sample_names = {name for name in matcher.filter_matchable(all_cells) if not is_known_header(normalise_header(name))}
    rows = head.rows()

    def is_data_row(cells: tuple[str, ...]) -> bool:
        """In the header `file,0,1`, the numbers do not refer to `0.jpg` and `1.jpg`."""
        has_sample_header = any(SAMPLE_HEADER.fullmatch(normalise_header(cell)) for cell in cells)
        return not media_names.isdisjoint(cells) or not (has_sample_header or sample_names.isdisjoint(cells))

    first_data_index = next((index for index, cells in enumerate(rows) if is_data_row(cells)), len(rows) - 1)
    data_width = max(map(_count_filled_cells, rows[first_data_index:]))

    def score_header(index: int) -> tuple[int, int]:
        names = set(map(normalise_header, rows[index])) - {""}
        known_count = sum(is_known_header(name) or name == normalise_header(label_column or "") for name in names)
        return known_count, min(data_width, _count_filled_cells(rows[index]))

    # The first row wins a tie, because rows that name unknown samples may follow the header.
    candidates = [index for index in range(first_data_index) if _count_filled_cells(rows[index]) > 1]
    return max(candidates, key=score_header, default=None)


def _count_filled_cells(cells: tuple[str, ...]) -> int:
    return len(cells) - cells.count("")


def _extract_header(sheet: Sheet, header_index: int) -> tuple[list[str], Sheet]:
    """Return the header, and the rows below it that do not repeat it."""
    header = list(sheet.drop("row").row(header_index))
    is_repeated_header = pl.all_horizontal(pl.col(str(index)) == name for index, name in enumerate(header))
    return expand_objects(*split_compound_key(header, sheet.slice(header_index + 1).filter(~is_repeated_header)))


def _generate_header(sheet: Sheet) -> tuple[list[str], Sheet]:
    """Return a name for each column that is not empty, and the rows below any titles."""
    cells = pl.exclude("row")
    is_data = (pl.sum_horizontal(cells != "") > 1) | pl.any_horizontal(cells.str.contains(MEDIA_EXTENSION_PATTERN))
    sheet = sheet.slice(sheet.select(is_data.arg_max()).item() or 0)
    columns = enumerate(sheet.drop("row"), 1)
    return [f"column {number}" if (column != "").any() else "" for number, column in columns], sheet


def _drop_value_columns(columns: list[NameColumn], label_column: str | None) -> list[NameColumn]:
    """Drop the columns with another role, whose numbers may coincide with the stems of file names."""

    def has_other_role(column: NameColumn) -> bool:
        name = normalise_header(column.header)
        patterns = (SECONDARY_LABEL_HEADER, METADATA_HEADER, COORDINATE_HEADER)
        return name in ("", *ANNOTATOR_HEADERS, *TIME_HEADERS) or any(pattern.fullmatch(name) for pattern in patterns)

    columns = [
        column
        for column in columns
        if column.header != label_column and normalise_header(column.header) not in LABEL_HEADERS
    ]
    return [column for column in columns if column.is_explicit or not has_other_role(column)] or columns


def _check_shape(table: SampleTable, label_column: str | None) -> None:
    filled_indices = [index for index, name in enumerate(table.header) if name]
    if not table.has_header and (len(filled_indices) != 2 or label_column is not None):
        raise SiftlakeError(f"{table.name} needs a header row over at least two columns, such as `file,label`.")
    extra_columns = list(range(filled_indices[-1] + 1, table.cells.width))
    if not extra_columns:
        return
    is_long = table.cells.select(pl.any_horizontal(pl.nth(extra_columns) != "")).to_series()
    if len(long_rows := table.rows.filter(is_long)):
        raise SiftlakeError(
            f"{table.name}, row {long_rows['row'][0]} has more cells than the header. "
            "Put quotes around a value that contains the delimiter."
        )


def _check_bare_key(table: SampleTable, column: NameColumn) -> None:
    """Refuse to match by row numbers or values if the table's file names match nothing: it describes other images."""
    numbers = column.names.cast(pl.Int64, strict=False)
    is_row_number = not numbers.has_nulls() and numbers[0] <= 1 and (numbers.diff() == 1).all()
    is_key = normalise_header(column.header) in GENERIC_KEY_HEADERS or numbers.has_nulls()
    if column.has_sample_header or column.is_explicit or (is_key and not is_row_number):
        return
    for index, name in enumerate(table.normalised_header):
        names = table.get_column(index)
        if (SAMPLE_HEADER.fullmatch(name) or not table.has_header) and names.str.contains(
            MEDIA_EXTENSION_PATTERN
        ).any():
            raise SiftlakeError(
                f"In {table.name}, the column {table.header[index]!r} names no sample ({names[0]!r}), and only the "
                f"numbers in {column.header!r} do. If those are the file names, call that column `file`."
            )
