"""`train`: fit a model, score it on val and test, and make it current unless the incumbent is significantly better."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import polars as pl

from siftlake.budget import TimeBudget
from siftlake.commands.definition import define_command
from siftlake.commands.models import TrainOptions
from siftlake.errors import SiftlakeError
from siftlake.lake.queries import get_active_encoder
from siftlake.lake.runs import get_table_versions, read_runs
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.store import LakeLike
from siftlake.lake.writing import DatasetOutcome, Run
from siftlake.pipelines.datasets.checkpoint_directory import open_checkpoint_directory
from siftlake.pipelines.datasets.dataset_scope import (
    HOLDOUT_SPLITS,
    POOL_TABLES,
    begin_selection_run,
    infer_model_task,
    load_samples,
    open_dataset,
)
from siftlake.pipelines.embeddings.embed import is_vector_file, resolve_encoder_name
from siftlake.pipelines.models.base import SHORT_HASH, Model
from siftlake.pipelines.models.evaluator import Evaluation, Evaluator
from siftlake.pipelines.models.fitted_images import list_images
from siftlake.pipelines.models.loading import get_current_model_ids
from siftlake.pipelines.models.prediction_store import find_unpredicted_samples, predict_and_store, store_predictions
from siftlake.pipelines.models.probe_model import ProbeModel
from siftlake.pipelines.splits.automatic import assign_missing_splits
from siftlake.pipelines.training.candidate import Candidate
from siftlake.pipelines.training.config import TrainSettings, check_task_options, resolve_minutes, validate_options
from siftlake.pipelines.training.curve_loggers import log_training_curves
from siftlake.pipelines.training.embedding_policy import embed_for_probe
from siftlake.pipelines.training.incumbent_comparison import ModelComparison, compare_with_incumbent, load_incumbent
from siftlake.pipelines.training.model_selection import fit_and_select_networks, fit_probe_candidate, try_accept_probe
from siftlake.pipelines.training.outline_counts import describe_outlines
from siftlake.pipelines.training.training_data import TrainingData, check_labels, load_training_data
from siftlake.progress import Progress
from siftlake.tasks import TASK_SPECS
from siftlake.training.metrics.base import Score
from siftlake.training.metrics.classification import drop_large_confusion
from siftlake.training.planning.plan import TrainingPlan
from siftlake.training.runtime import Prediction
from siftlake.training.tasks import TASK_ALGORITHMS
from siftlake.training.trainers.stage_result import StageResult

# A checkpoint is resumed only if these tables have not changed.
CHECKPOINT_INPUT_TABLES = ("labels", "annotations", "class_maps", "splits", "encoders", "verdicts", "object_verdicts")


@dataclass(frozen=True, kw_only=True)
class TrainResult[ScoreT: Score](DatasetOutcome):
    """The result of `train`."""

    task: str  # classify, tag, detect, segment or instance
    model: str  # the new model's id
    architecture: str  # `probe` unless a network was selected
    trained_on: int  # the number of images that it was fitted on
    leaks_left_out: int  # labelled training samples that were excluded as duplicates of held-out ones
    withheld: int  # suspect labels, boxes or mask regions that `clean` excludes from training
    classes: list[str]  # the model's classes
    scores: dict[str, ScoreT]  # for each of val and test that has labels
    current_model: str  # `model`, or the incumbent if that stays current
    decision: str  # which model is current, and why
    thresholds: dict[str, float] = field(default_factory=dict)  # the minimum probability of each predicted tag
    exposed: int = 0  # val and test samples that were not scored, as the model or its encoder was fitted on their group
    synthetic: int = 0  # synthetic samples in the training data
    plan: TrainingPlan | None = None  # how a network on images was trained, if one was
    stages: list[StageResult] = field(default_factory=list)  # the probe, any trials, and the network's training
    current: bool = True  # whether the new model became current
    contest: ModelComparison | None = None  # the comparison with the incumbent, if one was possible
    unpredicted: int = 0  # selected samples that have no prediction from the current model yet
    unembedded: int = 0  # selected samples that have no embedding, which `select` needs
    notes: list[str] = field(default_factory=list)  # warnings and explanations for the summary
    skipped: dict[str, str] = field(default_factory=dict)  # the reason for each file that could not be read
    also: dict[str, Any] = field(default_factory=dict)  # the TrainResult of each other label set


@define_command(TrainOptions, validate_options)
def train(lake: LakeLike, options: TrainOptions) -> TrainResult[Any]:
    """Train a classifier, tagger, detector, or semantic or instance segmenter, and score it on val and test.

    The new model becomes current unless the incumbent is significantly better on val. The encoder, the resolution and
    the training mode are planned for `minutes`, which is ten unless `epochs` is set. `minutes=0` fits only a linear
    probe. The label sets in `also` share one network, and each gets its own model and run. Raises NotEnoughLabelsError
    if there are too few labels for the task, and BudgetTooShortError if `minutes` is too short for a network.
    """
    budget = TimeBudget(resolve_minutes(options))
    progress = options.progress
    encoder = resolve_encoder_name(options.encoder)
    lake, dataset = open_dataset(lake, options.dataset, options.where)
    snapshot = Snapshot(lake, read_runs(lake), dataset)
    task = options.task or infer_model_task(snapshot, options.label_set)
    settings = TrainSettings.from_options(options, task, encoder)
    check_task_options(options, settings.task)
    if encoder and is_vector_file(encoder):
        raise SiftlakeError("Pass a file of vectors to `siftlake embed --encoder`, then train without --encoder.")
    samples_by_label_set = {name: load_samples(snapshot, name) for name in settings.label_sets}
    for label_set, samples in samples_by_label_set.items():
        check_labels(snapshot, samples, settings.task, label_set)
    if TASK_SPECS[settings.task].has_probe and get_active_encoder(snapshot) is None:
        embed_for_probe(lake, dataset, samples_by_label_set[settings.label_set], settings, budget, progress)
    split_notes = assign_missing_splits(
        lake, dataset, settings.label_set, options.seed, progress, allows_unembedded=True
    )

    with ExitStack() as checkpoint_scope:  # checkpoints are deleted only after every run has finished
        with begin_selection_run(lake, "train", dataset, asdict(settings), (), progress, seed=options.seed) as run:
            if previous_result := _find_reusable_result(run, settings):
                return replace(previous_result, split_notes=split_notes)
            if not _has_same_samples(snapshot, run.get_snapshot()):
                samples_by_label_set.clear()
            all_data = _load_label_sets(run.get_snapshot(), settings, samples_by_label_set)
            with log_training_curves(run, options, asdict(settings)):
                candidates = _fit_candidates(run, all_data, settings, budget, checkpoint_scope, progress)
            result = run.finish(_score_and_store(run, all_data[0], settings, candidates[0], progress))
        for data, candidate in zip(all_data[1:], candidates[1:], strict=True):
            run_settings = asdict(settings) | {"label_set": data.label_set, "with": result.run}
            with begin_selection_run(lake, "train", dataset, run_settings, (), progress, seed=options.seed) as run:
                result.also[data.label_set] = run.finish(_score_and_store(run, data, settings, candidate, progress))
    return replace(result, split_notes=split_notes)


def _find_reusable_result(run: Run, settings: TrainSettings) -> TrainResult[Any] | None:
    """Return the previous run's result if it had the same settings and inputs, and its decision still holds."""
    if settings.also:
        return None
    score_type = TASK_ALGORITHMS[settings.task].score_type
    result_type: type[TrainResult[Any]] = TrainResult[score_type]  # type: ignore[valid-type]
    result = run.find_reusable_outcome(result_type)
    if result is None:
        return None
    current_model_id = get_current_model_ids(run.get_snapshot(), settings.label_set).get(settings.task)
    return result if result.current_model == current_model_id else None


