"""The effect of `fill` on the test score of a long-tailed classifier, and on that of a detector's rare class."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import siftlake
from benchmarks.classification_sets import HELD_OUT_SETS
from benchmarks.harness import Row, Workspace
from benchmarks.long_tails import SEED_COUNT, LongTailSet, fit_default, format_gains
from benchmarks.training import create_annotated_lake
from siftlake import defaults
from siftlake.arrays import Floats, Ints

FILLED_TUNING_SETS = ("pcb_crops", "solar_cells")
FILLED_CLASS_SIZE = 32
NETWORK_SET, NETWORK_SEED_COUNT = "pcb_crops", 3
NETWORK_OPTIONS: dict[str, Any] = {"encoder": defaults.BACKBONE, "size": 64, "epochs": 8, "force": True}
RARE_OBJECT_CLASS = "Platelets"
RARE_OBJECT_COUNTS = {"train": 10, "val": 3}
DETECTION_OPTIONS = [{"seed": 0, "minutes": 1}, {"seed": 1, "minutes": 1}, {"seed": 2, "minutes": 1.5, "size": 256}]


def measure_classes(workspace: Workspace) -> Iterator[Row]:
    for name in (*HELD_OUT_SETS, *FILLED_TUNING_SETS):
        yield from measure_class_fills(workspace, name)


def measure_class_fills(workspace: Workspace, name: str) -> Iterator[Row]:
    """The first seed runs the trial. To save time, the other seeds reuse its verdict."""
    data = LongTailSet(workspace, name)
    gains, method = [], None
    for seed in range(SEED_COUNT):
        train_rows = data.draw_train_rows(seed)
        lake = _create_long_tailed_lake(workspace, data, train_rows)
        result = siftlake.fill(lake, per_class=FILLED_CLASS_SIZE, seed=seed, method=method, share=1 if method else None)
        for score in result.trial:
            interval = f"{100 * score.low:+z.1f} to {100 * score.high:+z.1f}"
            yield Row(f"`{name}`, trial of {score.method}", f"{100 * score.gain:+z.1f} ({interval})")
        if not result.used:
            yield Row(f"`{name}`", "no fill was used")
            return
        method = result.method
        gains.append(_train_and_score(lake, data, train_rows, minutes=0) - data.score_probe(fit_default, train_rows))
    for weighting, weighted_gains in zip(("balanced", "long-tailed"), np.transpose(gains), strict=True):
        yield Row(f"`{name}`, {result.used} {method} fills, {weighting} test", format_gains(weighted_gains))


def measure_networks(workspace: Workspace) -> Iterator[Row]:
    """Fine-tune a network on long tails, without and then with the fills of `augment`."""
    data = LongTailSet(workspace, NETWORK_SET)
    for seed in range(NETWORK_SEED_COUNT):
        train_rows = data.draw_train_rows(seed)
        lake = _create_long_tailed_lake(workspace, data, train_rows)
        baseline = _train_and_score(lake, data, train_rows, seed=seed, **NETWORK_OPTIONS)
        fill_count = siftlake.fill(lake, per_class=FILLED_CLASS_SIZE, seed=seed, method="augment", share=1).used
        score = _train_and_score(lake, data, train_rows, seed=seed, **NETWORK_OPTIONS)
        cells = ("{:.1f} / {:.1f}".format(*values) for values in (score, baseline))
        yield Row(f"`{NETWORK_SET}`, {fill_count} fills: macro F1 on a balanced / long-tailed test", *cells)


def _create_long_tailed_lake(workspace: Workspace, data: LongTailSet, train_rows: Ints) -> Path:
    lake = shutil.copytree(data.lake, workspace.create_empty_directory() / "lake")
    surplus_ids = set(data.samples["id"].filter(~data.is_test)) - set(data.samples["id"][train_rows])
    siftlake.skip(lake, sorted(surplus_ids), unusable=True)
    return lake


def _train_and_score(lake: Path, data: LongTailSet, train_rows: Ints, **options: Any) -> Floats:
    siftlake.train(lake, **options)
    predictions = siftlake.sql(lake, "SELECT sample_id AS id, label FROM predictions")
    predictions = data.samples.filter(data.is_test).select("id").join(predictions, on="id", maintain_order="left")
    class_indices = np.searchsorted(data.samples["label"].unique().sort(), predictions["label"])
    return data.score_predictions(class_indices, train_rows)


def measure_objects(workspace: Workspace) -> Iterator[Row]:
    for options in DETECTION_OPTIONS:
        seed = int(options["seed"])
        lake = cut_rare_objects(create_annotated_lake(workspace, "bccd"), seed)
        filled_lake = shutil.copytree(lake, workspace.create_empty_directory() / "lake")
        fill_count = siftlake.fill(filled_lake, seed=seed).used
        (baseline, baseline_mean), (score, mean) = (score_detector(path, options) for path in (lake, filled_lake))
        yield Row(
            f"`bccd`, {options}, {fill_count} fills: AP50 of {RARE_OBJECT_CLASS}, and mAP50",
            f"{score:.1%}, {mean:.1%}",
            f"no fills: {baseline:.1%}, {baseline_mean:.1%}",
        )


def cut_rare_objects(lake: Path, seed: int) -> Path:
    """Exclude random images of RARE_OBJECT_CLASS until at most RARE_OBJECT_COUNTS of its objects remain."""
    query = f"""
        SELECT id, split, count(*) AS objects FROM boxes JOIN samples ON id = sample_id
        WHERE label = '{RARE_OBJECT_CLASS}' AND split <> 'test' GROUP BY ALL ORDER BY id"""
    images = siftlake.sql(lake, query).sample(fraction=1, shuffle=True, seed=seed)
    is_surplus = pl.col("objects").cum_sum().over("split") > pl.col("split").replace_strict(RARE_OBJECT_COUNTS)
    siftlake.skip(lake, images.filter(is_surplus)["id"].to_list(), unusable=True)
    return lake


def score_detector(lake: Path, options: dict[str, Any]) -> tuple[float, float]:
    """Train a detector, and return the test AP50 of RARE_OBJECT_CLASS and the mean of all classes."""
    score = siftlake.train(lake, **options).scores["test"]
    return next(row["ap50"] for row in score.classes if row["label"] == RARE_OBJECT_CLASS), score.map50
