"""The speed of `pretrain`, and its gain in accuracy from five labels per class."""

import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

import siftlake
from benchmarks.classification_sets import HELD_OUT_SETS, TUNING_SETS, get_classification_lake
from benchmarks.harness import Row, Workspace, load_samples_and_vectors, time_module
from siftlake.arrays import Floats, compute_balanced_weights
from siftlake.pipelines.datasets.dataset_scope import encode_categories
from siftlake.training.encoder_comparison import compute_correctness

LABELLED_SETS = ("digits",)
TEST_FRACTION = 0.3
METHOD_MINUTES = 3
DRAW_SEEDS = (0, 1)  # each gives `compute_correctness`'s 20 draws of five labels per class
BOOTSTRAP_COUNT = 1000
EMPTY_LABEL_SET = "unlabelled"


class HoldoutScores(NamedTuple):
    correctness: Floats  # (3, test samples): of kNN, a linear probe, and probes on five labels per class
    labels: np.ndarray
    groups: np.ndarray


def measure_speed(workspace: Workspace) -> Iterator[Row]:
    for method in ("simclr", "swav"):
        siftlake_result, baseline_result = (
            time_module(
                "benchmarks.pretrain_comparison", side, method, "cpu", workspace.data_directory / "cifar10n"
            ).output
            for side in ("siftlake", "lightly")
        )
        cells = (
            f"{result['images_per_second']:.0f} images/s, kNN {result['knn']:.1%}"
            for result in (siftlake_result, baseline_result)
        )
        yield Row(method, *cells, f"{siftlake_result['images_per_second'] / baseline_result['images_per_second']:.2f}x")


def measure_gains(workspace: Workspace) -> Iterator[Row]:
    """`pretrain` sees no label."""
    for name in TUNING_SETS + HELD_OUT_SETS:
        yield measure_run(workspace, name, _get_adapted_path(workspace, name), label_set=EMPTY_LABEL_SET)


def measure_gains_with_labels(workspace: Workspace) -> Iterator[Row]:
    """The training labels choose the adapter's inputs."""
    for name in LABELLED_SETS:
        yield measure_run(workspace, name)


def measure_methods(workspace: Workspace) -> Iterator[Row]:
    for method in ("simclr", "swav"):
        yield measure_run(workspace, "sonar", minutes=METHOD_MINUTES, label_set=EMPTY_LABEL_SET, method=method)


def _get_adapted_path(workspace: Workspace, name: str) -> Path:
    return workspace.scratch_directory / "adapted" / name


def get_adapted_lake(workspace: Workspace, name: str) -> Path:
    """Return a split lake of the set `name` whose active encoder was adapted without labels. It is built once."""
    if not (lake := _get_adapted_path(workspace, name)).exists():
        measure_run(workspace, name, lake, label_set=EMPTY_LABEL_SET)
    return lake


def measure_run(workspace: Workspace, name: str, output_lake: Path | None = None, **options: Any) -> Row:
    """Run `pretrain` with `options` on the set `name`, and compare its encoder with the default one on `test`."""
    lake = _create_split_lake(workspace, name)
    before = _score_active_encoder(lake)
    start_time = time.perf_counter()
    result = siftlake.pretrain(lake, **options)
    seconds = time.perf_counter() - start_time
    siftlake.embed(lake, encoder=result.run)
    after = _score_active_encoder(lake)
    if output_lake and not output_lake.exists():
        shutil.copytree(lake, output_lake)
    training = f"{result.learned.method}, {result.learned.epochs:.1f} epochs, " if result.learned.epochs else ""
    description = f"`{name}`: {training}{result.learned.size} px, {' + '.join(result.adapter.weights)}, {seconds:.0f} s"
    return Row(description, _format_accuracies(after), _format_accuracies(before), _format_error_ratio(before, after))


def _create_split_lake(workspace: Workspace, name: str) -> Path:
    """Return a copy of the set's lake with whole groups in `test`; for `sonar`, the last frames of each class."""
    lake = get_classification_lake(workspace, name)
    lake = shutil.copytree(lake, workspace.create_empty_directory(), dirs_exist_ok=True)
    if name == "sonar":
        samples = siftlake.sql(lake, "SELECT path, label FROM samples JOIN labels ON id = sample_id")
        frame_number = pl.col("path").str.extract(r"(\d+)\.png").cast(int)
        is_test = (frame_number.rank() > (1 - TEST_FRACTION) * pl.len()).over("label")
        table = samples.with_columns(split=pl.when(is_test).then(pl.lit("test")).otherwise(pl.lit("train")))
        table.write_csv(table_path := workspace.create_empty_directory() / "splits.csv")
        siftlake.label(lake, table_path)
    siftlake.split(lake, val=0, test=TEST_FRACTION)
    return lake


def _score_active_encoder(lake: Path) -> HoldoutScores:
    samples, vectors = load_samples_and_vectors(lake)
    train_labels = samples.filter(split="train")["label"].unique()
    is_scored = samples.select(pl.col("split").is_in(["train", "test"]) & pl.col("label").is_in(train_labels.implode()))
    is_scored = is_scored.to_series().fill_null(False).to_numpy()
    samples, vectors = samples.filter(is_scored), vectors[is_scored]
    labels, groups = encode_categories(samples["label"]), encode_categories(samples["group_id"])
    is_test = (samples["split"] == "test").to_numpy()
    correctness = np.mean([compute_correctness(vectors, labels, groups, is_test, seed) for seed in DRAW_SEEDS], axis=0)
    return HoldoutScores(correctness, labels[is_test], np.unique(groups[is_test], return_inverse=True)[1])


def _format_accuracies(scores: HoldoutScores) -> str:
    accuracies = (scores.correctness * compute_balanced_weights(scores.labels)).mean(axis=1)
    return " / ".join(f"{accuracy:.1%}" for accuracy in accuracies)


def _format_error_ratio(before: HoldoutScores, after: HoldoutScores) -> str:
    """Return the ratio of the class-balanced errors from five labels, with a 95% bootstrap interval over groups."""
    weights = compute_balanced_weights(before.labels)
    errors = np.array([np.bincount(before.groups, (1 - scores.correctness[2]) * weights) for scores in (before, after)])
    group_count = errors.shape[1]
    resampled = errors[:, np.random.default_rng(0).integers(group_count, size=(BOOTSTRAP_COUNT, group_count))].sum(2)
    low, high = np.quantile(resampled[1] / resampled[0], [0.025, 0.975])
    return f"{errors[1].sum() / errors[0].sum():.2f} ({low:.2f} to {high:.2f})"
