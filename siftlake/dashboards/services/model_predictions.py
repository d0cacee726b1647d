"""The stored predictions of a chosen model, in the form that static/predictions/ draws over the ground truth."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated, Any

import msgspec

from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.errors import InvalidImageError, SiftlakeError
from siftlake.lake.snapshot import Snapshot
from siftlake.media.mask import RunLengthMask
from siftlake.parallel import map_in_threads
from siftlake.pipelines.datasets.annotation_loading import load_class_map, load_mask
from siftlake.pipelines.models.matches import load_matches
from siftlake.tasks import TASK_SPECS

MIN_CONFIDENCE = 0.01  # the lower end of the slider
MODELS_QUERY = """
    SELECT m.id, task, architecture, coalesce((card->>'threshold')::DOUBLE, 0) AS threshold
    FROM models m JOIN _runs r ON r.id = m.run WHERE label_set = ? ORDER BY seq DESC"""
PREDICTED_SAMPLES_QUERY = "SELECT sample_id FROM _full_outputs WHERE model = $1 AND sample_id IN $2"
ANNOTATED_SAMPLES_QUERY = """
    SELECT sample_id FROM _annotated WHERE usable AND task = 'detect' AND label_set = $1 AND sample_id IN $2"""
PREDICTED_BOXES_QUERY = """
    SELECT sample_id, box_index, label, confidence, x1, y1, x2, y2, outline::VARCHAR AS outline FROM predicted_boxes
    WHERE model = $1 AND sample_id IN $2 AND confidence >= $3 ORDER BY box_index"""
TRUE_BOXES_QUERY = """
    SELECT sample_id, object_id, label, x1, y1, x2, y2, outline, iscrowd FROM _objects
    WHERE fault IS NULL AND label_set = $1 AND sample_id IN $2 ORDER BY object_index"""
PREDICTED_MASKS_QUERY = "SELECT sample_id, _in_lake(mask) FROM _full_outputs WHERE model = $1 AND sample_id IN $2"
PREDICTED_LABELS_QUERY = """
    SELECT sample_id, label, confidence FROM all_predictions
    WHERE model = $1 AND sample_id IN $2 AND label IS NOT NULL ORDER BY confidence DESC"""

# One model's output for one sample. It has `boxes` and `targets`, or `mask`, or `task` and `labels`.
type Overlay = dict[str, Any]


class ModelChoice(msgspec.Struct, forbid_unknown_fields=True):
    id: str
    threshold: Annotated[float, msgspec.Meta(ge=MIN_CONFIDENCE, le=1)] | None = None  # by default the model's own


@dataclass(frozen=True)
class ModelInfo:
    id: str
    task: str  # of the annotations that it is compared with
    architecture: str
    threshold: float  # the confidence under which a detector's box is ignored


def list_models(view: DatasetView) -> list[ModelInfo]:
    """Return the trained and imported models of the view's label set, newest first."""
    rows = view.query_frame(MODELS_QUERY).iter_rows()
    return [ModelInfo(model_id, TASK_SPECS[task].annotation_task, *details) for model_id, task, *details in rows]


def resolve_models(view: DatasetView, choices: Sequence[ModelChoice]) -> list[ModelInfo]:
    """Return the models of `choices` with their chosen thresholds. Raise SiftlakeError for an unknown one."""
    if not choices:
        return []
    known_models = {model.id: model for model in list_models(view)}
    models = []
    for choice in choices:
        if choice.id not in known_models:
            raise SiftlakeError(f"This data set and label set have no model {choice.id!r}. Choose another one.")
        model = known_models[choice.id]
        models.append(model if choice.threshold is None else replace(model, threshold=choice.threshold))
    if len({model.task for model in models}) > 1:
        raise SiftlakeError(f"{models[0].id} and {models[1].id} cannot be compared: their tasks differ.")
    return models


