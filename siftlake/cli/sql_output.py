"""Prints the rows of a query in each output format of `siftlake sql`."""

import json
import sys
from collections.abc import Callable

import polars as pl

from siftlake.cli.formatting import format_table
from siftlake.errors import SiftlakeError, get_choice
from siftlake.formats.tables.csv_escaping import format_safe_csv

MAX_TABLE_ROWS = 200


def get_printer(format_name: str, as_json_object: bool) -> Callable[[pl.DataFrame], None]:
    """Return the function that prints rows in `format_name`, or as the JSON object of `--json`."""
    printers = {"table": _print_table, "csv": _print_csv, "json": _print_json_array, "parquet": _print_parquet}
    printer = get_choice("format", format_name, printers)
    if printer is _print_parquet and sys.stdout.isatty():
        raise SiftlakeError("Parquet is a binary format. Redirect the output to a file with `> rows.parquet`.")
    return _print_json_object if as_json_object else printer


def _print_table(rows: pl.DataFrame) -> None:
    print(format_table(rows.columns, rows.head(MAX_TABLE_ROWS).iter_rows()))
    if len(rows) > MAX_TABLE_ROWS:
        print(f"... {len(rows):,} rows in total; --format csv prints all of them")


def format_query_csv(rows: pl.DataFrame) -> str:
    """Return `rows` as CSV, with lists and structs as JSON and binary values as hexadecimal."""
    json_columns = [
        pl.Series(column.name, [json.dumps(cell, default=str) for cell in column.to_list()], pl.String)
        for column in rows
        if column.dtype.is_nested()
    ]
    return format_safe_csv(_encode_binary_columns(rows).with_columns(json_columns))


def _print_csv(rows: pl.DataFrame) -> None:
    sys.stdout.buffer.write(format_query_csv(rows).encode())


def _print_json_array(rows: pl.DataFrame) -> None:
    sys.stdout.buffer.write(f"{_encode_binary_columns(rows).write_json()}\n".encode())


def _print_json_object(rows: pl.DataFrame) -> None:
    rows_json = _encode_binary_columns(rows).write_json()
    sys.stdout.buffer.write(f'{{"columns": {json.dumps(rows.columns)}, "rows": {rows_json}}}\n'.encode())


def _print_parquet(rows: pl.DataFrame) -> None:
    rows.write_parquet(sys.stdout.buffer)


def _encode_binary_columns(rows: pl.DataFrame) -> pl.DataFrame:
    """Encode binary columns as hexadecimal, because JSON and CSV have no binary type."""
    return rows.with_columns(pl.selectors.binary().bin.encode("hex"))
