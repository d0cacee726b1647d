"""A label set's boxes as arrays for the box check, and the check's findings as issues."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import polars as pl

from siftlake.arrays import Floats, Ints
from siftlake.curation.objects.box_check import BoxCheck, DetectorOutput
from siftlake.curation.objects.box_head import BoxHead
from siftlake.curation.objects.schema import AnnotatedImage, Detections, Finding
from siftlake.lake.schema import BOX_COLUMNS, SUGGESTED_BOX_COLUMNS
from siftlake.tasks import DETECT
from siftlake.training.runtime import Prediction

# Images are resized so that a small box has about this side in pixels, within the limits.
SMALL_BOX_SIDE = 24
IMAGE_SIDE_RANGE = 128, 448


class BoxGroundTruth:
    """The `boxes` of `samples`, which are rows of `_hashed_objects` with `iscrowd`."""

    task = DETECT
    kinds = ("wrong_class", "missing_box", "misplaced_box", "spurious_box")

    def __init__(self, samples: pl.DataFrame, boxes: pl.DataFrame) -> None:
        self.samples = samples
        self.classes: list[str] = boxes["label"].unique().sort().to_list()
        rows = samples.select("width", "height", sample_id="id").with_row_index("row")
        self._boxes = boxes.join(rows, on="sample_id").sort("row", "object_index")
        self._starts = np.searchsorted(self._boxes["row"].to_numpy(), np.arange(len(samples) + 1))
        corners = [pl.col(name) / pl.col("width" if name[0] == "x" else "height") for name in BOX_COLUMNS]
        class_indices = pl.col("label").cast(pl.Enum(self.classes)).to_physical()
        self._targets = self._boxes.select(*corners, class_indices, "iscrowd").cast(pl.Float32).to_numpy(order="c")
        self.image_side = choose_image_side(self._targets)

    def get_target(self, row: int) -> Floats:
        return np.asarray(self._targets[self._starts[row] : self._starts[row + 1]])

    def convert_prediction(self, row: int, prediction: Prediction, class_indices: Ints) -> Detections:
        """`class_indices` maps the model's classes to these, or to -1."""
        labels = class_indices[prediction.labels]
        boxes = (np.asarray(prediction.boxes) / self._get_scales(row)).astype(np.float32)
        is_known = labels >= 0
        return Detections(boxes[is_known], labels[is_known], prediction.confidences[is_known].astype(np.float32))

    def fit_head(
        self, images: Sequence[AnnotatedImage], model_count: int, seed: int
    ) -> Callable[[AnnotatedImage], DetectorOutput]:
        return BoxHead.fit(images, len(self.classes), model_count, seed).predict

    def read_prediction(self, image: AnnotatedImage) -> DetectorOutput:
        return image.prediction, None

    def fit_check(
        self, images: Sequence[AnnotatedImage], predict: Callable[[AnnotatedImage], Any], seed: int
    ) -> tuple[BoxCheck, list[Any]]:
        return BoxCheck.fit(images, predict, len(self.classes), seed)

    def describe_finding(self, row: int, finding: Finding) -> dict[str, Any]:
        """Return the columns of an issue that depend on the task."""
        columns: dict[str, Any] = {}
        suggested_xyxy = None
        if finding.box_index is not None:
            box = self._boxes.row(self._starts[row] + finding.box_index, named=True)
            columns = {name: box[name] for name in ("object_id", *BOX_COLUMNS)}
            suggested_xyxy = [box[name] for name in BOX_COLUMNS]
        if finding.suggested_xyxy is not None:
            suggested_xyxy = (finding.suggested_xyxy * self._get_scales(row)).round(1).tolist()
        if suggested_xyxy and finding.suggested_label is not None:
            columns |= zip(SUGGESTED_BOX_COLUMNS, suggested_xyxy, strict=True)
        return columns

    def _get_scales(self, row: int) -> Floats:
        return np.array([self.samples["width"][row], self.samples["height"][row]] * 2, np.float64)


def choose_image_side(boxes: Floats) -> int:
    """Return the side in pixels at which a head sees the images of `boxes`, whose corners are fractions."""
    sides = np.sqrt((boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1]))
    small_side = np.quantile(sides, 0.05) if len(sides) else 1
    return int(np.clip(SMALL_BOX_SIDE / max(small_side, 1e-3), *IMAGE_SIDE_RANGE))