def load_overlays(view: DatasetView, model: ModelInfo, sample_ids: list[str], mask_side: int) -> dict[str, Overlay]:
    """Return the overlay of each of `sample_ids` that `model` has predicted. It does not depend on the threshold."""
    if not sample_ids:
        return {}
    spec = TASK_SPECS[model.task]

    def read_overlays(snapshot: Snapshot) -> dict[str, Overlay]:
        if spec.has_mask:
            return _read_masks(snapshot, model.id, view.label_set, sample_ids, mask_side)
        predicted_ids = snapshot.query_frame(PREDICTED_SAMPLES_QUERY, model.id, sample_ids).to_series().to_list()
        if not predicted_ids:
            return {}
        if spec.has_boxes:
            return _read_boxes(snapshot, model.id, view.label_set, predicted_ids)
        return _read_labels(snapshot, model, predicted_ids)

    return view.read_snapshot(read_overlays)


def load_mask_legend(snapshot: Snapshot, model_id: str, label_set: str) -> dict[int, str]:
    """Return the current class name of each pixel value in the model's masks."""
    class_map = load_class_map(snapshot, label_set)
    classes = snapshot.query_value("SELECT classes FROM models WHERE id = ?", model_id)
    return {value: class_map.get(label, label) for value, label in enumerate(classes)}


def _read_boxes(snapshot: Snapshot, model_id: str, label_set: str, sample_ids: list[str]) -> dict[str, Overlay]:
    """`targets` is the ground truth, or None without any. `match_confidence` is that of the box that matches a target.

    Boxes are matched in descending order of confidence, so a higher threshold changes no remaining box's `outcome`.
    """
    matches = load_matches(snapshot, model_id, sample_ids, MIN_CONFIDENCE)
    boxes = snapshot.query_frame(PREDICTED_BOXES_QUERY, model_id, sample_ids, MIN_CONFIDENCE).join(
        matches.select("sample_id", "box_index", "outcome", "cause", "iou"),
        on=["sample_id", "box_index"],
        how="left",
        maintain_order="left",
    )
    hits = matches.filter(outcome="true_positive").select("object_id", match_confidence="confidence")
    targets = snapshot.query_frame(TRUE_BOXES_QUERY, label_set, sample_ids)
    targets = targets.join(hits, on="object_id", how="left", maintain_order="left").drop("object_id")
    annotated_ids = set(snapshot.query_frame(ANNOTATED_SAMPLES_QUERY, label_set, sample_ids).to_series())
    boxes_by_id, targets_by_id = (rows.rows_by_key("sample_id", named=True) for rows in (boxes, targets))
    return {
        sample_id: {
            "boxes": boxes_by_id.get(sample_id, []),
            "targets": targets_by_id.get(sample_id, []) if sample_id in annotated_ids else None,
        }
        for sample_id in sample_ids
    }


def _read_labels(snapshot: Snapshot, model: ModelInfo, sample_ids: list[str]) -> dict[str, Overlay]:
    labels = snapshot.query_frame(PREDICTED_LABELS_QUERY, model.id, sample_ids).rows_by_key("sample_id", named=True)
    return {sample_id: {"task": model.task, "labels": labels.get(sample_id, [])} for sample_id in sample_ids}


def _read_masks(
    snapshot: Snapshot, model_id: str, label_set: str, sample_ids: list[str], mask_side: int
) -> dict[str, Overlay]:
    legend = load_mask_legend(snapshot, model_id, label_set)

    def encode_mask(uri: str) -> RunLengthMask | None:
        with suppress(InvalidImageError):  # `siftlake check` reports the damaged file
            return RunLengthMask.from_values(load_mask(uri), legend, mask_side)
        return None

    uris = dict(snapshot.query_frame(PREDICTED_MASKS_QUERY, model_id, sample_ids).iter_rows())
    masks = zip(uris, map_in_threads(encode_mask, uris.values()), strict=True)
    return {sample_id: {"mask": mask} for sample_id, mask in masks if mask}
