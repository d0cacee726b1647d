"""Import of the labels, annotations and splits that accompany the files of an ingest."""

from typing import NamedTuple

import polars as pl

from siftlake.commands.data import SourceOptions
from siftlake.formats.paths.directory_layout import infer_directory_layout
from siftlake.formats.paths.listing import FileListing
from siftlake.lake.writing import Run
from siftlake.pipelines.ingestion.candidate_samples import find_samples_located_by, narrow_snapshot
from siftlake.pipelines.ingestion.label_sources import LabelSources
from siftlake.pipelines.labels.annotation_import import AnnotationCounts, AnnotationImporter
from siftlake.pipelines.labels.frame_labels import FrameLabelImporter
from siftlake.pipelines.labels.import_counts import add_counts
from siftlake.pipelines.labels.label_import import import_class_directories
from siftlake.pipelines.labels.label_writer import LabelCounts, declare_splits
from siftlake.pipelines.labels.provenance import LabelProvenance
from siftlake.pipelines.labels.table_import import import_table


class ImportCounts(NamedTuple):
    labels: LabelCounts | None
    annotations: AnnotationCounts | None
    declared_splits: dict[str, int]  # the sample count of each split

    @property
    def has_labels(self) -> bool:
        """Whether any source had classes, boxes or masks."""
        return bool(
            (self.labels and (self.labels.classes or self.labels.without_tags))
            or (self.annotations and self.annotations.classes)
        )


def find_listed_samples(run: Run, listing: FileListing, located_ids: pl.Series | None) -> pl.DataFrame:
    """Return a row for each sample that is a file in `listing` or a frame of one.

    The columns are `sample_id`; its `path` and `origin` in this listing; the path of its `file`; and `needs_split`,
    which is true if the sample has no declared split or this run changed its path. `located_ids` is the result of
    `find_samples_at` for the listing, from before the run's writes.
    """
    snapshot = run.get_snapshot()
    return narrow_snapshot(snapshot, located_ids, find_samples_located_by(snapshot, run.record.id)).query_frame(
        """
        WITH recorded AS (
            SELECT id, origin, path, bytes FROM _still_images WHERE NOT gone
            UNION ALL SELECT id, origin, path, bytes FROM _video_files WHERE NOT gone
        ), same_origin AS (SELECT id, origin, files.path FROM files JOIN recorded USING (origin)
        ), listed AS (
            SELECT id, origin, path FROM same_origin
            UNION SELECT id, duplicates.origin, path
            FROM (FROM files ANTI JOIN same_origin USING (origin)) duplicates JOIN recorded USING (path, bytes)
        ), declared_and_unmoved AS (
            SELECT sample_id FROM _locations SEMI JOIN (FROM _splits WHERE declared) USING (sample_id)
            GROUP BY sample_id
            HAVING arg_max(path, (seq, written_at)) = arg_max(path, (seq, written_at)) FILTER (run <> ?)
        )
        SELECT present.id AS sample_id, listed.path AS file, listed.path || frame_suffix AS path,
               listed.origin || frame_suffix AS origin, present.id NOT IN (FROM declared_and_unmoved) AS needs_split
        FROM listed JOIN (
            SELECT id, coalesce(video, id) AS file_id,
                   if(video IS NULL, '', '/' || parse_filename(path)) AS frame_suffix
            FROM _present
        ) present ON present.file_id = listed.id ORDER BY 3""",
        run.record.id,
        files=pl.concat([listing.files, listing.videos]),
    )


def import_source_labels(
    run: Run, samples: pl.DataFrame, sources: LabelSources, options: SourceOptions
) -> ImportCounts:
    """Import `sources` for `samples`, the rows from `find_listed_samples`.

    Splits are declared by directory names, then by annotation files, then by a table; the last takes precedence.
    """
    if samples.is_empty():
        return ImportCounts(None, None, {})
    layout = samples.join(infer_directory_layout(samples["file"].unique()), left_on="file", right_on="path")
    declare_splits(run, layout.filter("needs_split"))
    label_counts = annotation_counts = None
    if sources.annotations:
        importer = AnnotationImporter(
            run,
            layout.rename({"sample_id": "id"}),
            sources.annotation_root,
            LabelProvenance("", options.label_set),
            FrameLabelImporter(options.margin, options.keep_disputed),
            overrides_splits=True,
            tag_rules=sources.tag_rules,
            progress=options.progress,
        )
        label_counts, annotation_counts = importer.import_annotations(sources.annotations, sources.annotation_location)
    for table in sources.tables:
        provenance = LabelProvenance(table.path.name, options.label_set)
        table_labels, table_annotations = import_table(
            run, table, options.column, provenance, tag_rules=sources.tag_rules
        )
        label_counts = add_counts(label_counts, table_labels)
        annotation_counts = add_counts(annotation_counts, table_annotations)
    if sources.uses_class_directories:
        label_counts = import_class_directories(run, layout, options.label_set)
    split_counts = narrow_snapshot(run.get_snapshot(), samples["sample_id"]).query_frame(
        """
        SELECT split, count(*) FROM _current_splits SEMI JOIN listed USING (sample_id)
        WHERE declared GROUP BY ALL ORDER BY 2 DESC, 1""",
        listed=samples.select("sample_id"),
    )
    return ImportCounts(label_counts, annotation_counts, dict(split_counts.iter_rows()))
