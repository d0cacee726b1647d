"""Converts a table of class labels, tags or metadata into one row per sample and annotator."""

import hashlib
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field

import polars as pl

from siftlake.formats.annotations.tag_rules import TagRules
from siftlake.formats.tables.class_spelling import SpellingReport, resolve_spellings
from siftlake.formats.tables.headers import LABEL_HEADERS
from siftlake.formats.tables.label_cells import read_labels
from siftlake.formats.tables.label_columns import ColumnRoles, assign_column_roles, encode_metadata
from siftlake.formats.tables.prediction_scores import find_scored_rows
from siftlake.formats.tables.sample_table import SampleTable
from siftlake.formats.tables.tag_cells import TAG_LIST, TagCells, read_tags
from siftlake.formats.tables.time_columns import TimeColumns
from siftlake.media.timeline import Seconds

DIGEST_BATCH_ROW_COUNT = 100_000


@dataclass(frozen=True)
class RowProblem:
    """A row of a label table that was skipped."""

    row: int  # the row number in a spreadsheet, from 1
    name: str  # the cell that names the sample
    reason: str  # why the row was skipped


@dataclass(frozen=True)
class VideoLookup:
    """The videos that a table's rows may name, by the ids that the NameMatcher has for them."""

    times: Mapping[str, Seconds] = field(default_factory=dict)  # the timestamp of every frame
    # The columns video, frame and sample_id, for the frames that are samples.
    frames: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=["video"]))


@dataclass(frozen=True)
class LabelTable:
    # The columns sample_id, annotator, label and tags (null if blank), and meta (the other cells as JSON).
    rows: pl.DataFrame
    problems: list[RowProblem]
    columns: list[str]  # the header of the label column, those of one-hot columns, or none
    metadata_columns: list[str]
    digest: str  # a hash of the content, independent of file format, file name and row order
    unsampled_count: int  # number of rows that select only video frames that are not samples
    spellings: SpellingReport
    prediction_count: int  # number of rows that were skipped because their label has a confidence score
    separator: str | None = None  # at which cells were split into tags
    tag_columns: list[str] | None = None  # the tags that are 0/1 columns; the table says nothing about any other


def read_label_table(
    table: SampleTable,
    label_column: str | None,
    videos: VideoLookup | None = None,
    *,
    known_classes: Mapping[str, str] | None = None,
    accept_predictions: bool = False,
    requires_label: bool = True,
    tag_rules: TagRules | None = None,
) -> LabelTable:
    """Return the labels, tags and metadata of `table`.

    `label_column` is the header of the labels, or None to detect it. `known_classes` is passed to
    `resolve_spellings`, and `requires_label` to `assign_column_roles`. Labels that have a confidence score are skipped
    unless `accept_predictions` is set.
    """
    videos = videos or VideoLookup()
    known_classes = known_classes or {}
    has_videos = table.rows["sample_id"].is_in(list(videos.times)).any()
    tag_rules = tag_rules or TagRules()
    roles = assign_column_roles(
        table, label_column, has_videos=has_videos, requires_label=requires_label, task=tag_rules.task
    )
    tag_indices = roles.label_indices if roles.tag_index is None else [roles.tag_index]
    tag_cells = read_tags(table, tag_indices, tag_rules, known_classes)
    label_indices = [] if tag_cells and roles.tag_index is None else roles.label_indices
    tag_cells = tag_cells or TagCells(pl.Series(dtype=TAG_LIST).clear(len(table.rows)))
    column_indices = list(dict.fromkeys([*roles.label_indices, *tag_indices]))
    rows = table.rows.with_columns(
        label=read_labels(table, label_indices),
        tags=tag_cells.tags,
        meta=encode_metadata(table, roles.metadata_names),
        annotator=roles.read_annotators(table),
    )
    digest = _compute_digest(rows, table, roles)

    is_prediction = (rows["label"].is_not_null() | rows["tags"].is_not_null()) & (not accept_predictions)
    if column_indices:
        is_prediction &= find_scored_rows(table.header, table.cells, column_indices[0], LABEL_HEADERS)
    rows = rows.filter(~is_prediction)
    labels, spellings = resolve_spellings(rows["label"], rows["annotator"], known_classes)
    rows = rows.with_columns(label=labels.replace("", None))
    unsampled_count = 0
    if has_videos:
        time_columns = TimeColumns.from_header(table.header)
        rows, unsampled_count = _expand_video_rows(rows, table.cells.filter(~is_prediction), time_columns, videos)
    rows, problems = _deduplicate_rows(rows)
    headers = [table.header[index] for index in label_indices or tag_indices]
    metadata_headers = list(roles.metadata_names.values())
    prediction_count = int(is_prediction.sum())
    return LabelTable(
        rows,
        problems,
        headers,
        metadata_headers,
        digest,
        unsampled_count,
        spellings,
        prediction_count,
        tag_cells.separator,
        tag_cells.columns,
    )


