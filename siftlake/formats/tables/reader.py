"""Reads a table file or a data frame as columns of text cells, without interpreting any row as a header."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any, Self
from zipfile import BadZipFile, ZipFile

import polars as pl

from siftlake.errors import SiftlakeError, format_names, get_first_line
from siftlake.formats.tables.csv_escaping import unescape_cells
from siftlake.formats.tables.delimited_text import format_cell, split_delimited_text, split_json_lines
from siftlake.formats.text_decoding import decode_text

type Grid = list[list[str]]  # rows of cells
type Sheet = pl.DataFrame  # string columns named by their index; cells are stripped, and an empty cell is ''
type Batches = Iterator[Sheet]  # consecutive rows of one sheet, which may differ in their column count

MAX_TABLE_BYTES = 128 * 2**20  # of the file, and of the text in its cells
MAX_UNPACKED_WORKBOOK_BYTES = 512 * 2**20
MAX_ROW_COUNT = 2_000_000
MAX_COLUMN_COUNT = 4_096
MAX_CELL_COUNT = 20_000_000
CELLS_PER_BATCH = 200_000
FIRST_BATCH_ROW_COUNT = 500  # small, so that reading the start of a table is quick
SHEET_RANGE = re.compile(rb'<dimension ref="[A-Z]+\d+:([A-Z]+)(\d+)"')


@dataclass(frozen=True)
class FrameTable:
    """A data frame in place of a table file."""

    header: list[str]
    columns: list[pl.Series]
    name = "data frame"  # what a file's name is in messages and in the `origin` of labels

    @classmethod
    def from_frame(cls, frame: Any) -> Self:
        """Convert a Polars, pandas or Arrow table. A pandas index of names becomes a column."""
        if hasattr(frame, "reset_index") and hasattr(frame, "columns"):
            is_row_number = frame.index.names == [None] and frame.index.dtype.kind in "iu"
            frame = frame.reset_index(drop=is_row_number, allow_duplicates=True)
            return cls(list(map(str, frame.columns)), [_convert_pandas_column(column) for _, column in frame.items()])
        if not (isinstance(frame, pl.LazyFrame) or (hasattr(frame, "__arrow_c_stream__") and hasattr(frame, "schema"))):
            raise SiftlakeError(f"Pass a path, or a Polars or pandas data frame, not a {type(frame).__name__}.")
        frame = frame.collect() if isinstance(frame, pl.LazyFrame) else pl.DataFrame(frame)
        return cls(frame.columns, frame.get_columns())


type TableSource = Path | FrameTable


def read_sheets(source: TableSource, max_row_count: int | None = None) -> dict[str, Sheet]:
    """Return each sheet by its name. With `max_row_count`, reading stops soon after that many rows."""
    try:
        sheets = _read_frame(source) if isinstance(source, FrameTable) else _open_file(source)
        return {name: _concatenate_batches(batches, max_row_count) for name, batches in sheets.items()}
    except (ValueError, OSError, pl.exceptions.PolarsError) as error:
        raise SiftlakeError(f"{source.name} cannot be read as a table: {get_first_line(error)}.") from error


def read_grids(path: Path) -> dict[str, Grid]:
    """Return the rows of each sheet of a small table, by sheet name."""
    return {name: list(map(list, sheet.iter_rows())) for name, sheet in read_sheets(path).items()}


def read_parquet(path: Path) -> pl.DataFrame:
    """Read one Parquet file, or raise SiftlakeError."""
    try:
        return pl.read_parquet(path, glob=False, hive_partitioning=False)
    except (pl.exceptions.PolarsError, OSError) as error:
        raise SiftlakeError(
            f"{path.name} cannot be read as Parquet: {get_first_line(error)}. Write it again."
        ) from error


def normalise_header(header: str) -> str:
    """Return only the letters and digits of `header`, in lower case."""
    return re.sub(r"[\W_]", "", header.lower())


def find_column(normalised_header: list[str], names: Sequence[str]) -> int | None:
    """Return the column index of the first of `names` that is in `normalised_header`, if any is."""
    return next((normalised_header.index(name) for name in names if name in normalised_header), None)


def pad_row(cells: list[str], column_count: int) -> list[str]:
    """Return `cells`, padded with empty cells or truncated to `column_count`."""
    return (cells + [""] * column_count)[:column_count]


def _open_file(path: Path) -> dict[str, Batches]:
    if not path.is_file():
        raise SiftlakeError(f"There is no label table at {path}. Pass a CSV, TSV, JSON Lines, xlsx or Parquet file.")
    if path.suffix.lower() not in READERS:
        raise SiftlakeError(
            f"{path.name} is not a kind of table that Siftlake reads. Save it as {format_names(READERS)}."
        )
    _check_limits(byte_count=path.stat().st_size)
    return READERS[path.suffix.lower()](path)


def _check_limits(row_count: int = 0, column_count: int = 0, byte_count: int = 0) -> None:
    limits = (
        (byte_count, MAX_TABLE_BYTES, f"is larger than {MAX_TABLE_BYTES >> 20} MiB"),
        (row_count - 1, MAX_ROW_COUNT, f"has more than {MAX_ROW_COUNT:,} rows"),
        (column_count, MAX_COLUMN_COUNT, f"has more than {MAX_COLUMN_COUNT:,} columns"),
        ((row_count - 1) * column_count, MAX_CELL_COUNT, f"has more than {MAX_CELL_COUNT:,} cells"),
    )
    for value, limit, cause in limits:
        if value > limit:
            raise ValueError(f"it {cause}. Split it into several files")


def _concatenate_batches(batches: Batches, max_row_count: int | None) -> Sheet:
    sheets = []
    row_count = column_count = byte_count = 0
    for batch in batches:
        row_count += len(batch)
        column_count = max(column_count, batch.width)
        byte_count += sum(int(column.str.len_bytes().cast(pl.Int64).sum()) for column in batch)
        _check_limits(row_count, column_count, byte_count)
        sheets.append(batch.select(unescape_cells(pl.all().str.replace_all("\0", "", literal=True).str.strip_chars())))
        if max_row_count and row_count >= max_row_count:
            break
    return pl.concat(sheets, how="diagonal", rechunk=True).fill_null("") if sheets else pl.DataFrame()


def _batch_rows(rows: Iterable[list[str]]) -> Batches:
    batch: Grid = []
    column_count = 1
    for row_number, cells in enumerate(rows, 1):
        batch.append(cells or [""])
        if len(cells) > column_count:
            column_count = len(cells)
            _check_limits(len(batch), column_count)
        if len(batch) * column_count >= CELLS_PER_BATCH or row_number == FIRST_BATCH_ROW_COUNT:
            yield _transpose_rows(batch)
            batch = []
    if batch:
        yield _transpose_rows(batch)


def _transpose_rows(rows: Grid) -> Sheet:
    return _create_sheet(pl.Series(cells, dtype=pl.String) for cells in zip_longest(*rows))


def _create_sheet(columns: Iterable[pl.Series]) -> Sheet:
    return pl.DataFrame([column.alias(str(index)) for index, column in enumerate(columns)])


def _read_delimited_text(path: Path) -> dict[str, Batches]:
    may_be_list = path.suffix.lower() not in (".csv", ".tsv")
    return {"": _batch_rows(split_delimited_text(decode_text(path.read_bytes()), may_be_list=may_be_list))}


def _read_json_lines(path: Path) -> dict[str, Batches]:
    return {"": _batch_rows(split_json_lines(decode_text(path.read_bytes())))}


def _read_workbook(path: Path) -> dict[str, Batches]:
    import fastexcel

    try:
        _check_workbook_size(path)
        workbook = fastexcel.read_excel(path)
        sheets = {
            name: workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes="string").to_polars()
            for name in workbook.sheet_names
        }
    except (fastexcel.FastExcelError, BadZipFile) as error:
        raise ValueError(f"{get_first_line(error)}. Save it again as xlsx") from error
    return {name: iter([_create_sheet(sheet.cast(pl.String))]) for name, sheet in sheets.items()}


def _check_workbook_size(path: Path) -> None:
    """fastexcel allocates the rectangle around a sheet's cells, so even one distant cell counts."""
    with ZipFile(path) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".xml")]
        if sum(member.file_size for member in members) > MAX_UNPACKED_WORKBOOK_BYTES:
            raise ValueError(f"it unpacks to more than {MAX_UNPACKED_WORKBOOK_BYTES >> 20} MiB. Save it as CSV")
        for member in members:
            with archive.open(member) as file:
                match = SHEET_RANGE.search(file.read(4096))
            if match:
                column_count = sum((letter - 64) * 26**power for power, letter in enumerate(reversed(match[1])))
                if column_count * (int(match[2]) - 1) > MAX_CELL_COUNT:
                    raise ValueError(
                        f"the used range of a sheet has more than {MAX_CELL_COUNT:,} cells. Save it as CSV"
                    )


