"""A data set as the dashboard shows it: one wide table of its samples, and a preview of each sample."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

import msgspec
import polars as pl

from siftlake.commands.registry import COMMANDS
from siftlake.dashboards.services.cached_reader import CachedReader
from siftlake.errors import InvalidImageError
from siftlake.formats.annotations.schema import NO_TAGS, ImageAnnotation
from siftlake.lake.snapshot import Snapshot, find_referenced_tables, quote_literal
from siftlake.media.mask import RunLengthMask
from siftlake.parallel import map_in_threads
from siftlake.pipelines.datasets.annotation_loading import load_annotations

MAX_META_COLUMNS = 50
MAX_CATEGORY_COUNT = 12  # a numeric `meta` key with no more distinct values than this is treated as categorical
SAMPLES_QUERY = """
    SELECT id, path, split, domain, parse_dirpath(path) AS folder, video, time_s, width, height, brightness, sharpness,
           synthetic, group_id, content_hash, meta::VARCHAR AS meta
    FROM samples ORDER BY path, id"""
META_KEYS_QUERY = f"""
    SELECT DISTINCT unnest(json_keys(patch)) FROM _meta SEMI JOIN _present ON id = sample_id
    ORDER BY 1 LIMIT {MAX_META_COLUMNS}"""
# Aggregates a sample's rows of `labels` or `predictions`; null if none is of the task tag.
TAG_LIST_SQL = f"list_sort(list(DISTINCT coalesce(label, '{NO_TAGS}')) FILTER (task = 'tag'))"
# Each result is joined to the samples. They are cached separately, so a change reruns only the queries that it affects.
LABEL_SET_QUERIES = (
    "SELECT sample_id AS id, label, source, annotator FROM _class_labels WHERE label_set = ?",
    """
    SELECT sample_id AS id, list(DISTINCT label ORDER BY label) FILTER (label IS NOT NULL) AS drawn
    FROM (FROM _annotated WHERE usable AND task <> 'tag' AND label_set = ?)
    LEFT JOIN _class_uses USING (sample_id, label_set, task) GROUP BY 1""",
    f"SELECT sample_id AS id, if(tags = [], ['{NO_TAGS}'], tags) AS tags FROM _tag_sets WHERE label_set = ?",
    f"""
    SELECT sample_id AS id, arg_max(label, confidence) FILTER (task <> 'tag') AS prediction,
           max(confidence) FILTER (task <> 'tag') AS confidence, max(doubt) AS doubt,
           {TAG_LIST_SQL} AS predicted_tags
    FROM predictions WHERE label_set = ? GROUP BY 1""",
    """
    SELECT sample_id AS id, list(DISTINCT kind ORDER BY kind) AS issues FROM _unresolved
    WHERE coalesce(label_set = ?, true) GROUP BY 1""",
    "SELECT sample_id AS id, true AS queued FROM queue WHERE label_set = ?",
)
PREVIEW_COLUMNS = (
    "id", "path", "content_hash", "width", "height", "label", "source", "prediction", "split", "synthetic", "issues",
    "drawn", "tags", "predicted_tags",
)  # fmt: skip
THUMBNAIL_MASK_SIDE = 160

# What the browser needs to render a sample: PREVIEW_COLUMNS, plus `boxes` and `mask` if it is annotated.
type SamplePreview = dict[str, Any]


@dataclass(frozen=True)
class DatasetView:
    """One label set of one data set."""

    reader: CachedReader
    dataset: str
    label_set: str
    version: int = field(init=False, compare=False)  # of the lake, when the view was created

    def __post_init__(self) -> None:
        object.__setattr__(self, "version", self.reader.get_version())

    @property
    def scope(self) -> dict[str, Any]:
        """The keyword arguments that direct a command at this lake, data set and label set."""
        return {"lake": self.reader.lake, "dataset": self.dataset, "label_set": self.label_set}

    def get_job_options(self, command: str) -> dict[str, str]:
        """Return the items of `scope` that are options of `command`."""
        option_names = {option.name for option in fields(COMMANDS[command].options_class)}
        return {name: value for name, value in self.scope.items() if name in option_names}

    def query_frame(self, query: str, *other_parameters: str) -> pl.DataFrame:
        """Return the cached result of `query`, whose first parameter is the label set."""
        return self.reader.query_frame(self.dataset, query, self.label_set, *other_parameters)

    def read_snapshot[T](self, read: Callable[[Snapshot], T]) -> T:
        return self.reader.read_snapshot(self.dataset, read)

    def get_cached[T](self, key: Hashable, tables: Iterable[str], compute: Callable[[], T]) -> T:
        """Return the result of `compute`, cached for this data set and label set until one of `tables` changes."""
        return self.reader.get_cached((key, self.label_set), self.dataset, tables, compute)

    def get_recent[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the result of a user's query, cached for this data set and label set until any run finishes."""
        return self.reader.get_recent((key, self.dataset, self.label_set), self.version, compute)

    def load_table(self) -> pl.DataFrame:
        """Return one row per sample.

        `drawn` lists the classes in a sample's boxes or mask. It is empty for an image that was confirmed to contain
        no object, and null for one without annotations. `tags` and `predicted_tags` have NO_TAGS in place of an empty
        list, so that a filter tells that state from null.
        """

        def join_columns() -> pl.DataFrame:
            read_samples = partial(self.read_snapshot, _read_samples)
            table = self.reader.get_cached("samples", self.dataset, find_referenced_tables(SAMPLES_QUERY), read_samples)
            for query in LABEL_SET_QUERIES:
                columns = self.query_frame(query).with_columns(pl.col("^drawn$").fill_null([]))
                table = table.join(columns, on="id", how="left", maintain_order="left")
            return table.with_columns(pl.col("queued").fill_null(False))

        tables = find_referenced_tables(" ".join([SAMPLES_QUERY, *LABEL_SET_QUERIES]))
        return self.get_cached("table", tables, join_columns)

    def load_rows(self, sample_ids: Sequence[str]) -> pl.DataFrame:
        """Return the table's rows for `sample_ids`, in that order. Unknown ids are omitted."""
        requested = pl.DataFrame({"id": list(sample_ids)}, {"id": pl.String})
        return requested.join(self.load_table(), on="id", maintain_order="left")

    def list_classes(self, task: str | None = None) -> list[str]:
        """Return the class names of `task`, or of all tasks, ordered by class id."""
        rows = self.query_frame("SELECT label, task FROM _classes WHERE live AND label_set = ? ORDER BY task, class_id")
        return (rows.filter(task=task) if task else rows)["label"].unique(maintain_order=True).to_list()

    def list_subsets(self) -> list[str]:
        """Return the sorted names of the data set's saved subsets."""
        return self.reader.query_frame(self.dataset, "SELECT name FROM subsets ORDER BY name")["name"].to_list()

    def load_previews(self, sample_ids: Sequence[str], mask_side: int = THUMBNAIL_MASK_SIDE) -> list[SamplePreview]:
        """Return a preview of each sample, with masks of at most `mask_side` pixels, and prefetch the thumbnails."""
        rows = self.load_rows(sample_ids)
        self.reader.load_thumbnails(rows["content_hash"])
        annotated_ids = tuple(rows.drop_nulls("drawn")["id"])

        def load_overlays() -> dict[str, dict[str, Any]]:
            annotations = self.load_annotations(annotated_ids)
            overlays = map_in_threads(partial(encode_overlay, mask_side=mask_side), annotations.values())
            return dict(zip(annotations, overlays, strict=True))

        version = self.reader.get_table_versions(self.dataset, ("annotations", "class_maps", "object_tracks", "splits"))
        key = annotated_ids, mask_side, self.dataset, self.label_set
        overlays_by_id = self.reader.get_recent(key, version, load_overlays)
        return [row | overlays_by_id.get(row["id"], {}) for row in rows.select(PREVIEW_COLUMNS).to_dicts()]

    def load_annotations(self, sample_ids: Sequence[str]) -> dict[str, ImageAnnotation]:
        if not sample_ids:
            return {}
        unique_ids = pl.Series(sample_ids).unique()
        annotations, _ = self.read_snapshot(lambda snapshot: load_annotations(snapshot, unique_ids, self.label_set))
        return {str(annotation.sample_id): annotation for annotation in annotations}


