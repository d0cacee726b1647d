"""Summaries of the commands that check, clean and split a data set."""

from __future__ import annotations

import json
from collections import Counter
from typing import TYPE_CHECKING

from siftlake.cli.formatting import (
    MAX_LISTED_ITEMS,
    Lines,
    SummaryContext,
    format_count,
    format_list,
    format_table,
    pluralise,
)
from siftlake.errors import format_names
from siftlake.pipelines.score_formatting import MIN_SCORED_SAMPLES, describe_too_few_samples, format_gain
from siftlake.tasks import TAG

if TYPE_CHECKING:
    from siftlake.pipelines.curation.audit import AuditResult
    from siftlake.pipelines.curation.clean import CleanResult
    from siftlake.pipelines.curation.cleaning_effect import CleaningEffect
    from siftlake.pipelines.curation.split import SplitResult
    from siftlake.pipelines.curation.validate import ValidateResult

OBJECT_ACTION_DESCRIPTIONS = {
    "withhold": "Suspect boxes and mask regions that training now ignores",
    "relabel": "Boxes and mask regions that training now uses as corrected by the model",
    "queue": "Boxes and mask regions queued for review and left unchanged",
    "dismiss": "Issues of boxes and masks that were permanently dismissed",
    "release": "Earlier decisions on boxes and masks that no longer apply",
}
CLEANING_ACTION_DESCRIPTIONS = {
    "consensus": "Labels set to the annotators' weighted consensus instead of the majority vote",
    "withhold": "Suspect labels withheld from training and queued for review",
    "relabel": "Labels replaced by the model's prediction, and marked as such",
    "queue": "Labels queued for review and left unchanged",
    "dismiss": "Samples whose issues were permanently dismissed",
    "release": "Earlier cleaning decisions that no longer apply",
}


def format_audit(result: AuditResult, context: SummaryContext) -> Lines:
    issue_counts = ", ".join(f"{count:,} {kind}" for kind, count in result.issues.items())
    yield f"Audited {pluralise(result.samples, 'sample')}. Issues: {issue_counts}."
    if result.noise_rate is not None:
        yield f"  Estimated error rate of the checked labels: {result.noise_rate:.1%}"
    if result.tag_noise_rate is not None:
        yield f"  Estimated fraction of samples with a wrong or missing tag: {result.tag_noise_rate:.1%}"
    if result.sensitivity:
        fractions = ", ".join(f"{fraction:.0%} {kind}" for kind, fraction in result.sensitivity.items())
        yield f"  Simulated errors that the checks of boxes and masks find: {fractions}"
    yield from _format_annotators(result)
    yield from _format_drift(result)
    yield from (f"  The {kind} check could not run: {reason}." for kind, reason in result.not_run.items())
    yield from (f"  {note}" for note in result.notes)


def _format_annotators(result: AuditResult) -> Lines:
    for annotator in sorted(result.annotators, key=lambda annotator: annotator.quality)[:MAX_LISTED_ITEMS]:
        statistics = [pluralise(annotator.labels, "label")]
        if annotator.labels >= MIN_SCORED_SAMPLES:
            statistics.append(f"estimated accuracy {annotator.quality:.0%}")
            if annotator.agreement is not None:
                statistics.append(f"agreement with other annotators {annotator.agreement:.0%}")
        yield f"  {annotator.annotator or '(no annotator)'}: {', '.join(statistics)}"


def _format_drift(result: AuditResult) -> Lines:
    drifted = [drift for drift in result.drift if drift.images_differ or drift.classes_differ]
    for drift in drifted:
        differences = []
        if drift.images_differ:
            differences.append(f"images (AUC {drift.auc:.2f})")
        if drift.classes_differ:
            differences.append(f"class distribution (by {drift.class_shift or 0:.0%} of the labels)")
        yield f"  Drift: {drift.kind} {drift.name} differs from {drift.versus} in its {' and '.join(differences)}."
    if result.drift and not drifted:
        yield f"  No drift was found in {pluralise(len(result.drift), 'comparison')}."


def format_clean(result: CleanResult, context: SummaryContext) -> Lines:
    has_changes = bool(result.changes or result.objects.changes)
    if result.dry_run:
        yield "Dry run: nothing was written. A real run would make " + (
            "these changes." if has_changes else "no changes."
        )
    else:
        yield "Cleaned the data set." if has_changes else "Nothing changed."
    for action, description in CLEANING_ACTION_DESCRIPTIONS.items():
        yield from format_count(result.changes.get(action, 0), description)
    yield from format_list(_describe_suspect_labels(result))
    yield from _format_cleaning_effect(result)
    yield from result.notes
    yield from _format_object_cleaning(result, context)
    for column, sheet in (("label", result.sheet), ("tags", result.tag_sheet)):
        if sheet:
            yield f"Labels awaiting review: {result.waiting:,}. Fill in the {column} column of {sheet}, then import it:"
            yield f"  {context.format_command('label', sheet, '--review')}"


