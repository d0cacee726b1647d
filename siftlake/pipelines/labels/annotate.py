"""`annotate`: store one person's labels, tags, boxes or masks, passed as Python objects instead of a file."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec
import numpy as np
import polars as pl

from siftlake.commands.data import AnnotateOptions
from siftlake.commands.definition import define_command
from siftlake.errors import SiftlakeError
from siftlake.formats.annotations.mask_conversion import plan_rasterisation
from siftlake.formats.annotations.schema import ClassInfo, ImageAnnotation, MaskAnnotation, Shape
from siftlake.formats.paths.escaping import MAX_CLASS_NAME_LENGTH
from siftlake.formats.tables.class_spelling import resolve_spellings
from siftlake.formats.tables.tag_cells import TAG_LIST
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.store import LakeLike
from siftlake.lake.writing import DatasetOutcome, Run, begin_run
from siftlake.media.mask import MaskValues, find_distinct_values, remap_values
from siftlake.pipelines.datasets.annotation_loading import declare_classes, load_classes
from siftlake.pipelines.datasets.dataset_scope import MANUAL_SELECTION_ORIGIN, open_dataset
from siftlake.pipelines.datasets.sample_ids import resolve_sample_ids
from siftlake.pipelines.labels.annotation_writer import AnnotationWriter, GeometryCounts
from siftlake.pipelines.labels.class_names import load_known_classes
from siftlake.pipelines.labels.precedence import predict_label_effects
from siftlake.pipelines.labels.provenance import LabelProvenance
from siftlake.pipelines.labels.tag_writer import write_tags
from siftlake.tasks import SEGMENT

ORIGIN = "annotate"


@dataclass(frozen=True, kw_only=True)
class AnnotateResult(DatasetOutcome):
    labels: int  # class labels that were stored
    outranked: int = 0  # of those, the labels that a review or a majority of other annotators overrides
    drawn: GeometryCounts = field(default_factory=GeometryCounts)  # counts of boxes and masks
    tagged: int = 0  # samples whose tags were stored


def _validate_options(options: AnnotateOptions) -> None:
    if not options.annotator.strip():
        raise SiftlakeError("Pass the annotator's name: it is stored with the labels, and must not be blank.")


@define_command(AnnotateOptions, _validate_options)
def annotate(lake: LakeLike, options: AnnotateOptions) -> AnnotateResult:
    """Store `labels`, `tags`, `boxes` and `masks`, keyed by sample id or path. If any is invalid, none is stored.

    A box has `label`, `x1`, `y1`, `x2` and `y2` in upright pixels; an empty list confirms that the image has no object.
    A mask is an integer array of the image's size, with the list of class names that its values index. `hand_picked`
    records that the samples are not a random sample, so `outlook` and `accept` do not evaluate on their labels.
    """
    lake, dataset = open_dataset(lake, options.dataset)
    origin = MANUAL_SELECTION_ORIGIN if options.hand_picked else ORIGIN
    provenance = LabelProvenance(origin, options.label_set, options.annotator.strip(), options.review)
    labels = options.labels or {}
    tags = _parse_tags(options.tags or {})
    boxes = options.boxes or {}
    masks = options.masks or {}
    with begin_run(lake, "annotate", dataset, vars(provenance), ("samples",)) as run:
        sample_names = [*labels, *tags, *boxes, *masks]
        ids = dict(zip(sample_names, resolve_sample_ids(run.get_snapshot(), sample_names), strict=True))
        shapes_by_id = {ids[name]: _parse_boxes(sample_boxes) for name, sample_boxes in boxes.items()}
        masks_by_id = {ids[name]: mask for name, mask in masks.items()}
        class_names = [
            *labels.values(),
            *(tag for sample_tags in tags.values() for tag in sample_tags),
            *(shape.label for shapes in shapes_by_id.values() for shape in shapes),
            *(name for _, mask_class_names in masks.values() for name in mask_class_names),
        ]
        spellings = resolve_class_spellings(run.get_snapshot(), class_names, options.label_set)

        shape_origin = options.proposal or ORIGIN
        items, new_mask_classes = _create_mask_items(run, masks_by_id, spellings, options.label_set, shape_origin)
        items += [_create_box_item(*entry, spellings, shape_origin) for entry in shapes_by_id.items()]
        counts = GeometryCounts()
        writer = AnnotationWriter(run, provenance, counts, skip_repeats=False)
        writer.write_annotations(items, options.progress)
        if counts.problems or counts.flagged:
            reason = counts.problems[0].reason if counts.problems else "a box has no area within its image"
            raise SiftlakeError(f"Nothing was saved: {reason}.")
        declare_classes(run, new_mask_classes + writer.get_used_classes(), options.label_set)

        columns = {"sample_id": [ids[name] for name in labels], "label": [spellings[name] for name in labels.values()]}
        label_rows = pl.DataFrame(columns, dict.fromkeys(columns, pl.String))
        effects = predict_label_effects(run.get_snapshot(), label_rows, provenance)
        outranked_count = len(effects.filter(effect="outranked"))
        run.write("labels", provenance.add_to_rows(label_rows), in_order=True)
        tags_by_id = {ids[name]: sorted({spellings[tag] for tag in names}) for name, names in tags.items()}
        tag_rows = pl.DataFrame(list(tags_by_id.items()), {"sample_id": pl.String, "tags": TAG_LIST}, orient="row")
        write_tags(run, provenance.add_to_rows(tag_rows))
        return run.finish(
            AnnotateResult(
                dataset=dataset, labels=len(labels), outranked=outranked_count, drawn=counts, tagged=len(tag_rows)
            )
        )


def _parse_tags(tags: Mapping[str, Collection[str]]) -> dict[str, list[str]]:
    for name, sample_tags in tags.items():
        if isinstance(sample_tags, str) or not isinstance(sample_tags, Collection):
            raise SiftlakeError(f"The tags of {name!r} must be a list of names, not {sample_tags!r}.")
    return {name: list(sample_tags) for name, sample_tags in tags.items()}


def _parse_boxes(boxes: Sequence[Mapping[str, Any]]) -> list[Shape]:
    try:
        return msgspec.convert(list(boxes), list[Shape])
    except msgspec.ValidationError as error:
        raise SiftlakeError(f"A box needs a label, x1, y1, x2 and y2: {error}.") from error


def resolve_class_spellings(snapshot: Snapshot, class_names: list[str], label_set: str) -> dict[str, str]:
    """Map each of `class_names` to its spelling in `label_set`."""
    if not all(isinstance(name, str) and len(name) <= MAX_CLASS_NAME_LENGTH for name in class_names):
        raise SiftlakeError(f"A class name must be a string of at most {MAX_CLASS_NAME_LENGTH:,} characters.")
    names = pl.Series(class_names, dtype=pl.String)
    null_scopes = names.clear(len(names))
    resolved_names, _ = resolve_spellings(names, null_scopes, load_known_classes(snapshot, label_set))
    if "" in resolved_names:
        raise SiftlakeError("A class needs a name.")
    return dict(zip(class_names, resolved_names, strict=True))


def _create_box_item(sample_id: str, shapes: list[Shape], spellings: dict[str, str], origin: str) -> ImageAnnotation:
    shapes = [msgspec.structs.replace(shape, label=spellings[shape.label]) for shape in shapes]
    return ImageAnnotation(sample_id, origin, sample_id=sample_id, shapes=shapes)


def _create_mask_items(
    run: Run, masks: Mapping[str, tuple[Any, Sequence[str]]], spellings: dict[str, str], label_set: str, origin: str
) -> tuple[list[ImageAnnotation], list[ClassInfo]]:
    """Return the masks, remapped to the pixel values of the label set's other masks, and the classes that are new."""
    if not masks:
        return [], []
    arrays = {sample_id: _parse_mask(array, len(names)) for sample_id, (array, names) in masks.items()}
    input_legends = {
        sample_id: {value: spellings[names[value]] for value in find_distinct_values(arrays[sample_id])}
        for sample_id, (_, names) in masks.items()
    }
    known_classes = {
        entry.label: entry for entry in load_classes(run.get_snapshot(), label_set) if entry.task == SEGMENT
    }
    new_classes = {
        label: ClassInfo(SEGMENT, label)
        for legend in input_legends.values()
        for label in legend.values()
        if label not in known_classes
    }
    classes, config = plan_rasterisation([*known_classes.values(), *new_classes.values()])
    stored_legend = {value: label for label, value in config.values.items()}
    items = []
    for sample_id, values in arrays.items():
        value_map = {value: config.values[label] for value, label in input_legends[sample_id].items()}
        mask = MaskAnnotation(partial(remap_values, values, value_map), stored_legend, config.colours)
        items.append(ImageAnnotation(sample_id, origin, sample_id=sample_id, mask=mask))
    return items, [entry for entry in classes if entry.label in new_classes]


def _parse_mask(array: Any, class_count: int) -> MaskValues:
    values = np.asarray(array)
    is_integer_image = values.ndim == 2 and values.dtype.kind in "iu" and values.size > 0
    if not is_integer_image or values.min() < 0 or values.max() >= class_count:
        raise SiftlakeError(
            f"A mask must be a 2-D integer array of indices into its list of {class_count} class names."
        )
    return values
