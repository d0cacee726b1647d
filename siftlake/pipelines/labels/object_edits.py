"""Stores a person's changes to single objects, and keeps the other objects of their images as they are."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import msgspec
import polars as pl

from siftlake import defaults
from siftlake.errors import SiftlakeError, format_names
from siftlake.formats.annotations.mask_conversion import plan_rasterisation
from siftlake.formats.annotations.schema import ClassInfo, ImageAnnotation, MaskAnnotation, Shape
from siftlake.lake.schema import BOX_COLUMNS, OBJECT_EDIT_ORIGIN
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.store import LakeLike
from siftlake.lake.writing import TRUNCATED_IN_RECORD, DatasetOutcome, Run, begin_run
from siftlake.media.mask import MaskValues, remap_values
from siftlake.pipelines.datasets.annotation_loading import declare_classes, load_class_map, load_classes, load_mask
from siftlake.pipelines.datasets.dataset_scope import open_dataset
from siftlake.pipelines.datasets.mask_regions import store_mask_regions
from siftlake.pipelines.datasets.object_corrections import apply_correction
from siftlake.pipelines.labels.annotate import resolve_class_spellings
from siftlake.pipelines.labels.annotation_writer import AnnotationWriter, GeometryCounts
from siftlake.pipelines.labels.provenance import LabelProvenance
from siftlake.progress import ignore_progress
from siftlake.tasks import DETECT, SEGMENT


@dataclass(frozen=True, kw_only=True)
class ObjectEditResult(DatasetOutcome):
    sample_ids: list[str] = field(metadata=TRUNCATED_IN_RECORD)  # the samples of the affected objects
    object_ids: list[str] = field(metadata=TRUNCATED_IN_RECORD)  # the affected objects, by their ids before the edit

    @classmethod
    def from_rows(cls, dataset: str, rows: pl.DataFrame) -> "ObjectEditResult":
        sample_ids, object_ids = (rows[name].drop_nulls().unique().sort() for name in ("sample_id", "object_id"))
        return cls(dataset=dataset, sample_ids=sample_ids.to_list(), object_ids=object_ids.to_list())


def relabel_objects(
    lake: LakeLike,
    object_ids: Sequence[str],
    label: str | None,
    *,
    annotator: str,
    dataset: str | None = None,
    label_set: str = defaults.LABEL_SET,
) -> ObjectEditResult:
    """Give boxes or mask regions the class `label`, as a review. If `label` is None, remove the boxes.

    Raises SiftlakeError, and stores nothing, unless every one of `object_ids` is a current object.
    """
    lake, dataset = open_dataset(lake, dataset)
    provenance = create_edit_provenance(label_set, annotator)
    with begin_run(lake, "annotate", dataset, vars(provenance), ("samples",)) as run:
        snapshot = run.get_snapshot()
        requested = pl.DataFrame({"object_id": object_ids}, {"object_id": pl.String})
        query = "FROM _all_objects SEMI JOIN requested USING (object_id) WHERE label_set = ? ORDER BY object_id"
        objects = snapshot.query_frame(query, label_set, requested=requested)
        if unknown_ids := sorted(set(object_ids) - set(objects["object_id"])):
            raise SiftlakeError(f"Nothing was saved: no current object has the id {format_names(unknown_ids, 3)}.")
        if label is None and SEGMENT in objects["task"]:
            raise SiftlakeError("A region of a mask cannot be removed. Give it another class, such as the background.")
        label = None if label is None else resolve_current_class(snapshot, label, label_set)
        corrections = objects.filter(pl.col("label").ne_missing(label)).with_columns(
            pl.col(BOX_COLUMNS).name.prefix("suggested_"), suggested_label=pl.lit(label, pl.String), region="outline"
        )
        store_corrections(run, corrections, provenance)
        query = """
            SELECT issue_id, sample_id, label_set FROM _audited_objects SEMI JOIN corrections USING (object_id)
            UNION SELECT object_id || ':' || if(task = ?, 'wrong_class', 'wrong_mask'), sample_id, label_set
            FROM corrections"""
        answered = snapshot.query_frame(query, DETECT, corrections=corrections)
        run.write("object_verdicts", answered.with_columns(action=pl.lit("answer")))
        return run.finish(ObjectEditResult.from_rows(dataset, corrections))


def create_edit_provenance(label_set: str, annotator: str) -> LabelProvenance:
    """Return the provenance of a change to single objects. Raise SiftlakeError for a blank `annotator`."""
    if not annotator.strip():
        raise SiftlakeError("Pass the annotator's name: it is stored with the labels, and must not be blank.")
    return LabelProvenance(OBJECT_EDIT_ORIGIN, label_set, annotator.strip(), review=True)


def resolve_current_class(snapshot: Snapshot, label: str, label_set: str) -> str:
    """Return the class that the typed `label` names in `label_set`, after renames."""
    spelling = resolve_class_spellings(snapshot, [label], label_set)[label]
    return load_class_map(snapshot, label_set).get(spelling, spelling)


def store_corrections(run: Run, corrections: pl.DataFrame, provenance: LabelProvenance) -> None:
    """Apply `corrections`, which have `sample_id` and the columns of a Correction, to the current annotations.

    Raises SiftlakeError if an annotation lacks the object that one of them refers to.
    """
    snapshot, label_set = run.get_snapshot(), provenance.label_set
    items = _load_current_items(snapshot, corrections, label_set)
    for correction in corrections.iter_rows(named=True):
        if not apply_correction(items[correction["sample_id"], correction["task"]], correction):
            raise SiftlakeError(f"Nothing was saved: the object {correction['object_id']} has changed in the meantime.")
    new_classes = remap_masks(snapshot, [item for item in items.values() if item.mask], label_set)
    counts = GeometryCounts()
    writer = AnnotationWriter(run, provenance, counts, skip_repeats=False)
    writer.write_annotations(list(items.values()), ignore_progress)
    if counts.problems:
        raise SiftlakeError(f"Nothing was saved: {counts.problems[0].reason}.")
    declare_classes(run, new_classes + writer.get_used_classes(), label_set)
    if counts.masks:
        store_mask_regions(run)


def _load_current_items(
    snapshot: Snapshot, requested: pl.DataFrame, label_set: str
) -> dict[tuple[str, str], ImageAnnotation]:
    """Return the current annotations, with their invalid boxes, by the `sample_id` and `task` in `requested`."""
    query = """
        SELECT sample_id, task, objects, _in_lake(mask), legend, native FROM _renamed_annotations
        SEMI JOIN requested USING (sample_id, task) WHERE current AND label_set = ? ORDER BY sample_id, task"""
    items = {}
    for sample_id, task, objects, uri, legend, native in snapshot.query_frame(
        query, label_set, requested=requested.select("sample_id", "task")
    ).iter_rows():
        item = ImageAnnotation(sample_id, OBJECT_EDIT_ORIGIN, sample_id=sample_id, native=native)
        if uri:
            item.mask = MaskAnnotation(partial(load_mask, uri), {entry["value"]: entry["label"] for entry in legend})
        else:
            item.shapes = msgspec.convert(objects, list[Shape])
        items[sample_id, task] = item
    return items


def remap_masks(snapshot: Snapshot, items: list[ImageAnnotation], label_set: str) -> list[ClassInfo]:
    """Give the masks of `items` the pixel values of the label set's classes, and return the classes that are new."""
    masks = [item.mask for item in items if item.mask]
    known_classes = {entry.label: entry for entry in load_classes(snapshot, label_set) if entry.task == SEGMENT}
    new_labels = sorted({label for mask in masks for label in mask.legend.values()} - known_classes.keys())
    classes, config = plan_rasterisation([*known_classes.values(), *(ClassInfo(SEGMENT, name) for name in new_labels)])

    def load_remapped(mask: MaskAnnotation) -> MaskValues:
        return remap_values(mask.load(), {value: config.values[label] for value, label in mask.legend.items()})

    legend = {value: label for label, value in config.values.items()}
    for item, mask in zip(items, masks, strict=True):
        item.mask = MaskAnnotation(partial(load_remapped, mask), legend, config.colours)
    return [entry for entry in classes if entry.label in new_labels]
