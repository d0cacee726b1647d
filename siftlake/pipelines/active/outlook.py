"""`outlook`: the learning curve so far, and the expected gain from more labels."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl

from siftlake.active.stopping_criteria import sample_expected_gain
from siftlake.arrays import Floats
from siftlake.commands.active import OutlookOptions
from siftlake.commands.definition import define_command
from siftlake.errors import check_minimum
from siftlake.lake.runs import filter_completed_runs, read_runs
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.store import LakeLike
from siftlake.pipelines.datasets.dataset_scope import (
    build_unbiased_val_filter,
    encode_categories,
    infer_model_task,
    load_samples,
    open_dataset,
)
from siftlake.pipelines.models.exposure import exclude_exposed, find_outdated_scores
from siftlake.progress import track_progress
from siftlake.tasks import TASK_SPECS
from siftlake.training.metrics.base import (
    BOOTSTRAP_RESAMPLE_COUNT,
    Z_95,
    compute_bootstrap_interval,
    sample_bootstrap_weights,
)
from siftlake.training.metrics.classification import resample_macro_f1

CURVE_POINT_COUNT = 7
CURVE_SPAN = 16  # the ratio of the curve's last label count to its first
MIN_VAL_GROUPS = 20
MIN_USEFUL_GAIN = 0.01  # in score, from doubling the labels
ADVICE_REASONS = {
    "go on": "Go on: twice the labels would probably gain a point or more.",
    "stop": "You can stop: twice the labels would probably gain under a point, and very likely under two.",
    "unsure": "More labels would probably gain little, but the learning curve is too noisy to be certain.",
    "unknown": f"It is too early to tell: that needs {MIN_VAL_GROUPS} val labels, or three models for boxes and masks.",
}


@dataclass(frozen=True)
class Point:
    labels: int  # the number of training labels; in `gains`, of additional ones
    score: float  # the metric on val; in `gains`, its median increase
    low: float  # the lower end of the score's 95% interval
    high: float  # its upper end


@dataclass(frozen=True)
class OutlookResult:
    dataset: str  # the data set's name
    figure: str  # the name of the metric
    curve: list[Point]  # the learning curve, by ascending label count
    held_out: int  # val samples on which the curve is scored
    advice: str  # go on, stop, unsure or unknown
    reason: str  # the advice as a sentence
    gains: list[Point]  # the expected gain from `n` more labels, and from doubling the labels


@dataclass(frozen=True)
class LearningCurve:
    points: list[Point]
    resampled_scores: Floats | None = None  # (resamples, points); None if val is too small
    val_count: int = 0


def validate_outlook_options(options: OutlookOptions) -> None:
    check_minimum("-n", options.n, 1)


@define_command(OutlookOptions, validate_outlook_options)
def outlook(lake: LakeLike, options: OutlookOptions) -> OutlookResult:
    """Compute the learning curve, and extrapolate it to `n` more labels and to twice the labels.

    For class labels, a linear probe is refitted on growing prefixes of the labels, in the order of their arrival. For
    tags, boxes and masks, the curve consists of the models trained so far. Only val is scored, and nothing is written.
    """
    lake, dataset = open_dataset(lake, options.dataset)
    snapshot = Snapshot(lake, read_runs(lake), dataset)
    task = infer_model_task(snapshot, options.label_set)
    if TASK_SPECS[task].has_class_label:
        curve = _compute_probe_curve(snapshot, options)
    else:
        curve = _load_model_curve(snapshot, task, options.label_set)
    result = OutlookResult(
        dataset,
        TASK_SPECS[task].headline_metric_name,
        curve.points,
        curve.val_count,
        "unknown",
        ADVICE_REASONS["unknown"],
        [],
    )
    if len(curve.points) < 3 or curve.resampled_scores is None:
        return result
    label_counts = np.array([point.labels for point in curve.points])
    gains = []
    for added_count in (options.n, curve.points[-1].labels):
        sampled_gains = sample_expected_gain(label_counts, curve.resampled_scores, added_count)
        gains.append(Point(added_count, *np.quantile(sampled_gains, [0.5, 0.025, 0.975]).tolist()))
    advice = _get_advice(doubling_gain=gains[1])
    return replace(result, advice=advice, reason=ADVICE_REASONS[advice], gains=gains)


def _get_advice(doubling_gain: Point) -> str:
    if doubling_gain.score >= MIN_USEFUL_GAIN:
        return "go on"
    return "stop" if doubling_gain.high < 2 * MIN_USEFUL_GAIN else "unsure"


def _compute_probe_curve(snapshot: Snapshot, options: OutlookOptions) -> LearningCurve:
    from siftlake.pipelines.datasets.duplicate_graph import load_training_pool
    from siftlake.pipelines.training.linear_probe import TRAINING_LABEL
    from siftlake.training.trainers.default_probe import fit_default_probe

    samples = load_samples(snapshot, options.label_set)
    val_filter = build_unbiased_val_filter(snapshot, options.label_set)
    if not samples.select(val_filter).to_series().any():
        return LearningCurve([])
    pool, _ = load_training_pool(snapshot, samples)
    unexposed_ids = exclude_exposed(snapshot, pool.samples, TRAINING_LABEL, pool.encoder).filter(split="val")["id"]
    is_val = pool.compute_mask(val_filter & pl.col("id").is_in(unexposed_ids.implode()))
    if not is_val.any():
        return LearningCurve([])

    arrival_order = snapshot.query_frame(
        "SELECT sample_id AS id, min(seq) AS seq FROM _labels WHERE source <> 'model' AND label_set = ? GROUP BY 1",
        options.label_set,
    )
    train_samples = pool.samples.with_row_index("row").filter(TRAINING_LABEL, ~pl.col("synthetic"))
    train_samples = train_samples.join(arrival_order, on="id").sort("seq", pl.col("id").hash(options.seed))
    val_pool = pool.filter(is_val)
    labels = encode_categories(pl.concat([train_samples["label"], val_pool.samples["given"]]))
    val_labels = labels[len(train_samples) :]
    val_groups = encode_categories(val_pool.samples["group_id"])
    fractions = np.geomspace(1 / CURVE_SPAN, 1, CURVE_POINT_COUNT)
    label_counts = np.unique((len(train_samples) * fractions).round().astype(int)).tolist()

    points, resampled_scores = [], []
    for count in track_progress(label_counts, "Refitting on the earlier labels", len(label_counts), options.progress):
        seen_classes, train_labels = np.unique(labels[:count], return_inverse=True)
        if len(seen_classes) < 2:
            continue
        subset = train_samples.head(count)
        train_groups = encode_categories(subset["group_id"])
        vectors, is_synthetic = pool.vectors[subset["row"]], subset["synthetic"].to_numpy()
        structure = pool.get_structure(count)
        probe = fit_default_probe(vectors, train_labels, train_groups, is_synthetic, options.seed, structure)
        predicted_labels = seen_classes[probe.predict_probabilities(val_pool.vectors).argmax(axis=1)]
        compute_score = partial(resample_macro_f1, val_labels, predicted_labels)
        score = compute_score(np.ones(len(val_labels), np.float32))
        points.append(Point(count, score, *compute_bootstrap_interval(compute_score, val_groups)))
        resampled_scores.append(list(map(compute_score, sample_bootstrap_weights(val_groups))))
    has_enough_groups = val_groups.max() + 1 >= MIN_VAL_GROUPS
    return LearningCurve(points, np.transpose(resampled_scores) if has_enough_groups else None, len(val_labels))


def _load_model_curve(snapshot: Snapshot, task: str, label_set: str) -> LearningCurve:
    """Return a point for the latest model of each training set size, with scores resampled from its interval."""
    outdated_ids = find_outdated_scores(snapshot)
    val_scores = {
        run.outcome["trained_on"] - run.outcome.get("synthetic", 0): run.outcome["scores"]["val"]
        for run in filter_completed_runs(snapshot.runs, "train", snapshot.dataset)
        if (run.outcome.get("task"), run.settings["label_set"]) == (task, label_set)
        and "val" in run.outcome["scores"]
        and run.id not in outdated_ids
    }
    points = [
        Point(label_count, score.get("miou", score.get("map50", score.get("macro_f1"))), score["low"], score["high"])
        for label_count, score in sorted(val_scores.items())
    ]
    means = [point.score for point in points]
    standard_errors = [(point.high - point.low) / 2 / Z_95 for point in points]
    resampled_scores = (
        np.random.default_rng(0).normal(means, standard_errors, (BOOTSTRAP_RESAMPLE_COUNT, len(points))).clip(0, 1)
    )
    val_count = val_scores[points[-1].labels]["samples"] if points else 0
    return LearningCurve(points, resampled_scores.astype(np.float32), val_count)
