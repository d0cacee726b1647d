"""A model that `train` has fitted but not yet stored."""

from dataclasses import dataclass, field

from siftlake.pipelines.models.base import Model
from siftlake.pipelines.models.evaluator import Evaluation
from siftlake.training.planning.plan import TrainingPlan
from siftlake.training.runtime import Prediction
from siftlake.training.trainers.stage_result import StageResult


@dataclass(frozen=True)
class Candidate[ModelT: Model]:
    """A fitted model, with what its training reported."""

    model: ModelT
    stages: list[StageResult]
    notes: list[str] = field(default_factory=list)  # for the summary
    can_predict_all: bool = True  # whether the time budget allows predicting more than the held-out samples
    plan: TrainingPlan | None = None  # None unless a network on images was trained
    val_evaluation: Evaluation | None = None  # a probe's, before calibration; None if no val sample was predicted
    val_predictions: dict[str, Prediction] = field(default_factory=dict)  # by sample id, if already computed
