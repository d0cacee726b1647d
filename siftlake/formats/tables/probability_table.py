"""Reads a classifier's output from a table: a column per class, a list of probabilities, or a class and its score."""

import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from siftlake.errors import SiftlakeError, format_names
from siftlake.formats.paths.escaping import normalise_class_name
from siftlake.formats.tables.headers import LABEL_HEADERS, is_metadata_header
from siftlake.formats.tables.prediction_scores import PREDICTION_HEADER, is_score_name
from siftlake.formats.tables.reader import find_column
from siftlake.formats.tables.sample_table import SampleTable

_AFFIX = r"(?:p|prob|probs|proba|probability|score|conf|confidence)"
# `prob_cat`, `P(cat)`, `cat_score`, `class_0`
AFFIXED_HEADER = re.compile(rf"(?i){_AFFIX}(?:[(\[](.+)[)\]]|[_ :.-]+(.+))|(.+?)[_ :.-]+{_AFFIX}|class[_ ]?(\d+)")
SUMMARY_HEADER = re.compile(
    r"(?:y|true|gt|given)?(?:label|class|target|true|truth|pred)?(?:id|idx|index)?|entropy|margin|loss|doubt|rank"
    r"|uncertainty|correct|frame|times?"
)
LIST_HEADERS = ("probabilities", "probs", "proba", "predprobs", "scores", "softmax")
SUM_TOLERANCE = 0.02
ROUNDING_TOLERANCE = 0.005  # per class, for probabilities that were written with two decimals


class ClassProbabilities(NamedTuple):
    """The probabilities of each distinct name in a table."""

    rows: pl.DataFrame  # as `SampleTable.rows`
    classes: list[str]  # as written: names, or numbers from 0
    values: NDArray[np.float64]  # (rows, classes)
    is_complete: bool = True  # False if only the most probable classes are listed, so that a row may sum to less than 1


def read_probabilities(table: SampleTable, known_classes: Collection[str], is_exclusive: bool) -> ClassProbabilities:
    """Return the probabilities in `table`, or raise SiftlakeError. `is_exclusive` is False for tags.

    A column that is named after one of `known_classes` is never taken for metadata.
    """
    names = table.normalised_header
    if (list_index := find_column(names, LIST_HEADERS)) is not None and table.get_column(list_index)[0].startswith("["):
        return _read_list_column(table, list_index, is_exclusive)
    columns = _find_class_columns(table, {name.casefold() for name in known_classes})
    label_index = find_prediction_column(table)
    score_index = next((index for index, name in enumerate(names) if is_score_name(name)), None)
    if label_index is None and score_index is not None:
        label_index = find_column(names, LABEL_HEADERS)
    if len(columns) < 2 and label_index is not None:
        return _read_listed_classes(table, label_index, score_index)
    if not columns:
        raise SiftlakeError(
            f"{table.name} has no predictions in the columns {format_names(table.header)}. It needs a column of "
            "probabilities for each class, the columns `prediction` and `confidence`, or boxes with a `score`."
        )
    values = np.column_stack([_parse_numbers(table, index) for index in columns])
    return validate_probabilities(table.name, table.rows, list(columns.values()), values, is_exclusive)


def find_prediction_column(table: SampleTable) -> int | None:
    """Return the index of a column such as `prediction`, which takes precedence over one such as `label`."""
    names = (name.removeprefix("y") for name in table.normalised_header)  # `y_pred`
    return next(
        (index for index, name in enumerate(names) if PREDICTION_HEADER.fullmatch(name) and name != "model"), None
    )


def validate_probabilities(
    source_name: str, rows: pl.DataFrame, classes: list[str], values: NDArray[np.float64], is_exclusive: bool
) -> ClassProbabilities:
    """Return `values` as fractions. Raise SiftlakeError, naming the row, unless they are probabilities."""
    sums = values.sum(axis=1)
    if is_exclusive and abs(np.median(sums) - 100) < 100 * SUM_TOLERANCE:
        values, sums = values / 100, sums / 100
    is_valid = ((values >= 0) & (values <= 1 + 1e-6)).all(axis=1)
    is_complete = is_exclusive and len(classes) > 1
    if is_complete:
        is_valid &= abs(sums - 1) <= min(0.2, max(SUM_TOLERANCE, ROUNDING_TOLERANCE * len(classes)))
    if not is_valid.all():
        index = int(is_valid.argmin())
        raise SiftlakeError(
            f"In {source_name}, the values of {rows['name'][index]!r} for the classes {format_names(classes, 5)} are "
            f"not probabilities: they range from {values[index].min():g} to {values[index].max():g}, and sum to "
            f"{sums[index]:g}. Apply softmax to logits, or pass --task tag for independent probabilities."
        )
    return ClassProbabilities(rows, classes, values.clip(max=1), is_complete)


