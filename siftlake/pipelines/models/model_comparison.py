"""The paired comparison of two models on the same samples: overall, by class, by slice and by sample."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from siftlake.arrays import Floats, Ints, Mask
from siftlake.pipelines.datasets.dataset_scope import encode_categories
from siftlake.pipelines.models.error_analysis import describe_classes, select_examples
from siftlake.pipelines.models.evaluator import Evaluation
from siftlake.pipelines.models.instance_masks import attach_instance_masks
from siftlake.training.metrics.comparison_metrics import COMPARISON_METRIC_BUILDERS, ComparisonMetrics
from siftlake.training.metrics.paired_comparison import compute_jackknife_intervals
from siftlake.training.metrics.subset_metrics import get_sample_error

MAX_CHANGED_SAMPLES = 12  # in each direction


@dataclass(frozen=True)
class PairedDifference:
    """One metric of two models on the same samples."""

    name: str  # of the metric, the class or the slice
    count: int  # the number of samples; for a class, of its labels, boxes or masks
    baseline: float  # the first model's score
    candidate: float  # the second model's score
    difference: float  # `candidate - baseline`
    low: float  # the lower bound of its 95% interval
    high: float  # the upper bound

    @property
    def is_significant(self) -> bool:
        """Whether the interval excludes 0."""
        return self.low > 0 or self.high < 0


@dataclass(frozen=True)
class ChangedSample:
    """A sample on which two models differ."""

    sample_id: str  # the sample's id
    path: str  # its path within the data set
    baseline_error: float  # the first model's `ErrorExample.error`
    candidate_error: float  # the same for the second model
    label: str | None  # the true class or tags
    baseline_label: str | None  # the first model's class or tags
    candidate_label: str | None  # the second model's class or tags


@dataclass(frozen=True)
class PairedComparison:
    """The second of two models against the first. A positive difference favours the second."""

    metrics: list[PairedDifference]  # the overall metrics, with the headline metric first
    class_metric: str  # the name of the metric in `classes`
    classes: list[PairedDifference]  # for each class in the ground truth
    slices: list[PairedDifference]  # the headline metric for each value of `by`
    improved_count: int  # samples on which the second model makes fewer errors
    regressed_count: int  # samples on which it makes more
    improved: list[ChangedSample]  # the largest improvements, in descending order
    regressed: list[ChangedSample]  # the largest regressions, in descending order


def compare_models(baseline: Evaluation, candidate: Evaluation) -> PairedComparison:
    """Compare two evaluations of the same samples, in the same order, that have a `slice` column."""
    samples = candidate.samples
    before, after = _build_metrics(baseline), _build_metrics(candidate)
    headline_name = next(iter(after.overall))
    slice_masks = {
        name: (samples["slice"] == name).to_numpy() for name in samples["slice"].drop_nulls().unique().sort()
    }
    changes = _compute_sample_changes(baseline, candidate)
    improved, regressed = changes.filter(pl.col("change") < 0), changes.filter(pl.col("change") > 0)
    return PairedComparison(
        metrics=_compare_overall(before, after, samples["group_id"]) + _compare_instance_masks(baseline, candidate),
        class_metric=after.class_metric_name,
        classes=_compare_classes(baseline, candidate, before, after),
        slices=[
            _compare_subset(name, headline_name, before, after, samples["group_id"], is_in_slice)
            for name, is_in_slice in slice_masks.items()
        ],
        improved_count=len(improved),
        regressed_count=len(regressed),
        improved=_list_changed_samples(baseline, candidate, improved),
        regressed=_list_changed_samples(baseline, candidate, regressed),
    )


def _compare_overall(
    before: ComparisonMetrics, after: ComparisonMetrics, group_ids: pl.Series, prefix: str = ""
) -> list[PairedDifference]:
    is_selected = np.ones(len(group_ids), bool)
    return [_compare_subset(prefix + name, name, before, after, group_ids, is_selected) for name in after.overall]


def _compare_instance_masks(baseline: Evaluation, candidate: Evaluation) -> list[PairedDifference]:
    before, after = attach_instance_masks(baseline), attach_instance_masks(candidate)
    if not (before and after):
        return []
    return _compare_overall(_build_metrics(before), _build_metrics(after), candidate.samples["group_id"], "mask ")


def _build_metrics(evaluation: Evaluation) -> ComparisonMetrics:
    config = evaluation.evaluator.config
    return COMPARISON_METRIC_BUILDERS[config.task](evaluation.records, config)


def _compare_subset(
    name: str,
    metric_name: str,
    before: ComparisonMetrics,
    after: ComparisonMetrics,
    group_ids: pl.Series,
    is_selected: Mask,
) -> PairedDifference:
    def compute_difference(is_included_in_subset: Mask) -> float:
        is_included = is_selected.copy()
        is_included[is_selected] = is_included_in_subset
        return after.overall[metric_name](is_included) - before.overall[metric_name](is_included)

    resolution = after.is_discrete / max(1, int(is_selected[after.example_samples].sum()))
    interval = compute_jackknife_intervals(
        compute_difference, encode_categories(group_ids.filter(is_selected)), resolution
    )
    scores = (metrics.overall[metric_name](is_selected) for metrics in (before, after))
    return PairedDifference(name, int(is_selected.sum()), *map(float, (*scores, *interval)))


def _compare_classes(
    baseline: Evaluation, candidate: Evaluation, before: ComparisonMetrics, after: ComparisonMetrics
) -> list[PairedDifference]:
    """The two models may number their classes differently, so classes are paired by name."""
    groups = encode_categories(candidate.samples["group_id"])
    after_indices, counts = np.unique(after.example_classes, return_counts=True)
    labels = [candidate.evaluator.config.classes[index] for index in after_indices]
    before_indices = np.array([baseline.evaluator.targets.class_indices.get(label, -1) for label in labels], int)
    is_shared = before_indices >= 0  # only one model may count void pixels as `background`
    class_groups = np.unique(np.column_stack([after.example_classes, groups[after.example_samples]]), axis=0)
    group_counts = np.unique(class_groups[:, 0], return_counts=True)[1]

    def select_classes(metrics: ComparisonMetrics, indices: Ints) -> Callable[[Mask], Floats]:
        return lambda is_included: metrics.compute_class_scores(is_included)[indices]

    score_before, score_after = select_classes(before, before_indices), select_classes(after, after_indices)
    intervals = compute_jackknife_intervals(
        lambda is_included: score_after(is_included) - score_before(is_included),
        groups,
        after.is_discrete / counts,
        group_counts,
    )
    columns: list[Any] = [counts, score_before(groups >= 0), score_after(groups >= 0), *intervals]
    rows = zip(labels, *(column.tolist() for column in columns), strict=True)
    return [PairedDifference(*row) for row, include in zip(rows, is_shared, strict=True) if include]


def _compute_sample_changes(baseline: Evaluation, candidate: Evaluation) -> pl.DataFrame:
    """Return the samples with each model's error and its `change`, which is 0 if both classifiers are wrong."""
    pairs = list(zip(baseline.records, candidate.records, strict=True))
    before, after = np.array([(old.error, new.error) for old, new in pairs], float).T
    has_changed = np.array([get_sample_error(old) != get_sample_error(new) for old, new in pairs])
    return candidate.samples.with_columns(
        baseline_error=pl.Series(before),
        candidate_error=pl.Series(after),
        change=pl.Series((after - before) * has_changed),
    )


def _list_changed_samples(baseline: Evaluation, candidate: Evaluation, changes: pl.DataFrame) -> list[ChangedSample]:
    examples = select_examples(changes, pl.col("change").abs(), MAX_CHANGED_SAMPLES)
    columns = examples.select("row", "id", "path", "baseline_error", "candidate_error")
    changed_samples = []
    for row, sample_id, path, baseline_error, candidate_error in columns.iter_rows():
        (_, before), (true_class, after) = describe_classes(baseline, row), describe_classes(candidate, row)
        changed_samples.append(
            ChangedSample(sample_id, path, baseline_error, candidate_error, true_class, before, after)
        )
    return changed_samples
