"""`import_predictions`: store the output of a model that was trained elsewhere, as a model without weights."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from os import PathLike

import numpy as np
import polars as pl

from siftlake.commands.definition import define_command
from siftlake.commands.models import ImportPredictionsOptions
from siftlake.errors import NotEnoughLabelsError, SiftlakeError, format_names
from siftlake.formats.annotations.schema import VOID_NAMES, AnnotationProblem
from siftlake.lake.schema import IMPORTED_ARCHITECTURE
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.store import LakeLike
from siftlake.lake.writing import TRUNCATED_IN_RECORD, DatasetOutcome, Run, begin_run
from siftlake.media.files import resolve_location
from siftlake.pipelines.datasets.dataset_scope import HOLDOUT_SPLITS, build_selection_filter, open_dataset
from siftlake.pipelines.models.base import Model
from siftlake.pipelines.models.evaluator import Evaluation, Evaluator
from siftlake.pipelines.models.imported_model import ImportedModel
from siftlake.pipelines.models.importing.class_matching import ClassMatcher, read_declared_classes
from siftlake.pipelines.models.importing.coverage import find_implied_empty_ids
from siftlake.pipelines.models.importing.prediction_set import ImportReport, PredictionSet
from siftlake.pipelines.models.importing.sources import PredictionReader
from siftlake.pipelines.models.loading import IMPORT_VERB, find_model, get_current_model_ids, list_imports
from siftlake.pipelines.models.prediction_store import store_predictions
from siftlake.pipelines.models.scored_samples import load_labelled_samples, select_scored_samples
from siftlake.pipelines.score_formatting import MIN_SCORED_SAMPLES
from siftlake.tasks import TASK_SPECS, get_task_spec
from siftlake.training.metrics.base import Score
from siftlake.training.metrics.classification import drop_large_confusion
from siftlake.training.metrics.detection import find_best_threshold
from siftlake.training.runtime import ModelConfig, Prediction

MODEL_NAME = re.compile(r"\w([\w .+@/-]{0,78}[\w+])?")
RUN_ID = re.compile(r"[a-z_]+-[0-9a-f]{10}")
NO_BOXES = Prediction(np.empty(0, np.int64), np.empty(0), boxes=np.empty((0, 4)))


@dataclass(frozen=True, kw_only=True)
class ImportPredictionsResult(DatasetOutcome):
    """The result of `import_predictions`. `run` is None if the model already had exactly these predictions."""

    model: str  # the model's id, which is its name
    task: str  # the model's task
    format: str  # the format that was read
    classes: list[str]  # the model's classes
    images: int  # samples that received a prediction, including `implied_empty`
    boxes: int  # boxes that were stored, at any confidence
    implied_empty: int  # samples that the source omits, and that count as having no detection
    unmatched_image_count: int  # images in the source that refer to no sample, or to several
    unmatched_images: list[AnnotationProblem] = field(metadata=TRUNCATED_IN_RECORD)  # each of them, with the reason
    unmatched_classes: dict[str, int]  # predictions of each class that the label set lacks; they are stored
    unnamed_classes: dict[str, int]  # boxes or masks with each id that has no name; dropped, or void in a mask
    threshold: float | None  # the confidence from which a box or a tag counts as predicted
    scores: dict[str, Score] = field(default_factory=dict)  # on val and test, where they have labels and predictions
    current_model: str  # the id of the current model for the task and label set
    decision: str  # the statement of which model is current and why
    notes: list[str]  # what had to be inferred, or was left out
    digest: str  # identifies the predictions, so that a repeated import adds nothing


def validate_options(options: ImportPredictionsOptions) -> None:
    """Raise SiftlakeError for an invalid model name, task or threshold."""
    if not MODEL_NAME.fullmatch(options.model) or RUN_ID.fullmatch(options.model):
        raise SiftlakeError(
            f"--model must be a name of up to 80 letters, digits, spaces and `_ . + @ / -` that is not a run's id, "
            f"not {options.model!r}."
        )
    if options.task is not None:
        get_task_spec(options.task)
    if options.threshold is not None and not 0 <= options.threshold <= 1:
        raise SiftlakeError(f"--threshold is a confidence from 0 to 1, not {options.threshold}.")


@define_command(ImportPredictionsOptions, validate_options)
def import_predictions(lake: LakeLike, options: ImportPredictionsOptions) -> ImportPredictionsResult:
    """Store another model's classes, tags, boxes or masks as the model `model`. They never become labels.

    In Python, `file` may also be a data frame, a list of COCO results, or a mapping from sample ids or paths to
    arrays or tensors: class probabilities, (n, 6) rows of x1, y1, x2, y2, confidence and class, a dict of `boxes`,
    `scores`, `labels` and `masks`, a (height, width) mask, or (classes, height, width) probabilities. A further import
    under the same name replaces the predictions of the samples that it covers. If any part of `file` is damaged,
    SiftlakeError is raised and nothing is stored.
    """
    lake, dataset = open_dataset(lake, options.dataset, options.where)
    settings = {
        "file": resolve_location(options.file) if isinstance(options.file, str | PathLike) else None,
        **{name: getattr(options, name) for name in ("model", "label_set", "where", "threshold")},
    }
    with begin_run(lake, IMPORT_VERB, dataset, settings, ("samples",), options.progress) as run:
        snapshot = run.get_snapshot()
        samples = snapshot.query_frame("""
            SELECT id, p.path, origin, split, p.width, p.height, p.synthetic
            FROM _present p LEFT JOIN _current_splits ON id = sample_id ORDER BY path""")
        samples = samples.filter(build_selection_filter(snapshot, options.where))
        report = ImportReport()
        class_matcher = ClassMatcher(snapshot, options.label_set, read_declared_classes(options.classes), report)
        options.progress("Reading predictions", 0, 0)
        reader_options = replace(options, task=options.task and TASK_SPECS[options.task].annotation_task)
        predictions = PredictionReader(snapshot, reader_options, samples, class_matcher, report).read_predictions()
        predictions = replace(predictions, task=options.task or predictions.task)
        _check_usable(predictions, report, samples, dataset)
        model = _create_model(snapshot, options, predictions)
        empty_ids = []
        if predictions.omits_empty_images:
            empty_ids = find_implied_empty_ids(
                snapshot, model.id, predictions.sample_ids, samples, model.label_set, options.where is not None
            )
        result = _build_result(snapshot, model, predictions, empty_ids, class_matcher, options.current)
        if _is_repeated(snapshot, result, options):
            return result
        all_samples = pl.DataFrame({"id": [*predictions.sample_ids, *empty_ids]})
        store_predictions(run, model, all_samples, _remap_predictions(predictions, model, empty_ids), options.progress)
        return run.finish(_score_and_store(run, model, result, options.threshold is None))


def _check_usable(predictions: PredictionSet, report: ImportReport, samples: pl.DataFrame, dataset: str) -> None:
    if not predictions.sample_ids:
        example = report.unmatched_images[0]
        raise SiftlakeError(
            f"The predictions refer to no sample of {dataset!r}: {example.name!r} {example.reason}, and the samples "
            f"have paths such as {samples['path'][0]!r}. For COCO results, pass --annotations."
        )
    if report.unnamed_classes and TASK_SPECS[predictions.task].has_boxes and not predictions.class_counts:
        raise SiftlakeError(
            f"None of the class ids {format_names(report.unnamed_classes)} has a name. Pass --classes or --annotations."
        )
    entries = map(predictions.load_prediction, range(len(predictions.sample_ids)))
    if TASK_SPECS[predictions.task].has_outlines and not any(entry.outlines for entry in entries):
        raise SiftlakeError(f"These predictions have no outlines, so --task cannot be {predictions.task}.")


def _create_model(snapshot: Snapshot, options: ImportPredictionsOptions, predictions: PredictionSet) -> ImportedModel:
    """Return the model to store. An existing one keeps its threshold and the indices of its classes."""
    config = ModelConfig.create_square(predictions.task, predictions.classes, 0)
    if list_imports(snapshot.runs, options.model):
        earlier = find_model(snapshot, options.model, None, options.label_set, "cpu")
        if (earlier.dataset, earlier.label_set, earlier.config.task) != (
            snapshot.dataset,
            options.label_set,
            config.task,
        ):
            raise SiftlakeError(
                f"{options.model} is already a {earlier.config.task} model of the data set {earlier.dataset!r} and "
                f"the label set {earlier.label_set!r}. Pass another name to --model."
            )
        config = replace(earlier.config, classes=list(dict.fromkeys(earlier.config.classes + predictions.classes)))
    return ImportedModel(
        lake=snapshot.lake,
        id=options.model,
        dataset=snapshot.dataset,
        label_set=options.label_set,
        architecture=IMPORTED_ARCHITECTURE,
        encoder="",
        config=config if options.threshold is None else replace(config, threshold=options.threshold),
        training_hashes=pl.Series([], dtype=pl.Int64),
    )


def _build_result(
    snapshot: Snapshot,
    model: Model,
    predictions: PredictionSet,
    empty_ids: list[str],
    class_matcher: ClassMatcher,
    force_current: bool,
) -> ImportPredictionsResult:
    task_spec, report = TASK_SPECS[predictions.task], class_matcher.report
    report.digest.update(repr((predictions.classes, empty_ids)).encode())
    known_names = class_matcher.list_current_names(task_spec.annotation_task)
    current_model, decision = _choose_current_model(snapshot, model, force_current)
    return ImportPredictionsResult(
        dataset=str(snapshot.dataset),
        model=model.id,
        task=predictions.task,
        format=predictions.format,
        classes=model.config.classes,
        images=len(predictions.sample_ids) + len(empty_ids),
        boxes=predictions.class_counts.total() if task_spec.has_boxes else 0,
        implied_empty=len(empty_ids),
        unmatched_image_count=len(report.unmatched_images),
        unmatched_images=report.unmatched_images,
        unmatched_classes={
            name: count
            for name, count in predictions.class_counts.most_common()
            if known_names and name not in known_names and not (task_spec.has_mask and name.lower() in VOID_NAMES)
        },
        unnamed_classes=dict(report.unnamed_classes.most_common()),
        threshold=model.config.threshold if task_spec.has_boxes or task_spec.has_tags else None,
        current_model=current_model,
        decision=decision,
        notes=report.notes,
        digest=report.digest.hexdigest(),
    )


def _choose_current_model(snapshot: Snapshot, model: Model, force: bool) -> tuple[str, str]:
    """An imported model cannot predict or be exported, so it replaces a trained one only with `force`."""
    task = model.config.task
    incumbent_id = get_current_model_ids(snapshot, model.label_set).get(task)
    if incumbent_id is None:
        return model.id, f"{model.id} is current: there was no other {task} model."
    if list_imports(snapshot.runs, incumbent_id):
        return model.id, f"{model.id} is current: it is the {task} model that was imported last."
    if force:
        return model.id, f"{model.id} is current: --current replaced the trained model {incumbent_id}."
    return incumbent_id, f"{incumbent_id} stays current: the imported {model.id} replaces it only with --current."


def _is_repeated(snapshot: Snapshot, result: ImportPredictionsResult, options: ImportPredictionsOptions) -> bool:
    """Return whether the model's last import had the same predictions, and no option asks for a change."""
    records = list_imports(snapshot.runs, result.model)
    is_current = get_current_model_ids(snapshot, options.label_set).get(result.task) == result.model
    has_same_content = records and [records[-1].outcome.get(key) for key in ("digest", "threshold")] == [
        result.digest,
        result.threshold,
    ]
    return bool(has_same_content) and (is_current or not options.current)


