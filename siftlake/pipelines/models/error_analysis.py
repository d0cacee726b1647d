"""A model's largest errors, with previews that show each prediction beside its ground truth."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress, zip_longest
from typing import Any, NamedTuple

import cv2
import numpy as np
import polars as pl

from siftlake.arrays import Pixels
from siftlake.formats.annotations import geometry
from siftlake.formats.annotations.schema import NO_TAGS
from siftlake.lake.snapshot import Snapshot
from siftlake.media.image import DecodedImage, decode_image
from siftlake.media.mask import get_class_colour
from siftlake.pipelines.datasets.html import encode_jpeg_uri
from siftlake.pipelines.datasets.image_loading import attach_uris, decode_samples
from siftlake.pipelines.models.evaluator import Evaluation
from siftlake.tasks import TASK_SPECS
from siftlake.training.instances import get_boxes
from siftlake.training.metrics.classification import ClassificationRecord
from siftlake.training.metrics.tagging import TagRecord
from siftlake.training.runtime import Array

MAX_EXAMPLES = 32
MAX_SPATIAL_EXAMPLES = 12  # their previews have two panels
MAX_EXAMPLES_PER_GROUP = 3
PREVIEW_SIDE = 360  # the longer side of a panel, in pixels
PANEL_GAP = 4


@dataclass(frozen=True)
class ErrorExample:
    """A sample that the model predicted wrongly."""

    sample_id: str
    path: str
    error: float  # the confidence in a wrong class, or the fraction of tags, pixels or boxes that are wrong
    label: str | None  # the true class or tags
    guess: str | None  # the predicted class or tags


class ObjectLayer(NamedTuple):
    boxes: Array  # rows that start with x1, y1, x2, y2 and the class index
    outlines: Sequence[str | None]  # one per box, or none at all


def find_worst_errors(evaluation: Evaluation) -> list[ErrorExample]:
    """Return the largest errors of `evaluation` in descending order."""
    task_spec = TASK_SPECS[evaluation.evaluator.config.task]
    samples = evaluation.samples.with_columns(error=pl.Series([record.error for record in evaluation.records]))
    max_count = MAX_SPATIAL_EXAMPLES if task_spec.is_spatial else MAX_EXAMPLES
    examples = select_examples(samples.filter(pl.col("error") > 0), pl.col("error"), max_count)
    return [
        ErrorExample(sample_id, path, error, *describe_classes(evaluation, row))
        for row, sample_id, path, error in examples.select("row", "id", "path", "error").rows()
    ]


def select_examples(samples: pl.DataFrame, priority: pl.Expr, max_count: int) -> pl.DataFrame:
    """Return up to `max_count` of `samples` by descending `priority`, with only a few of each group."""
    samples = samples.sort(priority, "id", descending=True)
    return samples.filter(pl.int_range(pl.len()).over("group_id") < MAX_EXAMPLES_PER_GROUP).head(max_count)


def describe_classes(evaluation: Evaluation, row: int) -> tuple[str | None, str | None]:
    """Return the true and the predicted class or tags of the sample `row`, which are None for a spatial task."""
    record, classes = evaluation.records_by_row[row], evaluation.evaluator.config.classes
    if isinstance(record, ClassificationRecord):
        return classes[record.target], classes[record.predicted]
    if isinstance(record, TagRecord):
        true_tags, predicted_tags = (
            ", ".join(compress(classes, mask)) for mask in (record.target > 0, record.is_predicted)
        )
        return true_tags or NO_TAGS, predicted_tags or NO_TAGS
    return None, None


def render_previews(
    snapshot: Snapshot, evaluations: Sequence[Evaluation], sample_ids: list[str], classes: list[str]
) -> dict[str, str]:
    """Return a JPEG data URI by sample id: the image, or panels of its ground truth and of each model's prediction.

    A class has the colour of its index in `classes`.
    """
    samples = evaluations[0].samples.filter(pl.col("id").is_in(sample_ids))
    task_spec = TASK_SPECS[evaluations[0].evaluator.config.task]
    layers = _load_layers(snapshot, evaluations, samples, classes) if task_spec.is_spatial else {}
    draw_layer: Callable[[DecodedImage, Any], Pixels] = _draw_mask if task_spec.has_mask else _draw_objects
    images = decode_samples(
        attach_uris(snapshot, samples), lambda data: decode_image(data, min_longer_side=PREVIEW_SIDE), {}
    )
    previews = {}
    for index, image in images:
        panels = [draw_layer(image, layer) for layer in layers.get(index, ())] or [_resize_to_panel(image)]
        gap = np.full((len(panels[0]), PANEL_GAP, 3), 255, np.uint8)
        bgr = np.hstack([part for panel in panels for part in (gap, panel)][1:])[..., ::-1]
        previews[samples["id"][index]] = encode_jpeg_uri(cv2.imencode(".jpg", bgr)[1].tobytes())
    return previews


def _load_layers(
    snapshot: Snapshot, evaluations: Sequence[Evaluation], samples: pl.DataFrame, classes: list[str]
) -> dict[int, list[Any]]:
    """Return, by row of `samples`, the ground truth and each prediction as a mask or objects that index `classes`."""
    layers: dict[int, list[Array | ObjectLayer]] = {}
    for evaluator in (evaluation.evaluator for evaluation in evaluations):
        class_indices = np.array([*map(classes.index, evaluator.config.classes), -1], np.int16)  # void stays -1
        for index, prediction in evaluator.model.predict_samples(snapshot, samples, {}):
            prediction = evaluator.remap_prediction(prediction).filter_by_confidence(evaluator.config.threshold)
            row = samples["row"][index]
            target = evaluator.targets.get_target(row)
            true_layer: Array | ObjectLayer
            predicted_layer: Array | ObjectLayer
            if prediction.boxes is None:
                true_layer, predicted_layer = class_indices[target], class_indices[prediction.labels]
            else:
                boxes, shapes = get_boxes(target), evaluator.targets.annotations[row].shapes or ()
                true_boxes = np.column_stack([boxes[:, :4], class_indices[boxes[:, 4].astype(int)]])
                true_layer = ObjectLayer(true_boxes, [shape.outline for shape in shapes])
                predicted_boxes = np.column_stack([prediction.boxes, class_indices[prediction.labels]])
                predicted_layer = ObjectLayer(predicted_boxes, prediction.outlines or ())
            layers.setdefault(index, [true_layer]).append(predicted_layer)
    return layers


def _resize_to_panel(image: DecodedImage) -> Pixels:
    scale = PREVIEW_SIDE / max(image.width, image.height)
    size = [max(1, round(side * scale)) for side in (image.width, image.height)]
    return np.asarray(cv2.resize(image.rgb, size, interpolation=cv2.INTER_AREA), np.uint8)


def _get_class_rgb(class_index: int) -> tuple[int, ...]:
    return tuple(get_class_colour(class_index).to_bytes(3))


def _draw_mask(image: DecodedImage, mask: Array) -> Pixels:
    panel = _resize_to_panel(image)
    resized = cv2.resize(mask.astype(np.int16), panel.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    class_indices = np.asarray(resized, int)
    palette = np.array([*map(_get_class_rgb, range(class_indices.max() + 1)), (0, 0, 0)])  # void is index -1
    return np.asarray(0.45 * panel + 0.55 * palette[class_indices], np.uint8)


def _draw_objects(image: DecodedImage, layer: ObjectLayer) -> Pixels:
    """Draw each object's outline, or its box if it has none."""
    panel = _resize_to_panel(image)
    for box, outline in zip_longest(layer.boxes, layer.outlines):
        colour = _get_class_rgb(int(box[4]))
        if not outline:
            x1, y1, x2, y2 = (box[:4] * PREVIEW_SIDE / max(image.width, image.height)).astype(int).tolist()
            cv2.rectangle(panel, (x1, y1), (x2, y2), colour, 2)
            continue
        pixels = geometry.rasterise_outline(geometry.parse_outline(outline), image.width, image.height)
        mask = cv2.resize(pixels.astype(np.uint8), panel.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        panel[mask > 0] = 0.7 * panel[mask > 0] + 0.3 * np.array(colour)
        cv2.drawContours(panel, cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0], -1, colour, 1)
    return panel
