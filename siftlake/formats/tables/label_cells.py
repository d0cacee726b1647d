"""Reads one class a row from a label column or from one-hot columns, and refuses cells that hold anything else."""

import polars as pl

from siftlake.errors import SiftlakeError, format_names
from siftlake.formats.paths.escaping import MAX_CLASS_NAME_LENGTH
from siftlake.formats.tables.sample_table import SampleTable
from siftlake.formats.tables.tag_separators import find_tag_separator

POSITIVE_CELLS = ["1", "1.0", "1,0", "1.00", "true", "yes", "x", "wahr", "vrai"]
NEGATIVE_CELLS = ["0", "0.0", "0,0", "0.00", "-1", "false", "no", "", "falsch", "faux"]
ONE_ELEMENT_LIST_PATTERN = r"""^\[\s*(?:"([^"\\]*)"|'([^'\\]*)'|(-?\d+))?\s*\]$"""
SERIALISED_OBJECT_PATTERN = r"""^\[?\s*\{\s*["']|^\[\s*\["""
SERIALISED_LIST_PATTERN = r"""^(?:\[\s*["']|\(\s*["']|\[\s*-?[\d.]+[\s,]+-?[\d.]).*[\])]$"""
NUMBER_LIST_PATTERN = r"^-?\d[\d.]*(?:(?:[ ;|]|, )\s*-?\d[\d.]*)+$|^-?\d[\d.]*(?:[ ,]+-?\d[\d.]*){2,}$"
MIN_FREE_TEXT_ROW_COUNT = 50
MULTI_LABEL_ADVICE = "A class label, a box or a mask has one class; a table without boxes or masks can hold tags."


def is_indicator_column(cells: pl.Series) -> bool:
    """Return whether `cells` are all yes or no, and not all blank."""
    values = set(cells.unique().head(len(POSITIVE_CELLS + NEGATIVE_CELLS)).str.to_lowercase())
    return values != {""} and values <= {*POSITIVE_CELLS, *NEGATIVE_CELLS}


def read_labels(table: SampleTable, indices: list[int]) -> pl.Series:
    """Return each row's class, or null, from the columns at `indices`. Raise SiftlakeError if a row has a list."""
    if not indices:
        return table.rows["name"].clear(len(table.rows))
    labels = _read_one_hot_columns(table, indices) if len(indices) > 1 else _read_label_column(table, indices[0])
    check_name_lengths(table, labels.str.len_chars())
    return labels


def check_name_lengths(table: SampleTable, lengths: pl.Series) -> None:
    """Raise SiftlakeError if `lengths`, that of the longest class name in each row, exceeds the limit."""
    if len(long_indices := (lengths > MAX_CLASS_NAME_LENGTH).arg_true()):
        raise SiftlakeError(
            f"{table.name}, row {table.rows['row'][long_indices[0]]}: "
            f"a class's name is longer than {MAX_CLASS_NAME_LENGTH:,} characters."
        )


def reject_delimited_labels(table: SampleTable, index: int, labels: pl.Series) -> None:
    """Raise SiftlakeError if one of `labels`, which were read from the column at `index`, is evidently several."""
    cells = table.get_column(index)
    plain_labels = labels.filter(labels == cells)  # a list of one element is certainly one class
    if evidence := find_tag_separator(plain_labels, table.normalised_header[index], ()):
        cause = f"is a multi-label cell. {MULTI_LABEL_ADVICE} If it is one class, join its words with `_`."
        raise create_cell_error(table, index, cells == evidence.example, cause)


def _read_one_hot_columns(table: SampleTable, indices: list[int]) -> pl.Series:
    flags = table.cells.select(pl.nth(indices).str.to_lowercase().is_in(POSITIVE_CELLS))
    headers = [table.header[index] for index in indices]
    counts = flags.sum_horizontal()
    if len(multi_label_indices := (counts > 1).arg_true()):
        index = multi_label_indices[0]
        classes = [header for header, is_set in zip(headers, flags.row(index), strict=True) if is_set]
        raise SiftlakeError(
            f"{table.name} is multi-label: row {table.rows['row'][index]} has {format_names(classes)}. "
            f"{MULTI_LABEL_ADVICE}"
        )
    choices = (pl.when(flag).then(pl.lit(header)) for flag, header in zip(flags.columns, headers, strict=True))
    return flags.select(pl.coalesce(choices)).to_series()


def _read_label_column(table: SampleTable, index: int) -> pl.Series:
    cells = table.get_column(index)
    labels = cells.str.replace(ONE_ELEMENT_LIST_PATTERN, "${1}${2}${3}").replace("", None)
    for pattern, cause in (
        (SERIALISED_OBJECT_PATTERN, "is a structure, not a class. Export the annotations in their own JSON format."),
        (SERIALISED_LIST_PATTERN, f"is a multi-label cell. {MULTI_LABEL_ADVICE}"),
        (NUMBER_LIST_PATTERN, f"is a list of numbers, such as coordinates or a multi-label cell. {MULTI_LABEL_ADVICE}"),
    ):
        if (is_invalid := labels.str.contains(pattern)).any():
            raise create_cell_error(table, index, is_invalid, cause)
    if not table.has_header and labels.count() >= MIN_FREE_TEXT_ROW_COUNT and labels.drop_nulls().is_unique().all():
        raise SiftlakeError(
            f"{table.name} has no header, and every row has another value, such as {labels.drop_nulls()[0][:60]!r}. "
            "If these are classes, add the header `file,label`."
        )
    return labels


def create_cell_error(table: SampleTable, index: int, is_invalid: pl.Series, cause: str) -> SiftlakeError:
    """Return an error about the first cell that `is_invalid` in the column at `index`."""
    row_index = is_invalid.arg_true()[0]
    cell = table.get_column(index)[row_index]
    return SiftlakeError(
        f"{table.name}, row {table.rows['row'][row_index]}: {cell[:60]!r} in the column {table.header[index]!r} {cause}"
    )
