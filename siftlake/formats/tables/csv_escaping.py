"""Escapes CSV cells so that a spreadsheet displays them as text and never evaluates them as formulas."""

import polars as pl

FORMULA_PATTERN = r"'*(?:[=@\t\r]|[+-].*[^0-9.])"  # a signed number is not a formula


def format_safe_csv(table: pl.DataFrame) -> str:
    """Return `table` as CSV, with an apostrophe before each header or text cell that could be a formula."""
    header = _escape_cells(pl.Series(table.columns))
    columns = [_escape_cells(column.cast(pl.String)) if _is_text(column) else column for column in table]
    return pl.DataFrame([column.alias(name) for column, name in zip(columns, header, strict=True)]).write_csv()


def unescape_cells(cells: pl.Expr) -> pl.Expr:
    """Remove the apostrophe that `format_safe_csv` adds."""
    return cells.str.replace(f"(?s)^'({FORMULA_PATTERN})", "$1")


def _is_text(column: pl.Series) -> bool:
    return column.dtype in (pl.String, pl.Categorical, pl.Enum)


def _escape_cells(cells: pl.Series) -> pl.Series:
    return cells.str.replace(f"(?s)^({FORMULA_PATTERN})", "'$1")
