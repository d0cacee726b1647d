"""Reading any model's stored predictions back as arrays."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from siftlake.lake.snapshot import Snapshot
from siftlake.parallel import map_in_threads
from siftlake.pipelines.datasets.annotation_loading import load_mask
from siftlake.pipelines.models.base import Model
from siftlake.pipelines.models.prediction_store import BOX_COLUMNS
from siftlake.tasks import TASK_SPECS
from siftlake.training.runtime import Prediction

_STORED_OUTPUTS = """
    SELECT sample_row, said, _in_lake(mask) AS mask, outlines, probabilities
    FROM _detailed_outputs JOIN predicted_samples ON id = sample_id WHERE model = ?"""


def load_stored_predictions(
    snapshot: Snapshot, model: Model, samples: pl.DataFrame
) -> Iterator[tuple[int, Prediction]]:
    """Yield `(row index, prediction)`, in order, for each `id` of `samples` that has a stored prediction of `model`.

    Boxes include those below the model's threshold. A mask has one confidence, its mean, which may be NaN. Only an
    imported model has `probabilities`.
    """
    requested = samples.select("id").with_row_index("sample_row")
    outputs = snapshot.query_frame(_STORED_OUTPUTS, model.id, predicted_samples=requested).sort("sample_row")
    classes = model.config.classes
    entries = outputs["said"].explode(empty_as_null=False).struct.unnest()
    labels = entries["label"].cast(pl.Enum(classes)).to_physical().to_numpy().astype(np.int64)
    confidences, boxes = entries["confidence"].to_numpy(), entries.select(BOX_COLUMNS).to_numpy()
    offsets = [0, *outputs["said"].list.len().cum_sum()]
    task_spec = TASK_SPECS[model.config.task]

    def build_prediction(index: int) -> tuple[int, Prediction]:
        span = slice(offsets[index], offsets[index + 1])
        prediction = Prediction(labels[span], confidences[span])
        if task_spec.has_mask:
            prediction = prediction._replace(labels=load_mask(outputs["mask"][index]))
        elif task_spec.has_boxes:
            outlines = outputs["outlines"][index]
            prediction = prediction._replace(boxes=boxes[span], outlines=None if outlines is None else list(outlines))
        elif (probabilities := outputs["probabilities"][index]) is not None:
            # A later import under the same name may have appended classes.
            padded = np.zeros(len(classes))
            padded[: len(probabilities)] = probabilities.to_numpy()
            prediction = prediction._replace(probabilities=padded)
        return outputs["sample_row"][index], prediction

    indices = range(len(outputs))
    return map_in_threads(build_prediction, indices) if task_spec.has_mask else map(build_prediction, indices)
