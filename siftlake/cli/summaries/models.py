"""Summaries of `train`, `import_predictions` and `predict`."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from siftlake.cli.formatting import (
    MAX_LISTED_ITEMS,
    Lines,
    SummaryContext,
    format_count,
    format_list,
    format_reasons,
    format_table,
    pluralise,
)
from siftlake.cli.summaries.evaluation import format_score
from siftlake.pipelines.score_formatting import MIN_SCORED_SAMPLES
from siftlake.tasks import TASK_SPECS

if TYPE_CHECKING:
    from siftlake.pipelines.models.importing.import_predictions import ImportPredictionsResult
    from siftlake.pipelines.models.predict import PredictResult
    from siftlake.pipelines.training.train import TrainResult


def format_train(result: TrainResult[Any], context: SummaryContext) -> Lines:
    is_probe = result.architecture == "probe"
    model_kind = "a linear probe" if is_probe else f"a network ({result.architecture}, task {result.task})"
    samples = pluralise(result.trained_on, "label" if TASK_SPECS[result.task].has_class_label else "image")
    yield f"Trained {model_kind} on {samples} in {pluralise(len(result.classes), 'class', 'classes')}: {result.model}."
    yield from format_count(result.synthetic, "Synthetic samples among them")
    yield from format_count(result.leaks_left_out, "Excluded as duplicates of val or test samples", "See `audit`.")
    yield from format_count(result.withheld, "Labels withheld by `clean` until they are reviewed")
    if result.thresholds:
        listed = [f"{tag!r} {threshold:.2f}" for tag, threshold in result.thresholds.items()]
        remainder = ", and more in `models.card`" if len(listed) > MAX_LISTED_ITEMS else ""
        yield f"  Thresholds: {', '.join(listed[:MAX_LISTED_ITEMS])}{remainder}."
    if result.plan:
        yield f"  Plan: {result.plan.describe()}."
    if any(stage.epochs for stage in result.stages):
        yield from _format_stages(result)
    for split, score in result.scores.items():
        yield from format_score(f"  {split}", score)
    if "test" in result.scores:
        yield f"  Per-class scores and worst errors: {context.format_command('evaluate', '--model', result.model)}"
    yield from (f"  {note}" for note in result.notes)
    yield from format_reasons(result.skipped)
    yield result.decision
    predict_command = context.format_command("predict", "--task", result.task)
    yield from format_count(result.unpredicted, "Samples without a prediction", f"To predict them: {predict_command}")
    for label_set, label_set_result in result.also.items():
        yield f"Trained jointly on the label set {label_set!r}:"
        yield from format_train(label_set_result, replace(context, label_set=label_set))


def _format_stages(result: TrainResult[Any]) -> Lines:
    metric_name = TASK_SPECS[result.task].selection_metric_name
    has_few_val_samples = "val" in result.scores and result.scores["val"].samples < MIN_SCORED_SAMPLES
    for stage in result.stages:
        details = [stage.name]
        if stage.epochs:
            details.append(f"{stage.epochs:.1f} epochs in {stage.seconds:.0f} s")
            if stage.resumed:
                details.append("resumed")
        if stage.val is not None and not has_few_val_samples:
            details.append(f"val {metric_name} {stage.val:.1%}")
        if not stage.kept:
            details.append("discarded")
        yield f"  Stage: {', '.join(details)}"


def format_import_predictions(result: ImportPredictionsResult, context: SummaryContext) -> Lines:
    boxes = (
        f"{pluralise(result.boxes, 'box', 'boxes')} on " if TASK_SPECS[result.task].has_boxes else "predictions for "
    )
    content = f"{boxes}{pluralise(result.images, 'sample')} ({result.format}, task {result.task})"
    yield f"Imported {content} as {result.model}." if result.run else f"{result.model} already has these {content}."
    yield from format_count(
        result.implied_empty,
        "Samples that the source omits, counted as having no detection",
        "If the model did not run on them, undo this run and pass --where.",
    )
    yield from format_count(result.unmatched_image_count, "Images that were not matched")
    yield from format_list(f"{image.name}: {image.reason}" for image in result.unmatched_images)
    yield from format_count(
        len(result.unmatched_classes), "Classes that the label set lacks", "`siftlake classes --rename` maps them."
    )
    yield from format_list(
        f"{name}: {pluralise(count, 'prediction')}" for name, count in result.unmatched_classes.items()
    )
    yield from format_count(
        len(result.unnamed_classes), "Class ids without a name, which were left out", "Pass --classes."
    )
    yield from format_list(
        f"{name}: {pluralise(count, 'prediction')}" for name, count in result.unnamed_classes.items()
    )
    yield from (f"  {note}" for note in result.notes)
    if result.threshold is not None:
        yield f"  Threshold: {result.threshold:.2f}"
    for split, score in result.scores.items():
        yield from format_score(f"  {split}", score)
    if result.run:
        yield result.decision
    yield f"Scores and errors: {context.format_command('evaluate', '--model', result.model)}"


def format_predict(result: PredictResult, context: SummaryContext) -> Lines:
    yield f"Predicted {pluralise(result.images, 'image')} with {result.model}."
    yield from format_count(result.already, "Samples that already had a prediction from this model")
    yield from format_reasons(result.skipped)
    if result.predictions is None:
        query = f"FROM all_predictions WHERE model = '{result.model}'"
        yield f"To list the predictions: {context.format_command('sql', query)}"
        return
    rows = [vars(row) for row in (result.segments or result.predictions)[:MAX_LISTED_ITEMS]]
    columns = [column for column in rows[0] if any(row[column] is not None for row in rows)]
    yield format_table(columns, [[row[column] for column in columns] for row in rows])
    yield from format_list(
        f"{video}: " + ", ".join(f"{seconds:.1f} s of {label}" for label, seconds in class_seconds.items() if seconds)
        for video, class_seconds in result.seconds.items()
    )
    output = pluralise(len(result.predictions), "prediction") + (" and their segments" if result.segments else "")
    if result.folder:
        yield f"Wrote {output} to {result.folder}."
    elif result.segments or len(rows) < len(result.predictions):
        yield f"Pass --out or --json to get all {output}."
