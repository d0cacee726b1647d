"""`label`: import labels, tags, boxes or masks for samples that are already in the lake."""

from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path

import polars as pl

from siftlake.commands.data import LabelOptions
from siftlake.commands.definition import define_command
from siftlake.errors import SiftlakeError
from siftlake.formats.annotations.schema import ParsedAnnotations
from siftlake.formats.annotations.tag_rules import TagRules
from siftlake.formats.s3_staging import fetch_local_copy
from siftlake.lake.store import Lake, LakeLike
from siftlake.lake.writing import DatasetOutcome, Run, begin_run
from siftlake.media.files import resolve_location
from siftlake.pipelines.datasets.dataset_scope import open_dataset
from siftlake.pipelines.datasets.source_listing import unpack_label_source
from siftlake.pipelines.labels.annotation_import import AnnotationCounts, AnnotationImporter
from siftlake.pipelines.labels.frame_labels import FrameLabelImporter, check_margin
from siftlake.pipelines.labels.label_files import get_annotation_root, is_label_table, read_annotation_source
from siftlake.pipelines.labels.label_writer import LabelCounts
from siftlake.pipelines.labels.provenance import LabelProvenance
from siftlake.pipelines.labels.table_import import TableInput, import_table
from siftlake.pipelines.splits.automatic import update_splits


@dataclass(frozen=True, kw_only=True)
class LabelResult(DatasetOutcome):
    labels: LabelCounts  # counts of class labels and tags
    annotations: AnnotationCounts | None = None  # counts of boxes and masks; None for a table of class labels


def _validate_options(options: LabelOptions) -> None:
    check_margin(options.margin)
    _get_tag_rules(options)


def _get_tag_rules(options: LabelOptions) -> TagRules:
    return TagRules.from_options(options.task, options.separator, options.blank_is_empty)


@define_command(LabelOptions, _validate_options)
def label(lake: LakeLike, options: LabelOptions) -> LabelResult:
    """Import a label table, an annotation file or a directory of annotations. A repeated import adds nothing.

    In Python, `file` may also be a Polars or pandas data frame, which is read like a table.
    Labels imported with `review` take precedence over all others, and `audit` does not flag them again. Predictions
    with confidence scores, and suggestions that return unedited from a labelling tool, become labels only with
    `accept_suggestions`. With `queued`, a table labels only the samples in the queue. `margin` and `keep_disputed`
    are as in `ingest`. Cells with several classes are read as tags, unless `task` is classify.
    """
    lake, dataset = open_dataset(lake, options.dataset)
    source = _fetch_source(lake, options)
    file_name = Path(source.location).name or source.path.name
    provenance = LabelProvenance(file_name, options.label_set, options.annotator, options.review)
    settings = {
        "file": source.location,
        "column": options.column,
        "task": options.task,
        "separator": options.separator,
        "blank_is_empty": options.blank_is_empty,
        "accept_suggestions": options.accept_suggestions,
        "queued": options.queued,
        "margin": options.margin,
        "keep_disputed": options.keep_disputed,
        **asdict(provenance),
    }
    with begin_run(lake, "label", dataset, settings, ("samples", "labels", "annotations"), options.progress) as run:
        if source.frame or is_label_table(source.path, options.column):
            label_counts, annotation_counts = _import_table(run, source, provenance, options)
        else:
            label_counts, annotation_counts = _import_annotations(run, source.path, provenance, options)
        split_notes = update_splits(run, options.label_set)
        return run.finish(
            LabelResult(dataset=dataset, labels=label_counts, annotations=annotation_counts, split_notes=split_notes)
        )


def _fetch_source(lake: Lake, options: LabelOptions) -> TableInput:
    if not isinstance(options.file, str | PathLike):
        return TableInput.from_argument(options.file)
    path = fetch_local_copy(unpack_label_source(lake, options.file, options.progress))
    return TableInput(path, resolve_location(options.file))


def _import_table(
    run: Run, source: TableInput, provenance: LabelProvenance, options: LabelOptions
) -> tuple[LabelCounts, AnnotationCounts | None]:
    FrameLabelImporter(options.margin, options.keep_disputed).check_options_apply([])
    label_counts, annotation_counts = import_table(
        run,
        source,
        options.column,
        provenance,
        tag_rules=_get_tag_rules(options),
        queued_only=options.queued,
        accept_suggestions=options.accept_suggestions,
    )
    return label_counts or LabelCounts(), annotation_counts


def _import_annotations(
    run: Run, path: Path, provenance: LabelProvenance, options: LabelOptions
) -> tuple[LabelCounts, AnnotationCounts | None]:
    if options.queued:
        raise SiftlakeError(f"--queued applies only to a label table, and {path.name} is not one.")
    options.progress("Reading annotations", 0, 0)
    samples = run.get_snapshot().query_frame(
        "SELECT id, path, origin, split FROM _present LEFT JOIN _current_splits ON id = sample_id ORDER BY path"
    )
    annotations = read_annotation_source(path, samples.with_columns(id="origin"))
    frame_labels = FrameLabelImporter(options.margin, options.keep_disputed)
    frame_labels.check_options_apply(annotations)
    importer = AnnotationImporter(
        run,
        samples,
        get_annotation_root(path),
        provenance,
        frame_labels,
        accept_suggestions=options.accept_suggestions,
        tag_rules=_get_tag_rules(options),
        progress=options.progress,
    )
    label_counts, annotation_counts = importer.import_annotations(annotations, path)
    if not importer.matched_count:
        mismatch = _describe_name_mismatch(annotations, samples)
        raise SiftlakeError(
            f"{path.name} names no sample of {run.record.dataset!r}{mismatch}. Ingest its images first."
        )
    return label_counts or LabelCounts(), annotation_counts


def _describe_name_mismatch(annotations: list[ParsedAnnotations], samples: pl.DataFrame) -> str:
    names = [item.name for parsed in annotations for item in parsed.items]
    names = names or [track.video for parsed in annotations for track in parsed.tracks]
    if not names or not names[0]:
        return ""
    return f": it refers to {names[0]!r}, and the samples have paths such as {samples['path'][0]!r}"