def _has_same_samples(before: Snapshot, after: Snapshot) -> bool:
    """Return whether no table that `load_samples` reads was written between the two snapshots."""
    versions = [get_table_versions(snapshot.runs, snapshot.dataset, POOL_TABLES) for snapshot in (before, after)]
    return versions[0] == versions[1]


def _load_label_sets(
    snapshot: Snapshot, settings: TrainSettings, samples_by_label_set: dict[str, pl.DataFrame]
) -> list[TrainingData]:
    """Return the training data of each label set, consuming the samples that `samples_by_label_set` already has."""
    all_data = [
        load_training_data(
            snapshot,
            settings.task,
            label_set,
            settings.where,
            settings.background,
            encoder=settings.encoder,
            samples=samples_by_label_set.pop(label_set, None),
            allows_unembedded=True,
        )
        for label_set in settings.label_sets
    ]
    if not settings.also:
        return all_data
    # A multi-task network is fitted on the training samples of every label set.
    fitted_images = pl.concat(list_images(snapshot.dataset, data.train_samples) for data in all_data)
    return [data.exclude_exposed(snapshot, fitted_images) for data in all_data]


def _fit_candidates(
    run: Run,
    all_data: list[TrainingData],
    settings: TrainSettings,
    budget: TimeBudget,
    checkpoint_scope: ExitStack,
    progress: Progress,
) -> list[Candidate[Model]]:
    """Return the selected model for each label set. The checkpoints exist until `checkpoint_scope` closes."""
    has_probe = TASK_SPECS[settings.task].has_probe and all_data[0].embedded_pool is not None
    probes = [fit_probe_candidate(run, data, settings, progress) if has_probe else None for data in all_data]
    if probes[0] and (accepted_probe := try_accept_probe(probes[0], settings)):
        return [accepted_probe]
    sample_ids = [data.train_samples["id"].str.join().item() for data in all_data]
    table_versions = [run.record.inputs.get(table) for table in CHECKPOINT_INPUT_TABLES]
    directory = checkpoint_scope.enter_context(open_checkpoint_directory(run, sample_ids, *table_versions))
    return fit_and_select_networks(run, all_data, settings, probes, directory, budget, progress)


