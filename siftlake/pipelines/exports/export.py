"""`export`: write a selection of samples, with their labels, in a format that other tools read."""

from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import polars as pl

from siftlake import defaults
from siftlake.commands.data import ExportOptions
from siftlake.commands.definition import define_command
from siftlake.errors import InvalidImageError, SiftlakeError, format_names, get_choice
from siftlake.formats.annotations.documents import write_file
from siftlake.formats.annotations.schema import ExportSelection, ImageAnnotation, Suggestion
from siftlake.formats.export_formats import FORMATS, ExportFormat, assign_export_paths, count_export_losses
from siftlake.formats.paths.escaping import is_case_sensitive
from siftlake.formats.task_conversion import restrict_to_tasks, select_export_tasks
from siftlake.lake.queries import load_queued_ids
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.store import LakeLike
from siftlake.media.files import read_original
from siftlake.media.image import decode_image
from siftlake.media.portable import encode_png, make_portable
from siftlake.parallel import map_in_threads
from siftlake.pipelines.datasets.annotation_loading import ImageFile, load_annotations, load_classes
from siftlake.pipelines.datasets.dataset_scope import HOLDOUT_SPLITS, build_selection_filter
from siftlake.pipelines.datasets.output_directory import require_empty_directory, write_directory_atomically
from siftlake.pipelines.datasets.usability import describe_exclusions, drop_unusable, load_withheld_ids
from siftlake.pipelines.embeddings.embed import resolve_encoder_name
from siftlake.pipelines.exports import losses
from siftlake.pipelines.exports.cleaned_objects import clean_exported_objects
from siftlake.pipelines.exports.model import MODEL_FORMATS, ModelExportResult, export_model
from siftlake.pipelines.exports.parquet import write_tables
from siftlake.pipelines.exports.past_versions import ModelData, find_current_originals, load_model_data
from siftlake.pipelines.exports.tags import attach_suggested_tags, omit_withheld_tags
from siftlake.pipelines.exports.validation_split import describe_missing_splits, ensure_validation_split, preview_splits
from siftlake.pipelines.models.loading import open_model_dataset
from siftlake.progress import Progress
from siftlake.tasks import CLASSIFY, TAG


@dataclass(frozen=True)
class ExportResult:
    """The result of exporting samples."""

    dataset: str  # name of the data set
    format: str  # name of the format
    folder: str  # the output directory
    samples: int  # number of samples written
    labels: int  # number of class labels and tags written
    boxes: int  # number of boxes and outlines written
    masks: int  # number of masks written
    suggestions: int  # number of model predictions written as suggestions for a labelling tool
    excluded: dict[str, int]  # exclusion reason -> number of selected samples that were not written
    withheld_labels: int  # written samples whose class label or tags are omitted, because `clean` withholds them
    lost: dict[str, int]  # description of information that the export omits or changes -> count
    skipped: dict[str, str]  # URI of an original that could not be read -> reason
    notes: list[str]  # on a model's data, and on the splits for a format whose trainer requires train and val


def validate_export_options(options: ExportOptions) -> None:
    """Raise SiftlakeError for an unknown format, or for options that the format does not support."""
    get_choice("format", options.format, FORMATS | dict.fromkeys(MODEL_FORMATS))
    selects_samples = options.where or options.queue
    if selects_samples if options.format in MODEL_FORMATS else options.encoder:
        raise SiftlakeError(
            "--encoder goes with --format onnx or timm, and --where, --subset and --queue with the other formats."
        )
    changes_samples = options.as_of is not None or options.queue or options.accepted or options.include_excluded
    if options.format in FORMATS and options.model is not None and changes_samples:
        raise SiftlakeError(
            f"--model with --format {options.format} writes exactly that model's data, so it does not go with "
            "--as-of, --queue, --accepted or --include-excluded."
        )
    if options.format == "folders" and not options.images:
        raise SiftlakeError("--format folders writes only images. Omit --no-images, or use --format csv.")
    if options.format in FORMATS:
        select_export_tasks(options.format, options.task, [])


