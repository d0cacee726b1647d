"""`evaluate`: score a model or compare two, on a split or on another data set, and report the largest errors."""

from dataclasses import dataclass, replace

import polars as pl

from siftlake import defaults
from siftlake.commands.definition import define_command
from siftlake.commands.models import EvaluateOptions
from siftlake.errors import SiftlakeError, format_names, get_choice
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.store import LakeLike, make_safe_file_name
from siftlake.pipelines.datasets.html import render_template
from siftlake.pipelines.datasets.image_loading import create_unreadable_error
from siftlake.pipelines.models.base import Model
from siftlake.pipelines.models.detection_errors import DetectionErrors, analyse_detection_errors
from siftlake.pipelines.models.error_analysis import ErrorExample, find_worst_errors, render_previews
from siftlake.pipelines.models.evaluator import Evaluation, Evaluator
from siftlake.pipelines.models.instance_masks import attach_instance_masks
from siftlake.pipelines.models.loading import find_model, open_model_dataset
from siftlake.pipelines.models.model_comparison import PairedComparison, compare_models
from siftlake.pipelines.models.scored_samples import load_labelled_samples, select_scored_samples
from siftlake.pipelines.models.slices import compute_slice_names
from siftlake.pipelines.score_formatting import (
    MIN_CLASS_SAMPLES,
    MIN_SCORED_SAMPLES,
    describe_too_few_samples,
    format_gain,
)
from siftlake.progress import Progress, track_progress
from siftlake.tasks import TASK_SPECS, get_task_spec
from siftlake.training.metrics.base import Score

SPLITS = ("test", "val", "train", "all")


@dataclass(frozen=True, kw_only=True)
class ModelScores:
    """One model's results on the scored samples."""

    model: str  # the model's id
    score: Score  # the metrics over all scored samples
    mask_score: Score | None  # for the task detect, the metrics by mask IoU, if both sides have outlines
    slices: dict[str, Score]  # the metrics for each value of `by`
    worst: list[ErrorExample]  # the largest errors, in descending order
    detection_errors: DetectionErrors | None  # a detector's confusion matrix, curves, and errors by cause and size
    unknown: list[str]  # classes in the ground truth that the model does not have


@dataclass(frozen=True, kw_only=True)
class EvaluateResult(ModelScores):
    """The result of `evaluate`. With two models, the fields of one model are those of the second."""

    dataset: str  # the data set that was scored
    task: str  # the model's task
    split: str  # the split that was scored, or `all`
    by: str | None  # the column that defines the slices
    fitted_on: int  # samples excluded because a model or its encoder was fitted on their group
    unpredicted: int  # samples excluded because an imported model has no prediction for them
    excluded: dict[str, int]  # the number of unusable samples that were not scored, by reason
    skipped: dict[str, str]  # the reason for each file that could not be read
    imported: list[str]  # the models whose training data is unknown, so that no sample is excluded as seen by them
    report: str  # the path of the HTML report
    baseline: ModelScores | None = None  # the first of two models, on the same samples
    comparison: PairedComparison | None = None  # the second model against the first
    decision: str | None = None  # a statement of which of the two is better


def validate_options(options: EvaluateOptions) -> None:
    """Raise SiftlakeError for an unknown split or task, or unless there are at most two distinct models."""
    if options.split:
        get_choice("split", options.split, dict.fromkeys(SPLITS))
    if options.task is not None:
        get_task_spec(options.task)
    model_ids = _list_model_ids(options)
    if len(model_ids) > 2 or len(set(model_ids)) < len(model_ids):
        raise SiftlakeError(
            f"--model takes one model, or two different ones to compare, not {format_names(model_ids)}."
        )


@define_command(EvaluateOptions, validate_options)
def evaluate(lake: LakeLike, options: EvaluateOptions) -> EvaluateResult:
    """Score a model against the ground truth, and write an HTML report with its largest errors.

    By default it scores the `test` split of the model's own data set, or all samples of another. Synthetic samples and
    labels accepted from a model are not scored. Groups that the model was fitted on are scored only with
    `split="train"`. With a list of two models, both are scored on the same samples, and the second is compared with
    the first. Raises NotEnoughLabelsError if no sample remains.
    """
    model_ids = _list_model_ids(options)
    snapshot = open_model_dataset(lake, options.dataset, model_ids[-1], options.where)
    models = [
        find_model(snapshot, model_id, options.task, options.label_set or defaults.LABEL_SET, options.device)
        for model_id in model_ids
    ]
    _check_comparable(models, options)
    task, label_set = _get_common_task(models), options.label_set or models[0].label_set
    labelled_samples = load_labelled_samples(snapshot, task, label_set, options.where)
    scored = select_scored_samples(snapshot, models, labelled_samples, options.split, label_set)
    slice_names = compute_slice_names(snapshot, scored.samples, options.by) if options.by else pl.lit(None)
    samples = scored.samples.with_columns(slice=slice_names)

    skipped: dict[str, str] = {}
    evaluations = [
        _run_evaluator(snapshot, Evaluator(snapshot, model, samples, label_set, task), skipped, options.progress)
        for model in models
    ]
    evaluations = [evaluation.intersect(evaluations[0]).intersect(evaluations[-1]) for evaluation in evaluations]
    if evaluations[0].samples.is_empty():
        raise create_unreadable_error("No sample could be predicted", skipped)

    options.progress("Scoring", 0, 0)
    scores = [_compute_scores(snapshot, evaluation) for evaluation in evaluations]
    names = " vs ".join(model.id for model in models)
    name_parts = filter(None, (names, snapshot.dataset, label_set, scored.split, options.by, options.where))
    result = EvaluateResult(
        **vars(scores[-1]),
        dataset=str(snapshot.dataset),
        task=task,
        split=scored.split,
        by=options.by,
        fitted_on=scored.exposed_count,
        unpredicted=scored.unpredicted_count,
        excluded=scored.excluded_counts,
        skipped=skipped,
        imported=[model.id for model in models if not model.has_weights],
        report=str(snapshot.lake.root / "reports" / f"{make_safe_file_name(' '.join(name_parts))}.html"),
    )
    if len(models) == 2:
        comparison = compare_models(*evaluations)
        decision = _describe_comparison(comparison, models[0].id, models[1].id)
        result = replace(result, baseline=scores[0], comparison=comparison, decision=decision)
    snapshot.lake.store_file(result.report, _render_report(snapshot, result, evaluations, options.where).encode())
    return result