def build_id_filter(sample_ids: Sequence[str]) -> str:
    """Return an SQL predicate that matches exactly `sample_ids`."""
    return f"id IN (SELECT unnest(string_split({quote_literal(' '.join(sample_ids))}, ' ')))"


def _read_samples(snapshot: Snapshot) -> pl.DataFrame:
    """Return the samples, with a `meta.KEY` column for each key of `meta`."""
    samples = snapshot.query_frame(SAMPLES_QUERY)
    for key in snapshot.query_frame(META_KEYS_QUERY).to_series():
        json_pointer = "/" + key.replace("~", "~0").replace("/", "~1")
        query = "SELECT meta->>?::VARCHAR FROM sample_meta"
        strings = snapshot.query_frame(query, json_pointer, sample_meta=samples.select("meta")).to_series()
        numbers = strings.cast(pl.Float64, strict=False)
        is_numeric = numbers.count() == strings.count() and numbers.n_unique() > MAX_CATEGORY_COUNT
        samples = samples.with_columns((numbers if is_numeric else strings).alias(f"meta.{key}"))
    return samples.drop("meta")


def encode_overlay(annotation: ImageAnnotation, mask_side: int) -> dict[str, Any]:
    """Return the `boxes` and `mask` of a preview."""
    try:
        mask = annotation.mask and RunLengthMask.from_values(annotation.mask.load(), annotation.mask.legend, mask_side)
    except InvalidImageError:  # `siftlake check` reports the damaged file
        mask = None
    return dict(msgspec.to_builtins({"boxes": annotation.shapes, "mask": mask}))