@define_command(ExportOptions, validate_export_options)
def export(lake: LakeLike, options: ExportOptions) -> ExportResult | ModelExportResult:
    """Write the samples that match `where`, with their labels, to the new or empty directory `folder`.

    `queue` restricts the export to the labelling queue. For a labelling tool, `task` selects the kind of
    annotation; the default is what the label set contains. Labels that `accept` took from a model are written only with
    `accepted`. Samples and labels that `train` would not use are omitted and counted, unless `include_excluded` is set.

    With `as_of`, the samples, labels and splits are those just after that run. With `model`, they are those that the
    model was fitted and scored on, in its label set and as its run read them.

    The formats onnx and timm write `model` (by default the current one) or `encoder` instead of samples.
    The lake is not modified, and the directory is written atomically.
    """
    encoder = resolve_encoder_name(options.encoder)
    snapshot = open_model_dataset(lake, options.dataset, options.model or encoder, None, options.as_of)
    output_directory = require_empty_directory(options.folder)
    if options.format in MODEL_FORMATS:
        return export_model(snapshot, output_directory, encoder, options)
    if options.model is not None:
        return _export_model_data(load_model_data(snapshot, options.model), output_directory, options)
    return _export_samples(snapshot, output_directory, options)


def _export_model_data(data: ModelData, output_directory: Path, options: ExportOptions) -> ExportResult:
    if options.label_set not in (defaults.LABEL_SET, data.label_set):
        raise SiftlakeError(f"{options.model} was trained on the label set {data.label_set!r}. Omit --label-set.")
    samples = data.samples.filter(build_selection_filter(data.snapshot, options.where))
    if samples.is_empty():
        raise SiftlakeError(f"{options.model} was neither fitted nor scored on any of the selected samples.")
    options = replace(options, label_set=data.label_set)
    result = _export_samples(data.snapshot, output_directory, options, samples["id"])
    counts = ", ".join(f"{(samples['split'] == name).sum():,} {name}" for name in ("train", *HOLDOUT_SPLITS))
    notes = [f"This is the data that {options.model} was fitted and scored on, as it was then: {counts}."]
    if data.missing_count:
        notes.append(f"{data.missing_count:,} more of its training samples have been deleted since.")
    return replace(result, notes=notes + result.notes)


def _export_samples(
    snapshot: Snapshot, output_directory: Path, options: ExportOptions, model_sample_ids: pl.Series | None = None
) -> ExportResult:
    """Export the samples that `options` select, or exactly `model_sample_ids` in their own splits."""
    export_format = FORMATS[options.format]
    is_parquet = options.format == "parquet"
    options.progress("Reading labels", 0, 0)
    is_past_version = options.as_of is not None or model_sample_ids is not None
    relocated_originals = find_current_originals(snapshot) if is_past_version and options.images else {}
    if model_sample_ids is None:
        candidates = _select_candidates(snapshot, options)
        split_preview = preview_splits(snapshot, options) if export_format.requires_validation_split else None
        snapshot = split_preview or snapshot
        sample_ids, exclusion_counts = _drop_excluded(snapshot, candidates, options)
    else:
        sample_ids, exclusion_counts, split_preview = model_sample_ids, {}, None
    include_accepted = options.accepted and not export_format.is_labelling_tool  # a tool gets them as suggestions
    items, originals = load_annotations(snapshot, sample_ids, options.label_set, include_accepted)
    originals |= relocated_originals
    withheld_ids = set() if options.include_excluded else _omit_withheld_labels(snapshot, items, options.label_set)
    withheld_tag_ids = set() if options.include_excluded else omit_withheld_tags(items)
    cleaned = clean_exported_objects(snapshot, items, options, can_omit=model_sample_ids is None)
    selection = _build_selection(snapshot, cleaned.items, options)
    selection.lost += cleaned.lost

    if not options.queue:
        selection.lost += losses.count_unmarked_labels(snapshot, sample_ids, selection.tasks, options, include_accepted)
    if not is_parquet:
        selection.lost += losses.count_unmarked_samples(snapshot, sample_ids, options)
        restrict_to_tasks(selection, options.format, options.label_set)
        selection.lost += count_export_losses(selection.items, export_format)
        selection.lost += losses.count_omitted_annotations(snapshot, selection.items, options.label_set)
    if options.images:
        selection.lost += losses.count_scaled_images(snapshot, selection.items)
    if export_format.is_labelling_tool:
        _prepare_for_labelling(snapshot, selection, options)

    notes = []
    if export_format.requires_validation_split and model_sample_ids is not None:
        notes = describe_missing_splits(selection.items)
    elif export_format.requires_validation_split:
        notes = ensure_validation_split(snapshot, selection.items, bool(split_preview))

    with write_directory_atomically(output_directory) as staging_directory:
        assign_export_paths(selection.items, export_format, case_sensitive=is_case_sensitive(staging_directory))
        skipped = {}
        if options.images:
            skipped = _copy_images(selection, originals, export_format, staging_directory, options.progress)
        options.progress("Writing annotations", 0, 0)
        export_format.write(selection, staging_directory)
        if is_parquet:
            write_tables(
                snapshot, selection.items, staging_directory, options.label_set, withheld_ids, withheld_tag_ids
            )

    written_items = selection.items
    omitted_ids = {
        sample_id
        for task, task_ids in ((CLASSIFY, withheld_ids), (TAG, withheld_tag_ids))
        if not options.queue and (is_parquet or task in selection.tasks)
        for sample_id in task_ids
    }
    return ExportResult(
        str(snapshot.dataset),
        options.format,
        str(output_directory),
        samples=len(written_items),
        labels=sum((item.label is not None) + len(item.tags or ()) for item in written_items),
        boxes=sum(len(item.shapes or ()) for item in written_items),
        masks=sum(item.mask is not None for item in written_items),
        suggestions=sum((item.suggestion is not None) + len(item.suggested_tags) for item in written_items),
        excluded=exclusion_counts | cleaned.excluded,
        withheld_labels=sum(item.sample_id in omitted_ids for item in written_items),
        lost={description: count for description, count in selection.lost.items() if count > 0},
        skipped=skipped,
        notes=notes,
    )


