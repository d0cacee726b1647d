"""The audit's check of labels, boxes and masks against the predictions of the current networks."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import polars as pl

from siftlake.curation import disagreement
from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.curation.check_coverage import Coverage
from siftlake.pipelines.models.base import Model
from siftlake.pipelines.models.evaluator import Evaluator
from siftlake.pipelines.models.stored_predictions import load_stored_predictions
from siftlake.pipelines.models.targets import attach_target_classes
from siftlake.tasks import CLASSIFY, DETECT, INSTANCE, SEGMENT
from siftlake.training.metrics import detection, instance
from siftlake.training.runtime import Array, Prediction, compute_box_iou

ISSUE_KIND = "model_disagrees"


class Disagreement(NamedTuple):
    sample_id: str
    score: float
    suggestion: str  # describes the prediction


@dataclass(frozen=True)
class Comparison:
    """The result of comparing one model's predictions with the ground truth."""

    undecidable_reason: str  # follows the count of `undecidable_ids` in a message
    undecidable_ids: list[str] = field(default_factory=list)  # their prediction could not raise an issue
    disagreements: list[Disagreement] = field(default_factory=list)


def find_model_disagreements(
    snapshot: Snapshot, samples: pl.DataFrame, models: Iterable[Model], label_set: str
) -> tuple[pl.DataFrame, list[Coverage]]:
    """Return the issues of `samples`, and the coverage of each of `models`."""
    disagreements, coverages = [], []
    for model in models:
        task, model_id = model.config.task, model.id
        labelled = attach_target_classes(snapshot, samples, task, label_set)
        if labelled.is_empty():
            continue
        predictions = snapshot.query_frame("SELECT sample_id AS id FROM _model_outputs WHERE model = ?", model_id)
        remedy = f" (run `siftlake predict --model {model_id}`)" if model.has_weights else ""
        reason = f"have no prediction from {model_id}{remedy}"
        unchecked_ids = {reason: labelled.join(predictions, on="id", how="anti")["id"]}
        predicted = labelled.join(predictions, on="id", maintain_order="left")
        if len(predicted):
            comparison = COMPARE_FUNCTIONS[task](snapshot, model, Evaluator(snapshot, model, predicted, label_set))
            disagreements += comparison.disagreements
            unchecked_ids[comparison.undecidable_reason] = pl.Series(comparison.undecidable_ids, dtype=pl.String)
        coverages.append(Coverage(ISSUE_KIND, labelled["id"], unchecked_ids))
    schema = {"sample_id": pl.String, "score": pl.Float64, "suggestion": pl.String}
    issues = pl.DataFrame(list(map(tuple, disagreements)), schema, orient="row").sort("score", descending=True)
    issues = issues.unique("sample_id", keep="first", maintain_order=True)
    return issues.with_columns(kind=pl.lit(ISSUE_KIND)), coverages


def _iterate_predictions(
    snapshot: Snapshot, model: Model, evaluator: Evaluator
) -> Iterator[tuple[int, str, Prediction]]:
    """Yield each sample's row, id and stored prediction, in the evaluator's class indices."""
    for row, prediction in load_stored_predictions(snapshot, model, evaluator.samples):
        confident = prediction.filter_by_confidence(model.config.threshold)
        yield row, evaluator.samples["id"][row], evaluator.remap_prediction(confident)


def _compare_labels(snapshot: Snapshot, model: Model, evaluator: Evaluator) -> Comparison:
    is_reviewed = evaluator.samples["reviewed"]
    result = Comparison(f"have a predicted class below the confidence cutoff of {disagreement.MIN_CLASS_CONFIDENCE}")
    for row, sample_id, prediction in _iterate_predictions(snapshot, model, evaluator):
        label, confidence = prediction.labels[0], prediction.confidences[0]
        if confidence < disagreement.MIN_CLASS_CONFIDENCE:
            result.undecidable_ids.append(sample_id)
        elif label != evaluator.targets.get_target(row) and not is_reviewed[row]:
            result.disagreements.append(Disagreement(sample_id, float(confidence), evaluator.config.classes[label]))
    return result


