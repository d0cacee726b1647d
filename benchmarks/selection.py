"""Active learning: labels saved, rare classes found, and the accuracy of forecasts."""

import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

import siftlake
from benchmarks.classification_sets import get_classification_lake
from benchmarks.harness import Row, Workspace, time_siftlake
from benchmarks.scale import create_large_lake, sample_class_vectors
from benchmarks.training import create_annotated_lake
from siftlake.active.context import ModelPredictions, SelectionContext, compute_margin_uncertainty
from siftlake.active.strategies import STRATEGIES, select_batch
from siftlake.index.neighbour_projection import fit_pool_structure
from siftlake.training.trainers.linear_probe import fit_probe

# The classes of `cifar10n` in the order of their names keep from 100% down to 1% of their images.
LONG_TAIL = """
    id IN (
        SELECT sample_id FROM (SELECT *, dense_rank() OVER (ORDER BY label) - 1 AS class_rank FROM labels
                               WHERE label_set = 'default')
        JOIN samples s ON s.id = sample_id
        QUALIFY row_number() OVER (PARTITION BY label ORDER BY content_hash) <= 1000 * pow(0.01, class_rank / 9))"""
IMBALANCED_SETS = {"magnetic_tile": ("magnetic_tile", None), "long tail": ("cifar10n", LONG_TAIL)}


def _format_savings(description: str, result) -> Iterator[Row]:
    for name, savings in result.strategies.items():
        scores = " / ".join(f"{score:.3f}" for score in savings.scores)
        rare = f"{savings.rare:.1f} rare" if result.rare else ""
        yield Row(
            f"{description}, {name}, at {savings.labels}",
            scores,
            rare,
            f"{savings.ratio:.1f}x ({savings.low:.1f} to {savings.high:.1f})",
        )


def measure_large_budgets(workspace: Workspace) -> Iterator[Row]:
    lake = shutil.copytree(get_classification_lake(workspace, "cifar10n"), workspace.create_empty_directory() / "lake")
    yield from _format_savings("cifar10n", siftlake.simulate(lake, 1000, seeds=3))


def measure_spatial_tasks(workspace: Workspace) -> Iterator[Row]:
    for name in ("bccd", "camvid"):
        yield from _format_savings(name, siftlake.simulate(create_annotated_lake(workspace, name)))


def _label_picks(lake: Path, picks: list, label_set: str) -> list[str]:
    """Import the true labels of `picks`, and return those of the picks in train."""
    true_labels = siftlake.sql(lake, "SELECT sample_id, label FROM labels WHERE label_set = 'default'")
    rows = pl.DataFrame(picks).join(true_labels, on="sample_id")
    rows.select("sample_id", "label").write_csv(lake.parent / "answers.csv")
    siftlake.label(lake, lake.parent / "answers.csv", label_set=label_set)
    return rows.filter(split="train")["label"].to_list()


def _copy_lake(workspace: Workspace, name: str) -> Path:
    return shutil.copytree(workspace.get_embedded_lake(name), workspace.create_empty_directory() / "lake")


def measure_rare_class_search(workspace: Workspace) -> Iterator[Row]:
    """After four default rounds of 25, run two rounds of 10 with `find` for each rare class seen."""
    for description, (name, where) in IMBALANCED_SETS.items():
        lake, is_hit, expected = _copy_lake(workspace, name), [], []
        query = f"SELECT label FROM labels JOIN samples ON id = sample_id WHERE split = 'train' AND {where or 'true'}"
        class_fractions = siftlake.sql(lake, query)["label"].value_counts(normalize=True)
        rare = dict(class_fractions.filter(pl.col("proportion") < 0.5 / pl.len()).iter_rows())
        for seed in range(3):
            options = {"where": where, "label_set": f"search {seed}", "seed": seed}
            seen = [
                label
                for _ in range(4)
                for label in _label_picks(lake, siftlake.select(lake, 25, **options).picks, options["label_set"])
            ]
            for rare_class in sorted(set(seen) & set(rare)) * 2:
                labels = _label_picks(
                    lake, siftlake.select(lake, 10, find=rare_class, **options).picks, options["label_set"]
                )
                is_hit += [label == rare_class for label in labels]
                expected += [rare[rare_class]] * len(labels)
        hit_rate, random_rate = np.mean(is_hit), np.mean(expected)
        yield Row(
            f"{description}, {len(is_hit)} picks by --find",
            f"{hit_rate:.1%}",
            f"random: {random_rate:.1%}",
            f"{hit_rate / random_rate:.1f}x",
        )