def _list_model_ids(options: EvaluateOptions) -> list[str | None]:
    """None stands for the current model."""
    if not options.model:
        return [None]
    return [options.model] if isinstance(options.model, str) else [*options.model]


def _get_common_task(models: list[Model]) -> str:
    """A detector and an instance segmenter are compared as detectors."""
    first, second = models[0].config.task, models[-1].config.task
    if TASK_SPECS[first].annotation_task != TASK_SPECS[second].annotation_task:
        raise SiftlakeError(
            f"The task of {models[0].id} is {first}, and that of {models[-1].id} is {second}. "
            "Compare two models of one task."
        )
    return first if first == second else TASK_SPECS[first].annotation_task


def _check_comparable(models: list[Model], options: EvaluateOptions) -> None:
    first, second = models[0], models[-1]
    if first.dataset != second.dataset and not options.dataset:
        raise SiftlakeError(f"{first.id} and {second.id} belong to different data sets. Pass --dataset.")
    if first.label_set != second.label_set and not options.label_set:
        raise SiftlakeError(f"{first.id} and {second.id} have different label sets. Pass --label-set.")


def _run_evaluator(snapshot: Snapshot, evaluator: Evaluator, skipped: dict[str, str], progress: Progress) -> Evaluation:
    predictions = evaluator.model.predict_samples(snapshot, evaluator.samples, skipped)
    return evaluator.evaluate_predictions(track_progress(predictions, "Predicting", len(evaluator.samples), progress))


def _compute_scores(snapshot: Snapshot, evaluation: Evaluation) -> ModelScores:
    model = evaluation.evaluator.model
    mask_evaluation = attach_instance_masks(evaluation)
    has_boxes = TASK_SPECS[model.config.task].has_boxes
    return ModelScores(
        model=model.id,
        score=evaluation.compute_score(model.majority_class),
        mask_score=mask_evaluation.compute_score(None) if mask_evaluation else None,
        slices={
            name: evaluation.filter(pl.col("slice") == name).compute_score(model.majority_class)
            for name in evaluation.samples["slice"].drop_nulls().unique().sort()
        },
        worst=find_worst_errors(evaluation),
        detection_errors=analyse_detection_errors(snapshot, evaluation) if has_boxes else None,
        unknown=evaluation.evaluator.unknown_classes,
    )


def _describe_comparison(comparison: PairedComparison, baseline_id: str, candidate_id: str) -> str:
    headline = comparison.metrics[0]
    if headline.count < MIN_SCORED_SAMPLES:
        return f"{candidate_id} cannot be compared with {baseline_id}: {describe_too_few_samples(headline.count)}."
    relation = "is within noise of"
    if headline.is_significant:
        relation = f"is significantly {'better' if headline.difference > 0 else 'worse'} than"
    gain = format_gain(headline.difference, headline.low, headline.high)
    return f"{candidate_id} {relation} {baseline_id} in {headline.name}: {gain}."


def _render_report(snapshot: Snapshot, result: EvaluateResult, evaluations: list[Evaluation], where: str | None) -> str:
    classes = list(dict.fromkeys(label for entry in evaluations for label in entry.evaluator.config.classes))
    examples = [*result.comparison.improved, *result.comparison.regressed] if result.comparison else result.worst
    context = {
        "result": result,
        "previews": render_previews(snapshot, evaluations, [example.sample_id for example in examples], classes),
        "classes": classes,
        "where": where,
        "is_spatial": TASK_SPECS[result.task].is_spatial,
        "min_samples": MIN_SCORED_SAMPLES,
        "min_class_samples": MIN_CLASS_SAMPLES,
        "describe_too_few_samples": describe_too_few_samples,
    }
    return render_template("comparison.html" if result.comparison else "evaluation.html", context)