def _compare_boxes(snapshot: Snapshot, model: Model, evaluator: Evaluator) -> Comparison:
    """An empty image with no predicted box is an agreement, provided that the model reaches the cutoff elsewhere."""
    classes = evaluator.config.classes
    result = Comparison(f"have no predicted box at the confidence cutoff of {disagreement.MIN_BOX_CONFIDENCE}")
    empty_ids: list[str] = []
    reaches_cutoff = False
    for row, sample_id, prediction in _iterate_predictions(snapshot, model, evaluator):
        targets = evaluator.targets.get_target(row)  # (n, 6): x1, y1, x2, y2, class, is_crowd
        boxes = np.asarray(prediction.boxes)
        if prediction.confidences.max(initial=0) < disagreement.MIN_BOX_CONFIDENCE:
            (result.undecidable_ids if len(targets) or len(boxes) else empty_ids).append(sample_id)
            continue
        reaches_cutoff = True
        true_classes = targets[:, 4].astype(np.int64)
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        is_inside = ((centres >= targets[:, None, :2]) & (centres <= targets[:, None, 2:4])).all(axis=2)
        is_in_crowd = (is_inside & (targets[:, 5:] > 0)).any(axis=0)
        match = disagreement.find_disagreeing_box(
            compute_box_iou(targets, boxes), true_classes, prediction.labels, prediction.confidences * ~is_in_crowd
        )
        if match:
            box_index, true_index = match
            ground_truth = "has no box" if true_index is None else f"is labelled {classes[true_classes[true_index]]}"
            corners = _format_corners(boxes[box_index])
            suggestion = f"{classes[prediction.labels[box_index]]} at {corners} {ground_truth}"
            result.disagreements.append(Disagreement(sample_id, float(prediction.confidences[box_index]), suggestion))
    if not reaches_cutoff:
        result.undecidable_ids.extend(empty_ids)
    return result


def _compare_outlines(snapshot: Snapshot, model: Model, evaluator: Evaluator) -> Comparison:
    """Flag an outline whose IoU with the predicted ones is low, and far lower than is usual for this model."""
    result = Comparison("have predicted outlines that are too few or too inaccurate to check theirs")
    measurements = {}
    for row, sample_id, prediction in _iterate_predictions(snapshot, model, evaluator):
        record = instance.compute_sample_metrics(evaluator.targets.get_target(row), prediction, evaluator.config)
        if detection.count_outlines([record]):
            measurements[sample_id] = instance.measure_outline_errors(record)
    cutoff = disagreement.compute_mask_error_cutoff(
        np.concatenate([[], *(errors for _, errors in measurements.values())])
    )
    for sample_id, (boxes, errors) in measurements.items():
        if cutoff is None or not len(errors):
            result.undecidable_ids.append(sample_id)
        elif (error := float(errors.max())) > max(cutoff, disagreement.MIN_OUTLINE_ERROR):
            box = boxes[errors.argmax()]
            name = f"{evaluator.config.classes[int(box[4])]} at {_format_corners(box)}"
            suggestion = f"the outline of {name} has an IoU of {1 - error:.2f} with the predicted one"
            result.disagreements.append(Disagreement(sample_id, error, suggestion))
    return result


def _format_corners(box_xyxy: Array) -> str:
    return "{:.0f}, {:.0f} to {:.0f}, {:.0f}".format(*box_xyxy)


def _compare_masks(snapshot: Snapshot, model: Model, evaluator: Evaluator) -> Comparison:
    records = evaluator.evaluate_predictions(load_stored_predictions(snapshot, model, evaluator.samples)).records
    classes = evaluator.config.classes
    errors = np.array([record.error for record in records])
    result = Comparison("have predicted masks that are too few or too inaccurate to set an error cutoff")
    cutoff = disagreement.compute_mask_error_cutoff(errors)
    if cutoff is None:
        result.undecidable_ids.extend(evaluator.samples["id"])
        return result
    for row in np.flatnonzero(errors > cutoff).tolist():
        true_counts, predicted_counts, overlap_counts = records[row].pixel_counts
        predicted_class = classes[(predicted_counts - overlap_counts).argmax()]
        true_class = classes[(true_counts - overlap_counts).argmax()]
        suggestion = f"mostly {predicted_class} where the mask has {true_class}"
        result.disagreements.append(Disagreement(evaluator.samples["id"][row], records[row].error, suggestion))
    return result


COMPARE_FUNCTIONS = {
    CLASSIFY: _compare_labels,
    DETECT: _compare_boxes,
    SEGMENT: _compare_masks,
    INSTANCE: _compare_outlines,
}