def _find_class_columns(table: SampleTable, known_names: set[str]) -> dict[int, str]:
    """Return the class of each column of probabilities, by column index."""
    plain_columns, affixed_columns = {}, {}
    for index, (header, name) in enumerate(zip(table.header, table.normalised_header, strict=True)):
        if index == table.sample_index or not header:
            continue
        is_known = header.casefold() in known_names
        if not is_known and (is_score_name(name) or 2 * _cast_numbers(table, index).count() <= len(table.rows)):
            continue
        if not is_known and (match := AFFIXED_HEADER.fullmatch(header)):
            affixed_columns[index] = normalise_class_name(match[match.lastindex or 0])
        elif is_known or not (
            SUMMARY_HEADER.fullmatch(name) or PREDICTION_HEADER.fullmatch(name) or is_metadata_header(name)
        ):
            plain_columns[index] = normalise_class_name(header)
    if len(affixed_columns) > 1 or not plain_columns:
        return affixed_columns
    return plain_columns


def _cast_numbers(table: SampleTable, index: int) -> pl.Series:
    return table.get_column(index).str.strip_chars_end(" %").str.replace(",", ".").cast(pl.Float64, strict=False)


def _parse_numbers(table: SampleTable, index: int) -> NDArray[np.float64]:
    numbers = _cast_numbers(table, index)
    if len(invalid_rows := (~numbers.is_finite()).fill_null(True).arg_true()):
        row, cell = table.rows["row"][invalid_rows[0]], table.get_column(index)[invalid_rows[0]]
        raise SiftlakeError(f"{table.name}, row {row}: {table.header[index]!r} is {cell!r}, which is not a number.")
    return numbers.to_numpy()


def _read_list_column(table: SampleTable, index: int, is_exclusive: bool) -> ClassProbabilities:
    lists = table.get_column(index).str.extract_all(r"[^\s,;\[\]]+").cast(pl.List(pl.Float64), strict=False)
    lengths = lists.list.len()
    if len(odd_rows := (lengths != max(1, lengths[0])).arg_true()):
        raise SiftlakeError(
            f"{table.name}, row {table.rows['row'][odd_rows[0]]} has {lengths[odd_rows[0]]} probabilities, and the "
            f"first has {lengths[0]}."
        )
    values = lists.explode().to_numpy().reshape(len(lists), -1)
    return validate_probabilities(table.name, table.rows, list(map(str, range(lengths[0]))), values, is_exclusive)


def _read_listed_classes(table: SampleTable, label_index: int, score_index: int | None) -> ClassProbabilities:
    """Read one or several rows per sample, each with a class. Without scores, each class is certain."""
    labels = table.get_column(label_index)
    if len(empty_rows := (labels == "").arg_true()):
        raise SiftlakeError(f"{table.name}, row {table.rows['row'][empty_rows[0]]} has no class.")
    scores = np.ones(len(labels)) if score_index is None else _parse_numbers(table, score_index)
    scores = scores / 100 if np.median(scores) > 1 else scores
    rows = table.rows.unique("name", keep="first", maintain_order=True)
    classes = labels.unique().sort()
    row_indices = table.rows["name"].cast(pl.Enum(rows["name"])).to_physical().to_numpy()
    class_indices = labels.cast(pl.Enum(classes)).to_physical().to_numpy()
    values = np.zeros((len(rows), len(classes)))
    values[row_indices, class_indices] = scores
    if len(conflicts := np.flatnonzero(values[row_indices, class_indices] != scores)):
        raise SiftlakeError(f"{table.name} has two scores for one class of {table.rows['name'][int(conflicts[0])]!r}.")
    return validate_probabilities(table.name, rows, list(map(normalise_class_name, classes)), values, False)