def _read_parquet_table(path: Path) -> dict[str, Batches]:
    import pyarrow.parquet

    def read_batches() -> Batches:
        with pyarrow.parquet.ParquetFile(path) as file:
            header, metadata = file.schema_arrow.names, file.metadata
            byte_count = sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))
            _check_limits(metadata.num_rows + 1, len(header), byte_count // 2)  # the rest may be offsets and numbers
            yield _transpose_rows([header])
            for batch in file.iter_batches(min(8192, CELLS_PER_BATCH // max(1, len(header)))):
                yield _create_sheet(_convert_to_text(pl.Series(column)) for column in batch.columns)

    return {"": read_batches()}


def _read_frame(table: FrameTable) -> dict[str, Batches]:
    _check_limits(max(map(len, table.columns), default=0) + 1, len(table.columns))
    return {"": iter([_transpose_rows([table.header]), _create_sheet(map(_convert_to_text, table.columns))])}


def _convert_pandas_column(column: Any) -> pl.Series:
    if column.dtype != object:
        return pl.Series(column.rename(""))
    values = (value.tolist() if hasattr(value, "tolist") else value for value in column.where(column.notna(), None))
    return pl.Series(list(map(format_cell, values)), dtype=pl.String)


def _convert_to_text(column: pl.Series) -> pl.Series:
    if column.dtype.is_float():  # pandas converts an integer column with missing values to floats
        return column.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    if isinstance(column.dtype, pl.Struct) and set(column.struct.fields) == {"bytes", "path"}:  # a Hugging Face image
        return column.struct.field("path").cast(pl.String)
    if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Duration, pl.Object):
        return pl.Series(list(map(format_cell, column.to_list())), dtype=pl.String)
    return column.cast(pl.String)


READERS: dict[str, Callable[[Path], dict[str, Batches]]] = {
    **dict.fromkeys((".csv", ".tsv", ".txt", ".lst", ".list"), _read_delimited_text),
    **dict.fromkeys((".jsonl", ".ndjson"), _read_json_lines),
    ".xlsx": _read_workbook,
    ".parquet": _read_parquet_table,
}