def _select_candidates(snapshot: Snapshot, options: ExportOptions) -> pl.DataFrame:
    """Return the `id` of each selected sample, in order."""
    if options.queue:
        samples = pl.DataFrame({"id": pl.Series(load_queued_ids(snapshot, options.label_set), dtype=pl.String)})
    else:
        samples = snapshot.query_frame("SELECT id FROM _present ORDER BY path, id")
    samples = samples.filter(build_selection_filter(snapshot, options.where))
    if samples.is_empty():
        raise SiftlakeError("No matching sample is in the queue. Queue samples with `siftlake select`.")
    return samples


def _drop_excluded(
    snapshot: Snapshot, samples: pl.DataFrame, options: ExportOptions
) -> tuple[pl.Series, dict[str, int]]:
    """Return the ids of the `samples` to write, and the number of omitted samples per exclusion reason."""
    # The queue has no unusable samples, and withheld labels are in it for review.
    if options.include_excluded or options.queue:
        return samples["id"], {}
    # A format that stores only class labels cannot use a sample whose label is withheld.
    tasks = select_export_tasks(options.format, options.task, load_classes(snapshot, options.label_set))
    requires_class_label = tasks == [CLASSIFY] and set(FORMATS[options.format].tasks) <= {CLASSIFY, TAG}
    usable, exclusion_counts = drop_unusable(
        snapshot, samples, options.label_set, requires_class_label=requires_class_label
    )
    if usable.is_empty():
        raise SiftlakeError(
            f"Every selected sample is excluded: {describe_exclusions(exclusion_counts)}. "
            "Pass --include-excluded to export them."
        )
    return usable["id"], exclusion_counts


def _omit_withheld_labels(snapshot: Snapshot, items: list[ImageAnnotation], label_set: str) -> set[str]:
    """Clear the withheld class labels of `items`, and return the ids of all samples that have one."""
    withheld_ids = set(load_withheld_ids(snapshot, label_set))
    for item in items:
        if item.sample_id in withheld_ids:
            item.label = None
    return withheld_ids


