"""Import of a table, whose rows are class labels, tags, metadata, boxes or run-length masks."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Self

import polars as pl

from siftlake.errors import SiftlakeError
from siftlake.formats.annotations.tag_rules import TagRules
from siftlake.formats.paths.name_matcher import NameMatcher
from siftlake.formats.s3_staging import fetch_local_copy
from siftlake.formats.tables.geometry_table import GeometryTable
from siftlake.formats.tables.label_table import VideoLookup, read_label_table
from siftlake.formats.tables.reader import FrameTable
from siftlake.formats.tables.sample_table import SampleTable, read_sample_table
from siftlake.lake.writing import Run
from siftlake.media.files import resolve_location
from siftlake.pipelines.datasets.annotation_loading import load_classes
from siftlake.pipelines.labels.annotation_import import AnnotationCounts, AnnotationImporter
from siftlake.pipelines.labels.class_names import load_known_classes
from siftlake.pipelines.labels.frame_labels import FrameLabelImporter
from siftlake.pipelines.labels.label_import import import_label_table
from siftlake.pipelines.labels.label_writer import LabelCounts
from siftlake.pipelines.labels.provenance import LabelProvenance
from siftlake.pipelines.labels.sample_lookup import (
    load_frame_times,
    load_sample_files,
    load_sampled_frames,
    load_video_files,
)
from siftlake.pipelines.labels.tag_writer import load_tag_rules
from siftlake.tasks import SEGMENT


@dataclass(frozen=True)
class TableInput:
    """A file or a data frame that may be a table."""

    path: Path  # the local file; for a data frame, the name by which the lake records its imports
    location: str  # the absolute path or URL
    frame: FrameTable | None = None
    is_discovered: bool = False  # it came with the images, so it may hold only metadata

    @classmethod
    def from_argument(cls, argument: object) -> Self:
        """`argument` is a path, a URL or a data frame."""
        if isinstance(argument, str | PathLike):
            return cls(fetch_local_copy(argument), resolve_location(argument))
        return cls(Path(FrameTable.name), FrameTable.name, FrameTable.from_frame(argument))

    @property
    def requires_label(self) -> bool:
        return not (self.is_discovered or self.path.stem.lower() == "metadata")

    def read_table(
        self, matcher: NameMatcher, column: str | None, videos: VideoLookup, max_row_count: int | None = None
    ) -> SampleTable:
        return read_sample_table(
            self.frame or self.path,
            matcher,
            locations=[] if self.frame else [self.location, str(self.path)],
            label_column=column,
            video_ids=videos.times,
            max_row_count=max_row_count,
        )


def import_table(
    run: Run,
    source: TableInput,
    column: str | None,
    provenance: LabelProvenance,
    *,
    tag_rules: TagRules,
    queued_only: bool = False,
    accept_suggestions: bool = False,
) -> tuple[LabelCounts | None, AnnotationCounts | None]:
    """Import the table `source`, whose classes are in `column`. Return the counts of its labels or of its geometry."""
    snapshot = run.get_snapshot()
    videos = VideoLookup(load_frame_times(snapshot), load_sampled_frames(snapshot))
    files = pl.concat([load_sample_files(snapshot), load_video_files(snapshot)])
    table = source.read_table(NameMatcher(files), column, videos)
    if geometry := GeometryTable.from_table(table, column, videos.times):
        if queued_only:
            raise SiftlakeError(f"--queued applies only to class labels and tags, and {table.name} has boxes or masks.")
        return None, _import_geometry(run, geometry, source.path, provenance, accept_suggestions)
    labels = read_label_table(
        table,
        column,
        videos,
        known_classes=load_known_classes(snapshot, provenance.label_set),
        accept_predictions=accept_suggestions,
        requires_label=source.requires_label,
        tag_rules=load_tag_rules(snapshot, tag_rules, provenance.label_set),
    )
    del table, files  # frees their memory before the queries
    counts = import_label_table(
        run, labels, source.path, provenance, queued_only=queued_only, accept_suggestions=accept_suggestions
    )
    return counts, None


def _import_geometry(
    run: Run, geometry: GeometryTable, path: Path, provenance: LabelProvenance, accept_suggestions: bool
) -> AnnotationCounts:
    snapshot = run.get_snapshot()
    samples = snapshot.query_frame(
        "SELECT id, path, origin, width, height FROM _present WHERE id IN (FROM named)",
        named=geometry.table.rows.select("sample_id").drop_nulls(),
    )
    mask_classes = [entry for entry in load_classes(snapshot, provenance.label_set) if entry.task == SEGMENT]
    parsed = geometry.read_annotations(samples.select("width", "height", sample_id="id"), mask_classes)
    importer = AnnotationImporter(
        run,
        samples,
        path.parent,
        provenance,
        FrameLabelImporter(None, False),
        accept_suggestions=accept_suggestions,
        overrides_splits=True,
    )
    return importer.import_annotations([parsed], path)[1]