def _format_object_cleaning(result: CleanResult, context: SummaryContext) -> Lines:
    objects = result.objects
    for action, description in OBJECT_ACTION_DESCRIPTIONS.items():
        yield from format_count(objects.changes.get(action, 0), description)
    yield from format_list(
        f"{change.path}: {change.kind}, {change.suggestion} (error probability {change.score:.0%})"
        for change in objects.listed
        if change.action != "dismiss"
    )
    if objects.effect:
        yield "Effect of cleaning on a light head, scored against the uncleaned held-out annotations:"
    elif objects.changes.keys() & {"withhold", "relabel"}:
        yield "The effect of cleaning was not measured: that needs feature maps, and enough images in train and val."
    for effect in objects.effect:
        if effect.samples < MIN_SCORED_SAMPLES:
            yield f"  {effect.split}: {describe_too_few_samples(effect.samples)}"
            continue
        yield (
            f"  {effect.split} ({effect.samples:,} samples): {effect.metric} {effect.before:.1%} -> "
            f"{effect.after:.1%}, {format_gain(effect.after - effect.before, effect.low, effect.high)}"
        )
    yield from objects.notes
    if objects.waiting and not result.dry_run:
        yield f"Boxes and mask regions awaiting review: {objects.waiting:,}. Use the dashboard's Review page, or:"
        yield f"  {context.format_command('sql', 'FROM object_issues')}"


def _describe_suspect_labels(result: CleanResult) -> Lines:
    for change in result.listed:
        if change.action not in ("withhold", "relabel", "queue"):
            continue
        if change.task == TAG:
            tags, suggested_tags = (set(json.loads(text or "[]")) for text in (change.label, change.suggestion))
            edits = {"lacks": suggested_tags - tags, "should not have": tags - suggested_tags}
            description = " and ".join(
                f"{verb} {format_names(sorted(names))}" for verb, names in edits.items() if names
            )
            yield f"{change.path}: {description} (error probability {change.score or 0:.0%})"
        elif change.suggestion:
            yield (
                f"{change.path}: labelled {change.label!r}, predicted {change.suggestion!r} "
                f"(error probability {change.score or 0:.0%})"
            )
        else:
            yield f"{change.path}: labelled {change.label!r}, but a duplicate has a different label"


def _format_cleaning_effect(result: CleanResult) -> Lines:
    if result.effect:
        yield "Effect of cleaning on a linear probe, scored against the uncleaned held-out labels:"
    elif result.changes.keys() & {"withhold", "relabel", "consensus"} and not result.tag_effect:
        yield "The effect of cleaning was not measured: that needs labels in val or test, and two classes in train."
    yield from _format_probe_effects(result.effect, "accuracy")
    if result.tag_effect:
        yield "Effect of cleaning on a linear probe of tags, scored against the uncleaned held-out tags:"
    yield from _format_probe_effects(result.tag_effect, "exact match")


def _format_probe_effects(effects: dict[str, CleaningEffect], metric_name: str) -> Lines:
    for split, effect in effects.items():
        if effect.samples < MIN_SCORED_SAMPLES:
            yield f"  {split}: {describe_too_few_samples(effect.samples)}"
            continue
        yield (
            f"  {split} ({effect.samples:,} samples): {metric_name} {effect.before:.1%} -> {effect.after:.1%}, "
            f"{format_gain(effect.after - effect.before, effect.low, effect.high)}; "
            f"macro F1 {effect.macro_f1_before:.1%} -> {effect.macro_f1_after:.1%}"
        )


def format_split(result: SplitResult, context: SummaryContext) -> Lines:
    rows = [(split, sample_count, result.groups[split]) for split, sample_count in result.samples.items()]
    yield format_table(["split", "samples", "groups"], rows)
    yield from format_count(result.assigned, "Samples assigned to a split for the first time")
    yield from format_count(
        result.moved,
        "Samples moved to another split",
        "Train again: earlier models may have been trained on the new val and test samples.",
    )
    yield from format_count(result.declared, "Samples whose split your files declare", "--redraw ignores those splits.")
    yield from format_count(result.crossing, "Groups that span several declared splits")
    yield from format_count(result.waiting, "Samples without a split until they are embedded")
    yield from (f"  {split} has no sample of {format_names(classes)}." for split, classes in result.lacking.items())
    yield from (f"  There is no {split} split." for split in ("val", "test") if split not in result.samples)


def format_validate(result: ValidateResult, context: SummaryContext) -> Lines:
    for check in result.checks:
        status = "FAILED" if check.status == "failed" else check.status
        yield f"{status:8} {check.name}" + (f": {check.detail}" if check.detail else "")
        if check.remedy:
            yield f"{'':8} {check.remedy}"
    status_counts = Counter[str](check.status for check in result.checks)
    totals = ", ".join(
        f"{status_counts[status]} {status}"
        for status in ("passed", "failed", "warned", "not run")
        if status_counts[status]
    )
    yield f"Validation {'passed' if result.ok else 'failed'}: {totals}."
