"""Assigns a role to each column of a label table, apart from its sample column."""

import json
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import polars as pl

from siftlake.errors import SiftlakeError, format_names
from siftlake.formats.tables.class_spelling import normalise_whitespace
from siftlake.formats.tables.headers import (
    ANNOTATOR_HEADERS,
    DISPLAY_ONLY_HEADERS,
    LABEL_HEADERS,
    SECONDARY_LABEL_HEADER,
    TAG_HEADER,
    is_metadata_header,
)
from siftlake.formats.tables.label_cells import is_indicator_column
from siftlake.formats.tables.prediction_scores import is_score_name
from siftlake.formats.tables.reader import normalise_header
from siftlake.formats.tables.sample_table import SampleTable
from siftlake.formats.tables.tag_cells import is_list_column
from siftlake.formats.tables.time_columns import TIME_HEADERS
from siftlake.tasks import CLASSIFY, TAG


class AmbiguousLabelError(SiftlakeError):
    """A table has columns that may hold classes, and none that certainly does."""

    def __init__(self, message: str, likely_header: str | None) -> None:
        super().__init__(message)
        self.likely_header = likely_header  # of the first such column whose values repeat


@dataclass(frozen=True)
class ColumnRoles:
    """The column indices of a table, apart from those of its samples and geometry."""

    label_indices: list[int]  # none in a table of metadata, and several for one-hot columns
    annotator_index: int | None
    time_indices: list[int]
    metadata_names: dict[int, str]  # column index -> header
    tag_index: int | None = None  # of a column whose header shows that it holds tags

    def read_annotators(self, table: SampleTable) -> pl.Expr:
        """Return each row's annotator, or null."""
        if self.annotator_index is None:
            return pl.lit(None, pl.String)
        return normalise_whitespace(pl.lit(table.get_column(self.annotator_index))).replace("", None)


def assign_column_roles(
    table: SampleTable,
    label_column: str | None,
    *,
    has_videos: bool,
    geometry_indices: Collection[int] = (),
    requires_label: bool = True,
    task: str | None = None,
) -> ColumnRoles:
    """Return the roles of the columns. Time columns are metadata unless the table `has_videos`.

    Without `requires_label`, a table whose label column is ambiguous is read as metadata. `task` is classify or tag
    if the user named one.
    """
    header = table.header
    names = {
        index: name
        for index, name in enumerate(table.normalised_header)
        if header[index] != label_column and index != table.sample_index
    }
    annotator_index = next((index for index, name in names.items() if name in ANNOTATOR_HEADERS), None)
    time_indices = [index for index, name in names.items() if name in TIME_HEADERS] if has_videos else []
    assigned_indices = {table.sample_index, annotator_index, *time_indices, *geometry_indices}
    remaining = {index: name for index, name in enumerate(header) if name and index not in assigned_indices}
    tag_index = None if geometry_indices or label_column is not None else _find_tag_column(table, remaining, task)
    try:
        if tag_index is None:
            label_indices = _find_label_columns(table, remaining, label_column, has_geometry=bool(geometry_indices))
        else:
            del remaining[tag_index]
            label_indices = [index for index in remaining if names[index] in LABEL_HEADERS and task != TAG][:1]
    except AmbiguousLabelError:
        if requires_label:
            raise
        label_indices = []
    ignored_headers = DISPLAY_ONLY_HEADERS if table.normalised_header[table.sample_index] == "sampleid" else ()
    metadata_names = {
        index: name
        for index, name in remaining.items()
        if index not in label_indices and normalise_header(name) not in ignored_headers
    }
    if not (label_indices or metadata_names or geometry_indices) and tag_index is None and requires_label:
        raise SiftlakeError(f"{table.name} has no column of labels. Add one called `label`.")
    if repeated_names := [name for name, count in Counter(metadata_names.values()).items() if count > 1]:
        raise SiftlakeError(f"{table.name} has several columns called {format_names(repeated_names)}. Rename them.")
    return ColumnRoles(label_indices, annotator_index, time_indices, metadata_names, tag_index)