def _score_and_store(
    run: Run, data: TrainingData, settings: TrainSettings, candidate: Candidate[Model], progress: Progress
) -> TrainResult[Any]:
    """Score and store the candidate, decide which model is current, and store that model's predictions."""
    model = replace(candidate.model, id=run.record.id, majority_class=data.majority_class)
    snapshot = run.get_snapshot()
    skipped: dict[str, str] = {}
    evaluation = _predict_holdout(run, model, data, candidate.val_predictions, skipped, progress)
    evaluations = {split: evaluation.filter(pl.col("split") == split) for split in HOLDOUT_SPLITS}
    scores = {
        split: drop_large_confusion(split_evaluation.compute_score(data.majority_class))
        for split, split_evaluation in evaluations.items()
        if len(split_evaluation.samples)
    }

    incumbent = load_incumbent(snapshot, data, settings.device)
    comparison, decision = None, f"{model.id} is current: there was no other {data.task} model."
    if incumbent:
        comparison, decision = compare_with_incumbent(
            snapshot, incumbent, evaluations["val"], model.id, settings.force, progress
        )
    is_current = settings.force or not (comparison and comparison.incumbent_wins)
    _store_model_samples(run, model, data, evaluation)
    model.store(run, {split: asdict(score) for split, score in scores.items()}, is_current)

    current_model = incumbent if incumbent and not is_current else model
    unpredicted = find_unpredicted_samples(run.get_snapshot(), current_model.id, data.selected_samples)
    if isinstance(current_model, ProbeModel) and data.embedded_pool:
        is_embedded = pl.col("id").is_in(data.pool.samples["id"].implode())
        predict_and_store(run, current_model, unpredicted.filter(is_embedded), skipped, progress)
        unpredicted = unpredicted.filter(~is_embedded)
    elif is_current and candidate.can_predict_all:
        predict_and_store(run, current_model, unpredicted, skipped, progress)
        unpredicted = unpredicted.clear()
    elif not is_current:  # the report scores the current model from its stored predictions
        unpredicted_holdout = unpredicted.join(data.holdout_samples, on="id", how="semi")
        predict_and_store(run, current_model, unpredicted_holdout, skipped, progress)
        unpredicted = find_unpredicted_samples(run.get_snapshot(), current_model.id, unpredicted)
    outline_notes = describe_outlines(snapshot, data.task, data.label_set, data.train_samples, data.holdout_samples)
    return TrainResult(
        dataset=str(run.record.dataset),
        task=data.task,
        model=model.id,
        architecture=model.architecture,
        trained_on=len(model.training_hashes),
        leaks_left_out=data.leak_count,
        withheld=data.withheld_count,
        classes=model.config.classes,
        scores=scores,
        current_model=current_model.id,
        decision=decision,
        thresholds=dict(zip(model.config.classes, model.config.thresholds or (), strict=False)),
        exposed=data.exposed_count,
        synthetic=int(data.train_samples["synthetic"].sum()),
        plan=candidate.plan,
        stages=candidate.stages,
        current=is_current,
        contest=comparison,
        unpredicted=len(unpredicted),
        unembedded=len(data.selected_samples) - (len(data.embedded_pool.samples) if data.embedded_pool else 0),
        notes=[*candidate.notes, *data.build_notes(), *outline_notes],
        skipped=skipped,
    )


def _store_model_samples(run: Run, model: Model, data: TrainingData, evaluation: Evaluation) -> None:
    """Record the samples that `model` was fitted on, which omit those that were not read in time, and scored on."""
    fitted_samples = data.train_samples.filter(SHORT_HASH.is_in(model.training_hashes.implode()))
    rows = [samples.select(sample_id="id", split="split") for samples in (fitted_samples, evaluation.samples)]
    run.write("model_samples", pl.concat(rows))


def _predict_holdout(
    run: Run,
    model: Model,
    data: TrainingData,
    cached_predictions: dict[str, Prediction],
    skipped: dict[str, str],
    progress: Progress,
) -> Evaluation:
    """Store and evaluate the predictions for val and test. Samples in `cached_predictions` are not predicted again."""
    snapshot, samples = run.get_snapshot(), data.holdout_samples
    evaluator = Evaluator(snapshot, model, samples, data.label_set)

    def iterate_predictions() -> Iterator[tuple[int, Prediction]]:
        uncached_rows = []
        for row, sample_id in enumerate(samples["id"]):
            if sample_id in cached_predictions:
                evaluator.add_prediction(row, cached_predictions[sample_id])
                yield row, cached_predictions[sample_id]
            else:
                uncached_rows.append(row)
        for index, prediction in model.predict_samples(snapshot, samples[uncached_rows], skipped):
            evaluator.add_prediction(uncached_rows[index], prediction)
            yield uncached_rows[index], prediction

    store_predictions(run, model, samples, iterate_predictions(), progress)
    return evaluator.evaluate_predictions()
