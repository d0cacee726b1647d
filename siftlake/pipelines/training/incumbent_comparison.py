"""The comparison that decides whether a new model replaces the current one, the incumbent."""

import shlex
from dataclasses import dataclass, replace

from siftlake.errors import SiftlakeError
from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.datasets.dataset_scope import encode_categories
from siftlake.pipelines.models.base import Model
from siftlake.pipelines.models.evaluator import Evaluation, Evaluator
from siftlake.pipelines.models.exposure import is_exposed
from siftlake.pipelines.models.fitted_images import load_model_images
from siftlake.pipelines.models.loading import find_model, get_current_model_ids
from siftlake.pipelines.models.probe_model import ProbeModel
from siftlake.pipelines.score_formatting import MIN_SCORED_SAMPLES, describe_too_few_samples
from siftlake.pipelines.training.training_data import TrainingData
from siftlake.progress import Progress, track_progress
from siftlake.tasks import TASK_SPECS
from siftlake.training.metrics.paired_comparison import compute_difference_interval
from siftlake.training.metrics.subset_metrics import build_mean_error
from siftlake.training.tasks import TASK_ALGORITHMS


@dataclass(frozen=True)
class ModelComparison:
    """The new model against the incumbent, on the val groups that neither was fitted on."""

    model: str  # the incumbent's id
    samples: int  # the number of samples compared
    theirs: float  # the incumbent's selection metric
    ours: float  # the new model's selection metric
    groups: int  # the number of groups compared
    low: float  # the lower bound of the 95% interval of `ours - theirs`
    high: float  # its upper bound
    error_low: float  # the lower bound of the 95% interval of the change in the mean error per sample
    error_high: float  # its upper bound

    @property
    def incumbent_wins(self) -> bool:
        """Whether the incumbent is significantly better.

        A class that lies in one or two groups makes the first interval very wide, so the error is tested too.
        """
        return self.high < 0 or (self.ours < self.theirs and self.error_low > 0)


def load_incumbent(snapshot: Snapshot, data: TrainingData, device: str) -> Model | None:
    """Return the current model for the task and label set of `data`, if any. A probe reuses `data.pool`."""
    model_id = get_current_model_ids(snapshot, data.label_set).get(data.task)
    if not model_id:
        return None
    model = find_model(snapshot, model_id, None, data.label_set, device)
    return replace(model, pool=data.embedded_pool) if isinstance(model, ProbeModel) else model


def compare_with_incumbent(
    snapshot: Snapshot, incumbent: Model, val_evaluation: Evaluation, model_id: str, force: bool, progress: Progress
) -> tuple[ModelComparison | None, str]:
    """Score `incumbent` on the samples of `val_evaluation`, which is that of the new model `model_id`.

    Return the comparison, or None if none is possible, and the statement of which model is current and why.
    """
    not_compared = f"{model_id} is current: it is newer than {incumbent.id}, and they could not be compared"
    if not incumbent.has_weights:
        return None, (
            f"{model_id} is current: a trained model replaces an imported one. To compare them, run "
            f"`siftlake evaluate --model {shlex.quote(incumbent.id)} --model {model_id}`."
        )
    if val_evaluation.samples.is_empty():
        return None, f"{not_compared}, as no labelled val sample could be scored."
    is_unexposed = ~is_exposed(snapshot, load_model_images(snapshot, incumbent.id))
    samples = val_evaluation.samples.drop("row").filter(is_unexposed)
    if samples.is_empty():
        return None, f"{not_compared}, as {incumbent.id} was fitted on the group of every labelled val sample."
    try:
        predictions = incumbent.predict_samples(snapshot, samples, {})
        incumbent_evaluation = Evaluator(snapshot, incumbent, samples, incumbent.label_set).evaluate_predictions(
            track_progress(predictions, "Scoring the current model", len(samples), progress)
        )
    except SiftlakeError as error:
        return None, f"{not_compared}. {error}"
    comparison = compare_evaluations(incumbent.id, incumbent_evaluation, val_evaluation)
    if comparison is None:
        return None, f"{not_compared}, as {incumbent.id} could predict no val sample."
    decision = describe_comparison(comparison, model_id, incumbent.config.task, force)
    if exposed_count := len(val_evaluation.samples) - len(samples):
        decision += f" {exposed_count:,} val samples were left out: {incumbent.id} was fitted on their groups."
    return comparison, decision


def compare_evaluations(incumbent_id: str, incumbent: Evaluation, candidate: Evaluation) -> ModelComparison | None:
    """Compare two evaluations on their common samples, which must be in the same order. None if there are none."""
    candidate = candidate.intersect(incumbent)
    incumbent = incumbent.intersect(candidate)
    if candidate.samples.is_empty():
        return None
    groups = encode_categories(candidate.samples["group_id"])
    build_metric = TASK_ALGORITHMS[candidate.evaluator.config.task].build_selection_metric
    incumbent_metric = build_metric(incumbent.records, incumbent.evaluator.config)
    candidate_metric = build_metric(candidate.records, candidate.evaluator.config)
    low, high = compute_difference_interval(incumbent_metric, candidate_metric, groups)
    incumbent_error = build_mean_error(incumbent.records, candidate_metric.resolution)
    candidate_error = build_mean_error(candidate.records, candidate_metric.resolution)
    error_low, error_high = compute_difference_interval(incumbent_error, candidate_error, groups)
    all_samples = groups >= 0
    return ModelComparison(
        model=incumbent_id,
        samples=len(groups),
        theirs=incumbent_metric.compute(all_samples),
        ours=candidate_metric.compute(all_samples),
        groups=int(groups.max()) + 1,
        low=low,
        high=high,
        error_low=error_low,
        error_high=error_high,
    )


def describe_comparison(comparison: ModelComparison, model_id: str, task: str, force: bool) -> str:
    """Return the statement of whether the new model `model_id` is current after `comparison`, and why."""
    evidence = _describe_evidence(comparison, task)
    if comparison.incumbent_wins and not force:
        return (
            f"{comparison.model} stays current: it is significantly better than the new model {model_id}. {evidence} "
            "`train --force` overrides this."
        )
    if comparison.incumbent_wins:
        reason = f"--force replaced {comparison.model}, which is significantly better"
    elif comparison.low > 0:
        reason = f"it is significantly better than {comparison.model}"
    else:
        reason = f"it is newer than {comparison.model}, and the difference is within noise"
    return f"{model_id} is current: {reason}. {evidence}"


def _describe_evidence(comparison: ModelComparison, task: str) -> str:
    if comparison.samples < MIN_SCORED_SAMPLES:
        return f"Val has {describe_too_few_samples(comparison.samples)}."
    difference = comparison.ours - comparison.theirs
    evidence = (
        f"Val {TASK_SPECS[task].selection_metric_name}: new {comparison.ours:.1%}, previous {comparison.theirs:.1%}, "
        f"on {comparison.samples:,} samples in {comparison.groups:,} groups ({100 * difference:+.1f} points, "
        f"95% interval {100 * comparison.low:+.1f} to {100 * comparison.high:+.1f})."
    )
    if comparison.incumbent_wins and comparison.high >= 0:
        evidence += (
            f" The new model's error rate is {100 * comparison.error_low:.1f} to {100 * comparison.error_high:.1f} "
            "points higher (95% interval)."
        )
    return evidence
