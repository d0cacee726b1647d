"""The summary of `evaluate`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from siftlake.cli.formatting import (
    MAX_LISTED_ITEMS,
    Lines,
    SummaryContext,
    format_count,
    format_list,
    format_reasons,
    format_table,
)
from siftlake.errors import format_names
from siftlake.pipelines.score_formatting import MIN_CLASS_SAMPLES, MIN_SCORED_SAMPLES, format_headline_metric

if TYPE_CHECKING:
    from siftlake.pipelines.models.detection_errors import DetectionErrors
    from siftlake.pipelines.models.evaluate import EvaluateResult, ModelScores
    from siftlake.pipelines.models.model_comparison import PairedComparison, PairedDifference
    from siftlake.training.metrics.base import Score

HIDDEN_SCORE = "-"
MAX_CHANGED_SAMPLES = 5  # in each direction


def format_score(title: str, score: Score) -> Lines:
    """Yield the headline metric of `score` after `title`, and then its other metrics."""
    yield f"{title}: {format_headline_metric(score)}"
    if score.samples >= MIN_SCORED_SAMPLES:
        _, *other_metrics = score.get_named_metrics().items()
        yield "    " + ", ".join(f"{name} {value:.1%}" for name, value in other_metrics if value is not None)


def format_evaluate(result: EvaluateResult, context: SummaryContext) -> Lines:
    for scores in filter(None, (result.baseline, result)):
        yield from _format_model_scores(scores, f"{scores.model} on {result.split} of {result.dataset!r}")
    yield from _format_omissions(result)
    if result.baseline and result.comparison:
        yield from _format_comparison(result, result.baseline.model, result.comparison)
        yield f"\n{result.decision}\nReport with images of the largest changes: {result.report}"
        return
    if result.score.classes and result.score.samples >= MIN_SCORED_SAMPLES:
        yield from _format_class_scores(result.score)
    yield from _format_confusion_matrix(result.score)
    if result.detection_errors:
        yield from _format_detection_errors(result.detection_errors)
    if result.slices:
        yield from _format_slices(result)
    yield f"\nReport with images of the worst errors: {result.report}"


def _format_model_scores(scores: ModelScores, title: str) -> Lines:
    yield from format_score(title, scores.score)
    if scores.mask_score:
        yield from format_score("  By mask IoU", scores.mask_score)
    if scores.unknown:
        yield f"  Classes unknown to the model: {format_names(scores.unknown)}. `siftlake classes --rename` maps them."


def _format_omissions(result: EvaluateResult) -> Lines:
    from siftlake.pipelines.datasets.usability import describe_exclusions  # defers Polars

    subject = "a model" if result.baseline else "the model"
    yield from format_count(
        result.fitted_on, f"Samples excluded because {subject} or its encoder was trained on their groups"
    )
    yield from format_count(result.unpredicted, "Samples excluded because they have no imported prediction")
    if result.excluded:
        yield f"  Excluded: {describe_exclusions(result.excluded)}."
    if result.imported:
        names = " and ".join(result.imported)
        yield f"  The training data of {names} is unknown. A score is too high if it included these samples."
    elif result.split == "train":
        yield "  This score includes training samples, so it does not estimate accuracy on new data."
    yield from format_reasons(result.skipped)


def _format_comparison(result: EvaluateResult, baseline_id: str, comparison: PairedComparison) -> Lines:
    tables = (
        ("metric", "samples", comparison.metrics, MIN_SCORED_SAMPLES),
        (f"{comparison.class_metric} by class", "examples", comparison.classes, MIN_CLASS_SAMPLES),
        (f"{comparison.metrics[0].name} by {result.by}", "samples", comparison.slices, MIN_SCORED_SAMPLES),
    )
    for title, count_header, differences, min_count in tables:
        if differences and result.score.samples >= MIN_SCORED_SAMPLES:
            header = [title, count_header, baseline_id, result.model, "difference", "95% interval"]
            yield "\n" + format_table(header, [_format_difference(row, min_count) for row in differences])
    yield ""
    for title, count, samples in (
        ("Regressed samples", comparison.regressed_count, comparison.regressed),
        ("Improved samples", comparison.improved_count, comparison.improved),
    ):
        yield from format_count(count, title)
        yield from format_list(
            f"{sample.path}: {sample.baseline_error:.0%} to {sample.candidate_error:.0%} wrong"
            if sample.label is None
            else f"{sample.path}: {sample.baseline_label} to {sample.candidate_label}, labelled {sample.label}"
            for sample in samples[:MAX_CHANGED_SAMPLES]
        )


def _format_difference(row: PairedDifference, min_count: int) -> list[object]:
    if row.count < min_count:
        return [row.name, row.count, HIDDEN_SCORE, HIDDEN_SCORE, HIDDEN_SCORE, "too few"]
    interval = f"{100 * row.low:+z.1f} to {100 * row.high:+z.1f}"
    return [
        row.name,
        row.count,
        f"{row.baseline:.1%}",
        f"{row.candidate:.1%}",
        f"{100 * row.difference:+z.1f}",
        interval,
    ]


def _format_detection_errors(errors: DetectionErrors) -> Lines:
    yield f"\nAt a confidence of {errors.threshold:.2f} and an IoU of 0.5:"
    rows = [(row.cause, row.false_positives, row.false_negatives) for row in errors.by_cause]
    yield format_table(["cause", "false positives", "false negatives"], rows)
    size_rows = [(row.size, row.true_positives, row.false_positives, row.false_negatives) for row in errors.by_size]
    yield "\n" + format_table(["object size", "true positives", "false positives", "false negatives"], size_rows)


def _format_class_scores(score: Score) -> Lines:
    rows = []
    has_small_class = False
    for class_row in score.classes:
        is_small = class_row["boxes" if "boxes" in class_row else "samples"] < MIN_CLASS_SAMPLES
        has_small_class |= is_small
        rows.append([_format_class_cell(value, is_small) for value in class_row.values()])
    yield "\n" + format_table(list(score.classes[0]), rows)
    if has_small_class:
        yield f"Scores are not shown for classes with fewer than {MIN_CLASS_SAMPLES} labelled examples."


def _format_class_cell(value: object, is_small_class: bool) -> object:
    if value is None or isinstance(value, float):
        return HIDDEN_SCORE if value is None or is_small_class else f"{value:.1%}"
    return value


def _format_confusion_matrix(score: Score) -> Lines:
    confusion = getattr(score, "confusion", ())
    if 0 < len(confusion) <= MAX_LISTED_ITEMS:
        labels = [class_row["label"] for class_row in score.classes]
        rows = [[label, *counts] for label, counts in zip(labels, confusion, strict=True)]
        yield "\n" + format_table(["true \\ predicted", *labels], rows)


def _format_slices(result: EvaluateResult) -> Lines:
    rows = [
        (value, score.samples, f"{score.headline[1]:.1%}", f"{score.low:.0%} to {score.high:.0%}")
        if score.samples >= MIN_SCORED_SAMPLES
        else (value, score.samples, HIDDEN_SCORE, "too few samples")
        for value, score in result.slices.items()
    ]
    yield "\n" + format_table([str(result.by), "samples", result.score.headline[0], "95% interval"], rows)