def measure_forecasts(workspace: Workspace) -> Iterator[Row]:
    """With all of val labelled, the loop doubles its labels round by round. Then `accept` is checked on the truth."""
    for name in ("flowers", "cifar10n", "sonar"):
        lake, options, before = _copy_lake(workspace, name), {"label_set": "few"}, None
        _label_picks(lake, siftlake.select(lake, 10_000, where="split = 'val'", **options).picks, "few")
        for count in (12, 13, 25, 50, 100, 200):
            _label_picks(lake, siftlake.select(lake, count, where="split = 'train'", **options).picks, "few")
            outlook = siftlake.outlook(lake, **options)
            if before and count > 25:
                gain, observed_gain = before.gains[1], outlook.curve[-1].score - before.curve[-1].score
                forecast = f"{before.advice}: {gain.score:.3f} ({gain.low:.3f} to {gain.high:.3f})"
                yield Row(f"`{name}`, doubling {gain.labels} labels", forecast, f"observed: {observed_gain:.3f}")
            before = outlook
        siftlake.train(lake, minutes=0, **options)
        acceptance = siftlake.accept(lake, **options)
        wrong = siftlake.sql(lake, """
            SELECT avg((a.label <> t.label)::INT) FROM labels a JOIN labels t USING (sample_id)
            WHERE a.source = 'model' AND t.label_set = 'default'""")  # fmt: skip
        description = f"{acceptance.accepted} of {acceptance.unlabelled}, under {acceptance.bound.error:.1%} wrong"
        yield Row(f"`{name}`, `accept`", description, f"wrong: {wrong.item() or 0:.1%}")


def measure_speed(workspace: Workspace) -> Iterator[Row]:
    lake, true_labels = create_large_lake(workspace)
    true_labels.sample(1000, seed=0).write_csv(lake.parent / "labels.csv")
    siftlake.label(lake, lake.parent / "labels.csv")
    times = []
    for _ in range(6):
        started = time.perf_counter()
        siftlake.select(lake)
        times.append(time.perf_counter() - started)
    yield Row("refit and next batch, 100,000 samples, in a running process", f"{np.median(times[1:]):.1f} s")
    yield Row("the same as a command", f"{time_siftlake(lake, 'select').seconds:.1f} s")
    vectors, labels = sample_class_vectors(workspace, 1_000_000)
    rows, is_labelled = np.arange(len(labels)), np.arange(len(labels)) % 1000 == 0
    started, structure = time.perf_counter(), fit_pool_structure(vectors, rows)
    projection = structure.select_projection(vectors[is_labelled], labels[is_labelled])
    probabilities = fit_probe(
        vectors[is_labelled], labels[is_labelled], rows[:1000], 0, projection
    ).predict_probabilities(vectors)
    predictions = ModelPredictions(compute_margin_uncertainty(probabilities), list("0123456789"), probabilities)
    picks = select_batch(
        STRATEGIES["herding"],
        SelectionContext(vectors, is_labelled, ~is_labelled, rows, None, structure, [100] * 10, predictions),
        1000,
        0,
    )
    yield Row(f"refit and {len(picks):,} of 1,000,000 vectors in memory", f"{time.perf_counter() - started:.1f} s")