def _remap_predictions(
    predictions: PredictionSet, model: Model, empty_ids: list[str]
) -> Iterator[tuple[int, Prediction]]:
    """Yield each prediction in the model's class indices, and then an empty one for each of `empty_ids`."""
    classes = model.config.classes
    class_indices = np.array(list(map(classes.index, predictions.classes)), np.int32)
    for row in range(len(predictions.sample_ids)):
        prediction = predictions.load_prediction(row)
        if classes != predictions.classes:
            prediction = prediction._replace(labels=class_indices[prediction.labels])
            if prediction.probabilities is not None:
                probabilities = np.bincount(class_indices, prediction.probabilities, len(classes))
                prediction = prediction._replace(probabilities=probabilities)
        yield row, prediction
    yield from ((row, NO_BOXES) for row, _ in enumerate(empty_ids, len(predictions.sample_ids)))


def _score_and_store(
    run: Run, model: Model, result: ImportPredictionsResult, may_fit_threshold: bool
) -> ImportPredictionsResult:
    """Score the stored predictions on val and test, with a detector's threshold chosen on val, and store the model."""
    snapshot = run.get_snapshot()
    splits = set(snapshot.query_frame("SELECT DISTINCT split FROM _current_splits")["split"])
    load_labelled = cache(partial(load_labelled_samples, snapshot, model.config.task, model.label_set))
    scores, notes = {}, list(result.notes)
    for split in HOLDOUT_SPLITS:
        if split not in splits or not (evaluation := _evaluate_split(snapshot, model, load_labelled(), split)):
            continue
        can_fit = TASK_SPECS[model.config.task].has_boxes and len(evaluation.samples) >= MIN_SCORED_SAMPLES
        if split == "val" and may_fit_threshold and can_fit:
            threshold = find_best_threshold(evaluation.records, evaluation.evaluator.config)
            model = replace(model, config=replace(model.config, threshold=threshold))
            evaluation.evaluator.config = replace(evaluation.evaluator.config, threshold=threshold)
            result = replace(result, threshold=threshold)
            notes.append("The threshold maximises F1 on val. --threshold overrides it.")
        scores[split] = drop_large_confusion(evaluation.compute_score(None))
    model.store(run, {split: asdict(score) for split, score in scores.items()}, result.current_model == model.id)
    return replace(result, scores=scores, notes=notes)


def _evaluate_split(snapshot: Snapshot, model: Model, labelled: pl.DataFrame, split: str) -> Evaluation | None:
    with suppress(NotEnoughLabelsError):
        samples = select_scored_samples(snapshot, [model], labelled, split, model.label_set).samples
        evaluator = Evaluator(snapshot, model, samples, model.label_set)
        return evaluator.evaluate_predictions(model.predict_samples(snapshot, samples, {}))
    return None