def _find_tag_column(table: SampleTable, candidates: Collection[int], task: str | None) -> int | None:
    """Return the index of the column `tags`. Beside a label column, it is metadata unless its cells are lists."""
    names = {table.normalised_header[index]: index for index in candidates}
    if TAG_HEADER not in names or task == CLASSIFY:
        return None
    index = names[TAG_HEADER]
    is_secondary = task != TAG and not names.keys().isdisjoint(LABEL_HEADERS)
    return index if not is_secondary or is_list_column(table.get_column(index)) else None


def _find_label_columns(
    table: SampleTable, candidates: dict[int, str], label_column: str | None, *, has_geometry: bool
) -> list[int]:
    """`candidates` maps the index of each column that has no other role to its header."""
    names = {index: table.normalised_header[index] for index in candidates}
    if label_column is not None:
        matches = [index for index, name in candidates.items() if name == label_column]
        matches = matches or [index for index, name in names.items() if name and name == normalise_header(label_column)]
        if len(matches) != 1:
            raise SiftlakeError(
                f"{table.name} has no single column {label_column!r}. "
                f"Pass --column with one of {format_names(candidates.values())}."
            )
        return matches
    matches = [index for index, name in names.items() if name in LABEL_HEADERS or not table.has_header]
    if len(matches) == 1:
        return matches
    unknown_indices = [index for index, name in names.items() if not (is_metadata_header(name) or is_score_name(name))]
    if not matches and (indices := _infer_label_columns(table, unknown_indices, has_geometry)) is not None:
        return indices
    indices = matches or unknown_indices
    ranked_indices = sorted(indices, key=lambda index: not SECONDARY_LABEL_HEADER.fullmatch(names[index]))
    columns = ((candidates[index], table.get_column(index)) for index in ranked_indices)
    likely_header = next((header for header, cells in columns if cells.n_unique() <= max(2, len(cells) // 2)), None)
    raise AmbiguousLabelError(
        f"{table.name} has {'several label columns' if matches else 'no label column'}. "
        f"Pass --column with one of {format_names(candidates[index] for index in indices)}, if it holds the classes. "
        "To import only metadata, name the file `metadata`.",
        likely_header,
    )


def _infer_label_columns(table: SampleTable, indices: list[int], has_geometry: bool) -> list[int] | None:
    """Choose among the columns at `indices`, which have no known role. Return None if that would be a guess."""
    names = table.normalised_header
    label_like_indices = [
        index
        for index in indices
        if SECONDARY_LABEL_HEADER.fullmatch(names[index]) or (has_geometry and names[index] == "name")
    ]
    if len(label_like_indices) == 1 and (has_geometry or len(indices) == 1):
        return label_like_indices
    if has_geometry:
        has_text = any(table.get_column(index).str.contains(r"\pL").any() for index in indices)
        return None if has_text or label_like_indices else []
    indicator_indices = [index for index in indices if is_indicator_column(table.get_column(index))]
    if len(indicator_indices) > 1 and set(label_like_indices) <= set(indicator_indices):
        return indicator_indices
    return None if indices else []


def encode_metadata(table: SampleTable, names: Mapping[int, str]) -> pl.Series:
    """Return each row's non-empty cells in the columns `names` as JSON, formatted like `json.dumps`."""
    members = [pl.lit(None, pl.String)]
    for index, name in sorted(names.items(), key=lambda entry: entry[1]):
        cell = pl.nth(index)
        quoted_cell = pl.struct(value=cell).struct.json_encode().str.strip_prefix('{"value":').str.strip_suffix("}")
        members.append(pl.when(cell != "").then(f"{json.dumps(name, ensure_ascii=False)}: " + quoted_cell))
    objects = "{" + pl.concat_str(members, separator=", ", ignore_nulls=True) + "}"
    return table.cells.with_columns(meta=objects)["meta"]