def _compute_digest(rows: pl.DataFrame, table: SampleTable, roles: ColumnRoles) -> str:
    """Lakes store this hash to recognise a repeated import, so its column names and their order must not change."""
    extra_indices = [index for index in (roles.annotator_index, *roles.time_indices) if index is not None]
    content = rows.select("name", "label", "meta", *(table.get_column(index) for index in extra_indices))
    if rows["tags"].count():
        content = content.with_columns(tags=rows.select("tags").to_struct().struct.json_encode())
    digest = hashlib.sha256()
    for index, batch in enumerate(content.unique().sort(pl.all()).iter_slices(DIGEST_BATCH_ROW_COUNT)):
        digest.update(batch.write_csv(include_header=index == 0).encode())
    return digest.hexdigest()


def _expand_video_rows(
    rows: pl.DataFrame, cells: pl.DataFrame, time_columns: TimeColumns, videos: VideoLookup
) -> tuple[pl.DataFrame, int]:
    """Replace each row that names a video with a row for each selected frame that is a sample.

    Also return the number of rows that select no such frame.
    """
    sampled_frames = {}
    for (video_id,), frames in videos.frames.partition_by("video", as_dict=True).items():
        ordered_frames = frames.sort("frame")
        sampled_frames[video_id] = ordered_frames["frame"].to_list(), ordered_frames["sample_id"].to_list()
    sample_ids = [[matched_id] for matched_id in rows["sample_id"]]
    reasons = rows["reason"].to_list()
    for index, (matched_id, row_cells) in enumerate(zip(rows["sample_id"], cells.iter_rows(), strict=True)):
        if matched_id not in videos.times:
            continue
        frame_range = time_columns.find_frame_range(row_cells, videos.times[matched_id])
        if isinstance(frame_range, str):
            sample_ids[index] = [None]
            reasons[index] = frame_range
        else:
            frame_indices, frame_sample_ids = sampled_frames.get(matched_id, ([], []))
            start, stop = (bisect_left(frame_indices, bound) for bound in frame_range)
            sample_ids[index] = frame_sample_ids[start:stop]
    rows = rows.with_columns(
        sample_id=pl.Series(sample_ids, dtype=pl.List(pl.String)), reason=pl.Series(reasons, dtype=pl.String)
    )
    return rows.filter(pl.col("sample_id").list.len() > 0).explode("sample_id"), sample_ids.count([])


def _deduplicate_rows(rows: pl.DataFrame) -> tuple[pl.DataFrame, list[RowProblem]]:
    """Return one row per sample and annotator, preferably a labelled one, and the unmatched and conflicting rows.

    The tags of all rows for one sample and annotator are combined.
    """
    has_conflict = pl.col("label").drop_nulls().n_unique().over("sample_id", "annotator") > 1
    conflict_reason = pl.when(has_conflict).then(pl.lit("its sample has another label in another row"))
    rows = rows.with_columns(reason=pl.coalesce("reason", conflict_reason))
    skipped_rows = rows.drop_nulls("reason").select("row", "name", "reason").unique(maintain_order=True)
    valid_rows = rows.filter(pl.col("reason").is_null()).sort(pl.col("label").is_null(), maintain_order=True)
    unique_rows = valid_rows.unique(["sample_id", "annotator"], keep="first", maintain_order=True)
    if len(unique_rows) < len(valid_rows) and valid_rows["tags"].count():
        key = ["sample_id", "annotator"]
        all_tags = pl.col("tags").list.explode(empty_as_null=False)
        combined_tags = valid_rows.drop_nulls("tags").group_by(key).agg(all_tags)
        unique_rows = unique_rows.drop("tags").join(combined_tags, key, "left", nulls_equal=True, maintain_order="left")
    problems = [RowProblem(*row) for row in skipped_rows.iter_rows()]
    return unique_rows.select("sample_id", "annotator", "label", "tags", "meta"), problems
