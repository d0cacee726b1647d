"""`audit`: find low-quality images, duplicates, leaks, outliers, suspect annotations and drift."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import polars as pl

from siftlake.commands.curation import AuditOptions
from siftlake.commands.definition import define_command
from siftlake.errors import NotEnoughLabelsError, format_names
from siftlake.lake.schema import TAG_ISSUE_KIND
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.store import LakeLike
from siftlake.lake.writing import DatasetOutcome, Run
from siftlake.pipelines.curation.check_coverage import Coverage, summarize_coverage
from siftlake.pipelines.curation.compared_models import ComparedModels, find_compared_models, get_prediction_state
from siftlake.pipelines.curation.drift import Drift, measure_drift
from siftlake.pipelines.curation.issue_store import ISSUE_KINDS, OBJECT_ISSUE_KINDS, replace_issues
from siftlake.pipelines.curation.object_issue_store import replace_object_issues
from siftlake.pipelines.datasets.dataset_scope import (
    begin_selection_run,
    build_selection_filter,
    load_samples,
    open_dataset,
)
from siftlake.pipelines.datasets.embedding_pool import EmbeddingPool, load_pool
from siftlake.pipelines.splits.automatic import assign_missing_splits

if TYPE_CHECKING:
    from siftlake.pipelines.curation.label_quality import LabelAssessment
    from siftlake.pipelines.datasets.duplicate_graph import DuplicateGraph

STORED_SETTINGS = ("where", "label_set", "model", "exhaustive")
NO_VECTORS_REASON = "there are no vectors; run `siftlake embed`"
UNEMBEDDED_REASON = "have no vector (run `siftlake embed`)"


@dataclass(frozen=True)
class AnnotatorScore:
    annotator: str | None  # None for labels that were imported without a name
    labels: int  # the annotator's label count
    quality: float  # the expected fraction of those labels that is correct
    agreement: float | None  # how often another annotator gave the same label


@dataclass(frozen=True, kw_only=True)
class AuditResult(DatasetOutcome):
    samples: int  # the number of audited samples
    annotated: int = 0  # how many of them have boxes or a mask
    issues: dict[str, int]  # kind -> issues that are not dismissed or excluded; no entry for a check that could not run
    not_run: dict[str, str]  # kind -> why its check could not run
    unchecked: dict[str, int] = field(default_factory=dict)  # kind -> the samples on which its check could not run
    notes: list[str]  # on checks that ran only in part
    sensitivity: dict[str, float] = field(default_factory=dict)  # kind -> the fraction of simulated errors it finds
    noise_rate: float | None  # the expected fraction of the checked labels that is wrong
    tag_noise_rate: float | None = None  # the expected fraction of the checked samples that has a wrong tag
    annotators: list[AnnotatorScore]  # empty unless there are several
    drift: list[Drift]  # one entry per comparison of splits, domains or batches


@dataclass
class AuditFindings:
    """Accumulates the output of the checks."""

    issues: list[pl.DataFrame] = field(default_factory=list)
    not_run: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    label_assessment: "LabelAssessment | None" = None
    tag_noise_rate: float | None = None
    drift: list[Drift] = field(default_factory=list)
    coverages: list[Coverage] = field(default_factory=list)
    sensitivities: dict[str, float] = field(default_factory=dict)


@define_command(AuditOptions)
def audit(lake: LakeLike, options: AuditOptions) -> AuditResult:
    """Check the images, labels, tags, boxes and masks, and update the `issues` view. No annotation is changed.

    Samples selected by `where` are still compared with the whole data set.
    """
    where, label_set, seed = options.where, options.label_set, options.seed
    lake, dataset = open_dataset(lake, options.dataset, where)
    split_notes = assign_missing_splits(lake, dataset, label_set, seed, options.progress)
    settings = {name: getattr(options, name) for name in STORED_SETTINGS} | get_prediction_state(
        lake, dataset, label_set
    )
    with begin_selection_run(lake, "audit", dataset, settings, (), options.progress, seed=seed) as run:
        if previous_result := run.find_reusable_outcome(AuditResult):
            return previous_result
        snapshot = run.get_snapshot()
        samples = load_samples(snapshot, label_set).with_columns(label="given")
        models = find_compared_models(snapshot, label_set, options.model)
        findings = _run_checks(snapshot, samples, options)
        _check_against_networks(findings, snapshot, samples, models, label_set)
        selected_samples = samples.filter(build_selection_filter(snapshot, where))
        selected = selected_samples.select(sample_id="id")
        if samples["annotated"].any():
            replace_object_issues(run, _check_objects(findings, run, samples, models, options), selected, label_set)
        replace_issues(run, findings.issues, selected, label_set, ISSUE_KINDS)
        if findings.label_assessment:
            findings.label_assessment.write_statistics(run, label_set)
        query = """
            SELECT kind, count(*) FROM issues SEMI JOIN selected USING (sample_id)
            WHERE status NOT IN ('dismissed', 'excluded') AND coalesce(label_set = ?, true) GROUP BY kind"""
        issue_counts = dict(run.get_snapshot().query_frame(query, label_set, selected=selected).iter_rows())
        result = _build_result(dataset, findings, selected_samples, issue_counts)
        return replace(run.finish(result, even_if_empty=True), split_notes=split_notes)


def _build_result(
    dataset: str, findings: AuditFindings, selected_samples: pl.DataFrame, issue_counts: dict[str, int]
) -> AuditResult:
    coverages = (coverage for coverage in findings.coverages if coverage.kind not in findings.not_run)
    summary = summarize_coverage(coverages, selected_samples["id"], issue_counts)
    not_run = findings.not_run | summary.not_run
    assessment = findings.label_assessment
    annotators = [AnnotatorScore(*row) for row in assessment.annotators.iter_rows()] if assessment else []
    covered_kinds = {coverage.kind for coverage in findings.coverages}
    is_applicable = {kind: kind in covered_kinds for kind in (TAG_ISSUE_KIND, "model_disagrees", *OBJECT_ISSUE_KINDS)}
    is_applicable["disputed"] = len(annotators) > 1
    all_kinds = *ISSUE_KINDS, *OBJECT_ISSUE_KINDS
    checked_kinds = [kind for kind in all_kinds if kind not in not_run and is_applicable.get(kind, True)]
    return AuditResult(
        dataset=dataset,
        samples=len(selected_samples),
        annotated=int(selected_samples["annotated"].sum()),
        issues=dict.fromkeys(checked_kinds, 0) | dict(sorted(issue_counts.items())),
        not_run=not_run,
        unchecked=summary.unchecked_counts,
        notes=[*findings.notes, *summary.notes],
        sensitivity={kind: value for kind, value in findings.sensitivities.items() if kind not in not_run},
        noise_rate=assessment.estimate_noise_rate() if assessment and "label" not in not_run else None,
        tag_noise_rate=None if TAG_ISSUE_KIND in not_run else findings.tag_noise_rate,
        annotators=annotators if len(annotators) > 1 else [],
        drift=findings.drift,
    )


def _run_checks(snapshot: Snapshot, samples: pl.DataFrame, options: AuditOptions) -> AuditFindings:
    from siftlake.pipelines.curation.issue_detection import find_duplicate_issues, find_group_leaks, find_quality_issues
    from siftlake.pipelines.datasets.duplicate_graph import load_duplicate_graph

    options.progress("Looking for duplicates and outliers", 0, 0)
    graph_samples, duplicates = load_duplicate_graph(snapshot, samples)
    duplicate_issues = find_duplicate_issues(snapshot, samples, graph_samples, duplicates.links.get_duplicates())
    findings = AuditFindings([*find_quality_issues(samples), duplicate_issues, find_group_leaks(snapshot)])
    if samples["label"].is_null().all():
        findings.not_run["label_conflict"] = "there are no class labels"
    if samples["split"].is_null().all():
        findings.not_run["leak"] = "there are no splits yet"
    pool = load_pool(snapshot, graph_samples)
    if pool is None:
        findings.not_run |= dict.fromkeys(("outlier", "label", "drift"), NO_VECTORS_REASON)
    else:
        _check_outliers(findings, pool, duplicates)
        _check_labels(findings, snapshot, pool, duplicates, options)
        _check_drift(findings, snapshot, pool, options.seed)
    if samples["tagged"].any():
        _check_tags(findings, snapshot, samples, pool, duplicates, options)
    findings.coverages += _list_vector_coverages(samples, graph_samples)
    return findings


def _check_outliers(findings: AuditFindings, pool: EmbeddingPool, duplicates: "DuplicateGraph") -> None:
    from siftlake.curation.image_quality import MIN_OUTLIER_SAMPLE_COUNT, can_find_outliers
    from siftlake.pipelines.curation.issue_detection import find_outlier_issues

    if len(duplicates.neighbours.rows) < MIN_OUTLIER_SAMPLE_COUNT:
        findings.not_run["outlier"] = f"it needs {MIN_OUTLIER_SAMPLE_COUNT} distinct images"
    elif not can_find_outliers(duplicates.neighbours):
        reason = "most images are so far from their neighbours that no distance can reach the cutoff"
        findings.not_run["outlier"] = reason
    else:
        findings.issues.append(find_outlier_issues(pool, duplicates))


def _check_labels(
    findings: AuditFindings,
    snapshot: Snapshot,
    pool: EmbeddingPool,
    duplicates: "DuplicateGraph",
    options: AuditOptions,
) -> None:
    from siftlake.pipelines.curation.label_quality import assess_labels

    options.progress("Checking labels", 0, 0)
    try:
        assessment = assess_labels(snapshot, pool, duplicates, options.label_set, options.model, options.seed)
    except NotEnoughLabelsError as error:
        findings.not_run["label"] = str(error)
        return
    findings.label_assessment = assessment
    findings.issues.append(assessment.build_issues())
    findings.notes += assessment.notes
    labelled_ids = pool.samples.drop_nulls("label")["id"]
    is_assessed = labelled_ids.is_in(assessment.samples["sample_id"].implode())
    unrecognised_ids = assessment.samples.filter(~pl.col("is_checked"))["sample_id"]
    unchecked_ids = {
        "are in classes with too few distinct images": labelled_ids.filter(~is_assessed),
        "are in classes that the model cannot recognise": unrecognised_ids,
    }
    findings.coverages.append(Coverage("label", labelled_ids, unchecked_ids))


def _check_tags(
    findings: AuditFindings,
    snapshot: Snapshot,
    samples: pl.DataFrame,
    pool: EmbeddingPool | None,
    duplicates: "DuplicateGraph",
    options: AuditOptions,
) -> None:
    from siftlake.pipelines.curation.tag_quality import assess_tags

    if pool is None:
        findings.not_run[TAG_ISSUE_KIND] = NO_VECTORS_REASON
        return
    options.progress("Checking tags", 0, 0)
    try:
        assessment = assess_tags(snapshot, pool, duplicates, options.label_set, options.seed)
    except NotEnoughLabelsError as error:
        findings.not_run[TAG_ISSUE_KIND] = str(error)
        return
    findings.issues.append(assessment.issues)
    findings.notes += assessment.notes
    findings.tag_noise_rate = assessment.noise_rate
    tagged_ids = samples.filter("tagged")["id"]
    unembedded_ids = tagged_ids.filter(~tagged_ids.is_in(pool.samples["id"].implode()))
    findings.coverages.append(Coverage(TAG_ISSUE_KIND, tagged_ids, {UNEMBEDDED_REASON: unembedded_ids}))


def _check_drift(findings: AuditFindings, snapshot: Snapshot, pool: EmbeddingPool, seed: int) -> None:
    findings.drift, skipped_names = measure_drift(snapshot, pool, seed)
    requirement = "it needs 20 samples on each side of a split, a domain or a batch"
    if not findings.drift:
        findings.not_run["drift"] = requirement
    elif skipped_names:
        findings.notes.append(f"The drift check could not run on {format_names(skipped_names)}: {requirement}.")


def _check_against_networks(
    findings: AuditFindings, snapshot: Snapshot, samples: pl.DataFrame, models: ComparedModels, label_set: str
) -> None:
    if models.sample_models:
        from siftlake.pipelines.curation.model_disagreement import find_model_disagreements

        issues, coverages = find_model_disagreements(snapshot, samples, models.sample_models.values(), label_set)
        findings.issues.append(issues)
        findings.coverages += coverages


def _check_objects(
    findings: AuditFindings, run: Run, samples: pl.DataFrame, models: ComparedModels, options: AuditOptions
) -> pl.DataFrame:
    """Return the issues of boxes and masks."""
    from siftlake.pipelines.curation.object_quality import assess_objects

    assessment = assess_objects(run, samples, models.object_models, options)
    findings.coverages += assessment.coverages
    findings.notes += assessment.notes
    findings.sensitivities = assessment.sensitivities
    return assessment.issues


def _list_vector_coverages(samples: pl.DataFrame, embedded_samples: pl.DataFrame) -> list[Coverage]:
    """Samples without a vector are checked only for image quality and for exact duplicates."""
    if len(embedded_samples) == len(samples):
        return []
    samples = samples.select("id", "label", "split", embedded=pl.col("id").is_in(embedded_samples["id"].implode()))
    applicable = dict.fromkeys(("label", "label_conflict"), samples.drop_nulls("label"))
    applicable |= {"leak": samples.drop_nulls("split"), "near_duplicate": samples, "outlier": samples}
    return [
        Coverage(kind, rows["id"], {UNEMBEDDED_REASON: rows.filter(~pl.col("embedded"))["id"]})
        for kind, rows in applicable.items()
    ]