def _build_selection(snapshot: Snapshot, items: list[ImageAnnotation], options: ExportOptions) -> ExportSelection:
    classes = load_classes(snapshot, options.label_set)
    allows_empty_label_set = options.queue or FORMATS[options.format].is_labelling_tool or options.format == "parquet"
    if not classes and not allows_empty_label_set:
        _reject_unknown_label_set(snapshot, options.label_set)
    credits = snapshot.query_value("SELECT arg_min(native, seq) FROM _credits WHERE _in_scope(dataset)")
    return ExportSelection(items, classes, select_export_tasks(options.format, options.task, classes), credits)


def _reject_unknown_label_set(snapshot: Snapshot, label_set: str) -> None:
    """Raise if other label sets exist: a mistyped name would otherwise export every sample as unlabelled."""
    if label_sets := sorted({str(class_info.label_set) for class_info in load_classes(snapshot, None)}):
        raise SiftlakeError(
            f"There is no label set {label_set!r}. Pass --label-set with one of {format_names(label_sets)}."
        )


def _prepare_for_labelling(snapshot: Snapshot, selection: ExportSelection, options: ExportOptions) -> None:
    if options.queue:  # a sample's split or its suspect label would bias the annotator
        for item in selection.items:
            item.split = item.label = item.tags = None
    if CLASSIFY in selection.tasks:
        _attach_suggestions(snapshot, selection.items, options.label_set)
    if TAG in selection.tasks:
        attach_suggested_tags(snapshot, selection.items, options.label_set)


def _attach_suggestions(snapshot: Snapshot, items: list[ImageAnnotation], label_set: str) -> None:
    """Set `suggestion` on each unlabelled item that has a predicted class."""
    query = """
        SELECT sample_id, label, confidence, model FROM predictions
        SEMI JOIN (FROM _classes WHERE live AND task = 'classify') USING (label_set, label, task)
        WHERE label_set = ?"""
    predictions = {sample_id: fields for sample_id, *fields in snapshot.query_frame(query, label_set).iter_rows()}
    for item in items:
        if item.label is None and item.sample_id in predictions:
            item.suggestion = Suggestion(*predictions[item.sample_id])


def _copy_images(
    selection: ExportSelection,
    originals: dict[str, ImageFile],
    export_format: ExportFormat,
    output_directory: Path,
    progress: Progress,
) -> dict[str, str]:
    """Write each item's image, and remove from `selection` the items whose original is missing or modified.

    Return the reason for each removed item, by the URI of its original.
    """

    def copy_image(item: ImageAnnotation) -> bool | str:
        """Return whether the image was re-encoded, or the reason that it cannot be read."""
        uri, content_hash = originals[str(item.sample_id)]
        try:
            original_bytes = read_original(uri, content_hash)
            portable_bytes, suffix = make_portable(original_bytes, for_browser=export_format.is_labelling_tool)
        except InvalidImageError as error:
            return str(error)
        if not suffix and uri.endswith(".png") and PurePosixPath(item.name).suffix.lower() != ".png":
            suffix = ".png"  # the lake stores a converted image, such as a 16-bit TIFF, as a PNG
        original_suffix = PurePosixPath(item.name).suffix.lower()
        if (
            not suffix
            and (suffixes := export_format.image_suffixes)
            and suffixes.get(original_suffix) != original_suffix
        ):
            suffix = suffixes.get(original_suffix, ".png")
            if suffix == ".png":
                portable_bytes = encode_png(decode_image(portable_bytes).rgb)
        if suffix:
            item.name = str(PurePosixPath(item.name).with_suffix(suffix))
        write_file(output_directory / item.name, portable_bytes)
        return portable_bytes is not original_bytes

    items = selection.items
    selection.items = []
    skipped = {}
    outcomes = map_in_threads(copy_image, items, chunk_size=16)
    for completed_count, (item, outcome) in enumerate(zip(items, outcomes, strict=True), 1):
        if isinstance(outcome, str):
            skipped[originals[str(item.sample_id)][0]] = outcome
        else:
            selection.items.append(item)
            selection.lost["images were re-encoded, upright and in 8 bits"] += outcome
        progress("Copying images", completed_count, len(items))
    if not selection.items:
        uri, reason = next(iter(skipped.items()))
        raise SiftlakeError(f"No image could be read; {uri}: {reason}. `siftlake check` lists missing originals.")
    return skipped
