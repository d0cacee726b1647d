"""The check of boxes and masks that `audit` and `clean` share."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from siftlake.arrays import assign_grouped_folds
from siftlake.commands.curation import ObjectCheckOptions
from siftlake.errors import format_names
from siftlake.lake.queries import get_active_encoder
from siftlake.lake.schema import OBJECT_EDIT_ORIGIN
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.writing import Run
from siftlake.pipelines.curation.box_ground_truth import BoxGroundTruth
from siftlake.pipelines.curation.box_issues import assess_box_classes, find_geometry_issues, load_boxes
from siftlake.pipelines.curation.check_coverage import Coverage
from siftlake.pipelines.curation.label_folds import compute_fold_groups
from siftlake.pipelines.curation.mask_ground_truth import MaskGroundTruth, attach_region_ids
from siftlake.pipelines.curation.object_disagreement import (
    GroundTruth,
    ObjectComparison,
    compare_with_head,
    compare_with_model,
)
from siftlake.pipelines.curation.object_issue_store import merge_issues
from siftlake.pipelines.datasets.dataset_scope import encode_categories
from siftlake.pipelines.datasets.duplicate_graph import load_duplicate_graph
from siftlake.pipelines.datasets.image_loading import attach_uris
from siftlake.pipelines.datasets.object_embedding import embed_objects
from siftlake.pipelines.models.base import Model
from siftlake.tasks import DETECT, SEGMENT

MIN_SENSITIVITY = 0.1  # below it, a check that finds nothing counts as not run
MIN_NOTED_OMISSIONS = 10  # of one class

type Comparisons = dict[str | None, ObjectComparison]  # by model id, which is None for the light head


@dataclass
class ObjectAssessment:
    samples_by_task: dict[str, pl.DataFrame]  # from `load_annotated_samples`
    issues: pl.DataFrame = field(default_factory=pl.DataFrame)
    coverages: list[Coverage] = field(default_factory=list)  # one for each kind that applies
    sensitivities: dict[str, float] = field(default_factory=dict)  # kind -> the fraction of simulated errors found
    notes: list[str] = field(default_factory=list)


def assess_objects(
    run: Run, samples: pl.DataFrame, models: dict[str, Model], options: ObjectCheckOptions
) -> ObjectAssessment:
    """Check the boxes and masks of `samples`, which come from `load_samples`, after embedding any new objects.

    `models` has, by task, a model whose stored predictions are compared as well as those of the light head.
    """
    if get_active_encoder(run.get_snapshot()):
        embed_objects(run, progress=options.progress)
    snapshot = run.get_snapshot()
    assessment = ObjectAssessment(load_annotated_samples(snapshot, samples, options))
    tables = []
    for task, task_samples in assessment.samples_by_task.items():
        tables += CHECK_FUNCTIONS[task](assessment, snapshot, task_samples, models.get(task), options)
    issues = merge_issues(snapshot, tables or [pl.DataFrame({"kind": []})])
    assessment.issues = attach_region_ids(snapshot, issues, options.label_set)
    return assessment


def load_annotated_samples(
    snapshot: Snapshot, samples: pl.DataFrame, options: ObjectCheckOptions
) -> dict[str, pl.DataFrame]:
    """Return, for each spatial task that has any, the annotated `samples` with their `uris` and `fold_group`."""
    graph_samples, duplicates = load_duplicate_graph(snapshot, samples)
    groups = graph_samples.select("id", fold_group=compute_fold_groups(snapshot, graph_samples, duplicates))
    samples = samples.join(groups, on="id", how="left", maintain_order="left")
    samples = attach_uris(snapshot, samples.with_columns(pl.col("fold_group").fill_null(pl.col("group_id"))))
    samples_by_task = {task: _load_task_samples(snapshot, samples, task, options) for task in CHECK_FUNCTIONS}
    return {task: task_samples for task, task_samples in samples_by_task.items() if len(task_samples)}


def _load_task_samples(
    snapshot: Snapshot, samples: pl.DataFrame, task: str, options: ObjectCheckOptions
) -> pl.DataFrame:
    """Return the usable `samples` that are annotated for `task`, with their `classes` and their `fold`.

    `reviewed` is true if a person has reviewed the whole annotation, and `has_objects` unless it is empty.
    """
    query = """
        WITH annotated AS (
            SELECT sample_id AS id, coalesce(
                list_transform(legend, lambda entry: entry.label),
                [shape.label FOR shape IN objects IF shape.fault IS NULL AND NOT shape.iscrowd]) AS labels
            FROM _renamed_annotations WHERE current AND usable AND task = $2 AND label_set = $3
        ), reviews AS (
            SELECT sample_id FROM _annotations
            WHERE source = 'review' AND origin IS DISTINCT FROM $1 AND task = $2 AND label_set = $3
        )
        SELECT id, id IN (FROM reviews) AS reviewed, list_sort(list_distinct(labels)) AS classes,
               len(labels) > 0 AS has_objects
        FROM annotated"""
    annotated = snapshot.query_frame(query, OBJECT_EDIT_ORIGIN, task, options.label_set)
    samples = samples.filter(pl.col("split").ne_missing("excluded"))
    samples = samples.select("id", "content_hash", "uris", "width", "height", "split", "fold_group")
    samples = samples.join(annotated, on="id", maintain_order="left")
    strata = encode_categories(samples["classes"].list.last().fill_null(""))
    # Test samples are a stratum of their own, so that their labels do not affect the folds of the others.
    strata = np.where(samples["split"].eq_missing("test").to_numpy(), strata.max(initial=0) + 1, strata)
    return samples.with_columns(
        fold=assign_grouped_folds(strata, encode_categories(samples["fold_group"]), options.seed)
    )


def _check_boxes(
    assessment: ObjectAssessment,
    snapshot: Snapshot,
    samples: pl.DataFrame,
    model: Model | None,
    options: ObjectCheckOptions,
) -> list[pl.DataFrame]:
    """Return tables of issues in order of precedence. A box in the wrong place has an unreliable embedding."""
    boxes = load_boxes(snapshot, samples, options.label_set)
    geometry_issues = find_geometry_issues(snapshot, boxes)
    assessment.coverages.append(Coverage("duplicate_box", samples["id"], {}))
    boxes = boxes.join(geometry_issues, on="object_id", how="anti")
    ground_truth = BoxGroundTruth(samples, boxes)
    comparisons = _compare_with_models(snapshot, ground_truth, model, options)
    issues = _combine_issues(samples, comparisons).remove(kind="unsupported_class")
    issues = _resolve_omissions(assessment, issues, options.exhaustive)
    options.progress("Checking the classes of boxes", 0, 0)
    classes = assess_box_classes(snapshot, samples, boxes, options.label_set, options.seed)
    kinds = [kind for kind in ground_truth.kinds if kind != "wrong_class" or len(ground_truth.classes) > 1]
    if classes is None:
        _record_coverage(assessment, samples, kinds, comparisons)
        return [geometry_issues, issues]
    assessment.notes += classes.notes
    _record_coverage(assessment, samples, [kind for kind in kinds if kind != "wrong_class"], comparisons)
    has_checked_box = pl.col("object_id").is_in(classes.checked_ids.implode()).any()
    unchecked_ids = (
        boxes.group_by("sample_id").agg(is_checked=has_checked_box).filter(~pl.col("is_checked"))["sample_id"]
    )
    assessment.coverages.append(
        Coverage("wrong_class", samples["id"], {"have no box of a checked class": unchecked_ids})
    )
    is_class_issue = pl.col("kind") == "wrong_class"
    class_issues = _remove_supported_classes(classes.issues, comparisons[None])
    return [geometry_issues, issues.remove(is_class_issue), class_issues, issues.filter(is_class_issue)]


def _remove_supported_classes(issues: pl.DataFrame, head_comparison: ObjectComparison) -> pl.DataFrame:
    """Return the label check's `issues` that the head does not contradict, with the lower of the two scores.

    Embeddings are nearly invariant to colour and contrast, which can be all that separates two classes.
    """
    unsupported = head_comparison.issues.filter(kind="unsupported_class").select("object_id", head_score="score")
    unchecked_ids = [sample_id for ids in head_comparison.unchecked_ids.values() for sample_id in ids]
    return (
        issues.join(unsupported, on="object_id", how="left", maintain_order="left")
        .filter(pl.col("head_score").is_not_null() | pl.col("sample_id").is_in(unchecked_ids))
        .with_columns(score=pl.min_horizontal("score", "head_score"))
        .drop("head_score")
    )


def _check_masks(
    assessment: ObjectAssessment,
    snapshot: Snapshot,
    samples: pl.DataFrame,
    model: Model | None,
    options: ObjectCheckOptions,
) -> list[pl.DataFrame]:
    ground_truth = MaskGroundTruth(snapshot, samples, options.label_set)
    if len(ground_truth.classes) < 2:
        comparisons: Comparisons = {
            None: ObjectComparison.create_unchecked(ground_truth, "have masks of only one class")
        }
    else:
        comparisons = _compare_with_models(snapshot, ground_truth, model, options)
    _record_coverage(assessment, samples, ground_truth.kinds, comparisons)
    return [_combine_issues(samples, comparisons)]


def _compare_with_models(
    snapshot: Snapshot, ground_truth: GroundTruth, model: Model | None, options: ObjectCheckOptions
) -> Comparisons:
    arguments = options.label_set, options.seed, options.progress
    comparisons: Comparisons = {None: compare_with_head(snapshot, ground_truth, *arguments)}
    if model:
        comparisons[model.id] = compare_with_model(snapshot, ground_truth, model, *arguments)
    return comparisons


def _combine_issues(samples: pl.DataFrame, comparisons: Comparisons) -> pl.DataFrame:
    """Return the issues of the unreviewed `samples`, by descending score."""
    issues = pl.concat(
        comparison.issues.with_columns(model=pl.lit(model_id, pl.String))
        for model_id, comparison in comparisons.items()
    )
    issues = issues.join(samples.filter(~pl.col("reviewed")), left_on="sample_id", right_on="id", how="semi")
    return issues.sort("score", "sample_id", "suggested_x1", descending=True, nulls_last=True, maintain_order=True)


def _resolve_omissions(assessment: ObjectAssessment, issues: pl.DataFrame, is_exhaustive: bool) -> pl.DataFrame:
    """Boxes that annotators routinely omit are missing only if the annotation is meant to be exhaustive."""
    if is_exhaustive:
        return issues.with_columns(pl.col("kind").replace("omitted_box", "missing_box"))
    counts = issues.filter(kind="omitted_box").group_by("suggested_label", "model").len()
    counts = counts.group_by("suggested_label").agg(pl.col("len").max()).filter(pl.col("len") >= MIN_NOTED_OMISSIONS)
    if len(counts):
        assessment.notes.append(
            f"{counts['len'].sum():,} confident detections of {format_names(counts['suggested_label'].sort())} have no "
            "box. That is common here, so they may be false or deliberately omitted. --exhaustive flags them."
        )
    return issues.remove(kind="omitted_box")


def _record_coverage(
    assessment: ObjectAssessment,
    samples: pl.DataFrame,
    kinds: Iterable[str],
    comparisons: Comparisons,
) -> None:
    """A sample is unchecked for a kind unless some model has seen it and finds enough of the simulated errors."""
    all_ids = samples["id"]
    for kind in kinds:
        unchecked_ids = all_ids
        reasons: dict[str, pl.Series] = {}
        for comparison in comparisons.values():
            omissions = {reason: pl.Series(ids, dtype=pl.String) for reason, ids in comparison.unchecked_ids.items()}
            if (sensitivity := comparison.sensitivities.get(kind)) is not None:
                assessment.sensitivities[kind] = max(sensitivity, assessment.sensitivities.get(kind, 0))
                if sensitivity < MIN_SENSITIVITY:
                    omissions = {
                        f"cannot be judged, as under {MIN_SENSITIVITY:.0%} of simulated errors are found": all_ids
                    }
            unchecked_ids = unchecked_ids.filter(unchecked_ids.is_in(pl.concat(omissions.values()).implode()))
            reasons |= omissions
        reasons = {reason: ids.filter(ids.is_in(unchecked_ids.implode())) for reason, ids in reasons.items()}
        assessment.coverages.append(Coverage(kind, all_ids, reasons))


CHECK_FUNCTIONS = {DETECT: _check_boxes, SEGMENT: _check_masks}
