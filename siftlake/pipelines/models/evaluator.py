"""Comparison of a model's predictions with the ground truth."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from siftlake.formats.annotations.schema import VOID_NAMES
from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.datasets.annotation_loading import load_class_map
from siftlake.pipelines.datasets.dataset_scope import encode_categories
from siftlake.pipelines.models.base import Model
from siftlake.pipelines.models.targets import Targets, list_class_occurrences
from siftlake.tasks import TASK_SPECS
from siftlake.training.metrics.base import Score
from siftlake.training.runtime import Prediction
from siftlake.training.tasks import TASK_ALGORITHMS


class Evaluator:
    """Accumulates the per-sample metrics of `model` on `samples`, which come from `attach_target_classes`.

    `config.classes` lists the model's classes under their current names, followed by `unknown_classes`: those that
    occur only in the ground truth. The void pixels of a predicted mask get the index -1. `task` replaces the model's
    own, to score only the boxes of an instance segmenter.
    """

    def __init__(
        self, snapshot: Snapshot, model: Model, samples: pl.DataFrame, label_set: str, task: str | None = None
    ) -> None:
        task = task or model.config.task
        has_mask = TASK_SPECS[task].has_mask
        class_map = load_class_map(snapshot, label_set)
        model_classes = [class_map.get(label, label) for label in model.config.classes]
        self.model = model
        self.samples = samples
        self.unknown_classes = sorted(set(list_class_occurrences(samples, task, model.background)) - set(model_classes))
        scored_classes = [label for label in model_classes if not (has_mask and label.lower() in VOID_NAMES)]
        self.config = replace(model.config, task=task, classes=[*dict.fromkeys(scored_classes), *self.unknown_classes])
        self.targets = Targets.load(snapshot, samples, task, label_set, self.config.classes, model.background)
        self._class_indices = np.array([self.targets.class_indices.get(label, -1) for label in model_classes])
        self._records_by_row: dict[int, Any] = {}

    def remap_prediction(self, prediction: Prediction) -> Prediction:
        """Return `prediction` with indices into `config.classes`. The probabilities of merged classes are summed."""
        if TASK_SPECS[self.config.task].has_tags:  # tags are not exclusive, so merged ones take the maximum
            probabilities = np.zeros(len(self.config.classes))
            np.maximum.at(probabilities, self._class_indices, np.asarray(prediction.probabilities))
            prediction = prediction._replace(probabilities=probabilities)
        elif prediction.probabilities is not None:
            probabilities = np.bincount(self._class_indices, prediction.probabilities, len(self.config.classes))
            prediction = prediction._replace(probabilities=probabilities)
        return prediction._replace(labels=self._class_indices[prediction.labels])

    def add_prediction(self, row: int, prediction: Prediction) -> None:
        """Record the metrics of the model's `prediction` for row `row` of `samples`."""
        self._records_by_row[row] = TASK_ALGORITHMS[self.config.task].compute_sample_metrics(
            self.targets.get_target(row), self.remap_prediction(prediction), self.config
        )

    def evaluate_predictions(self, predictions: Iterable[tuple[int, Prediction]] = ()) -> "Evaluation":
        """Add each `(row, prediction)` of `predictions`, and return the evaluation of every sample added so far."""
        for row, prediction in predictions:
            self.add_prediction(row, prediction)
        predicted_samples = self.samples.with_row_index("row")[sorted(self._records_by_row)]
        return Evaluation(self, predicted_samples, self._records_by_row)


@dataclass(frozen=True)
class Evaluation:
    """The per-sample metrics of a model, from which any subset of the samples can be scored."""

    evaluator: Evaluator
    samples: pl.DataFrame  # the predicted samples, with their `row` in `evaluator.samples`
    records_by_row: dict[int, Any]

    def filter(self, condition: pl.Expr) -> "Evaluation":
        """Return the evaluation of the samples that match `condition`."""
        return replace(self, samples=self.samples.filter(condition))

    def intersect(self, other: "Evaluation") -> "Evaluation":
        """Return the evaluation of the samples that `other` also has."""
        return self.filter(pl.col("id").is_in(other.samples["id"].implode()))

    @property
    def records(self) -> list[Any]:
        """The per-sample metrics, row for row with `samples`."""
        return [self.records_by_row[row] for row in self.samples["row"]]

    def compute_selection_metric(self) -> float:
        """Return the metric that models are compared by, without the bootstrap that `compute_score` runs."""
        config = self.evaluator.config
        return TASK_ALGORITHMS[config.task].compute_selection_metric(self.records, config)

    def compute_score(self, majority_class: str | None) -> Score:
        """Return all of the task's metrics with their intervals. `majority_class` defines a classifier's baseline."""
        config = self.evaluator.config
        majority_index = self.evaluator.targets.class_indices.get(majority_class or "", -1)
        groups = encode_categories(self.samples["group_id"])
        return TASK_ALGORITHMS[config.task].compute_score(self.records, groups, config, majority_index)
