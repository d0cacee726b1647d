"""The shipped recipes on real data."""

import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import polars as pl

import siftlake
from benchmarks.harness import Row, Workspace
from siftlake import defaults

RECIPES = Path(__file__).parents[1] / "examples/recipes"
SEGMENTER_MINUTES = {10: 0.75, 50: 1, None: 2.5}  # by the number of masks


def _run_recipe(workspace: Workspace, name: str, minutes: float) -> Path:
    """Run the recipe `name` on `sonar` with `minutes` of pretraining, reusing its embeddings. Return the lake."""
    directory = workspace.create_empty_directory()
    (directory / "chips").symlink_to(workspace.data_directory / "sonar")
    lake = shutil.copytree(workspace.get_embedded_lake("sonar"), directory / "lake")
    for run in (run for run in reversed(siftlake.history(lake).runs) if run.verb != "embed"):
        siftlake.undo(lake, run.id)
    subprocess.run([sys.executable, RECIPES / "answers.py", "chips"], cwd=directory, check=True)
    text = re.sub("minutes = 10", f"minutes = {minutes}", (RECIPES / f"{name}.toml").read_text())
    (directory / "job.toml").write_text(text)
    assert (result := siftlake.job(None, "run", directory / "job.toml")).ok, result
    return lake


def measure_noise(workspace: Workspace) -> Iterator[Row]:
    outcome = [run for run in siftlake.history(_run_recipe(workspace, "sonar-noise", 2)).runs if run.verb == "study"][
        -1
    ].outcome
    for (init, cleaned), rows in pl.DataFrame(outcome["summary"]).group_by("init", "cleaned", maintain_order=True):
        cells = (" / ".join(f"{value:.3f}" for value in rows[name]) for name in ("auroc", "aupr"))
        yield Row(f"{init}{', cleaned' * cleaned}, at {rows['rate'].to_list()}", *cells)
    for test in (test for test in outcome["tests"] if test["test"] == "Wilcoxon"):
        yield Row(
            "{metric}: {first}; {second}".format(**test), f"{test['difference']:+.4f}", f"p {test['p_bonferroni']:.1g}"
        )


def measure_whole_loop(workspace: Workspace) -> Iterator[Row]:
    """The baseline has the same splits and answers, and as many labels, selected at random, on the default encoder."""

    def score_model(lake: Path, model: str) -> tuple[float, float]:
        score = siftlake.evaluate(lake, model=model, label_set="truth").score
        return score.accuracy, score.macro_f1

    lake = _run_recipe(workspace, "whole-loop", 10)
    model, architecture = siftlake.sql(lake, "SELECT id, architecture FROM models").row(0)
    count, fills = siftlake.sql(
        lake, "SELECT sum(answered), (SELECT count(*) FROM fills WHERE status = 'used') FROM rounds"
    ).row(0)
    yield Row(
        f"the job: {count} labels, {fills} fills, {architecture}",
        "accuracy {:.3f}, macro F1 {:.3f}".format(*score_model(lake, model)),
    )
    siftlake.embed(lake, encoder=defaults.ENCODER)
    for seed in range(5):
        options = {"label_set": f"random {seed}"}
        siftlake.select(lake, count, strategy="random", seed=seed, **options)
        siftlake.label(lake, lake.parent / "answers.csv", queued=True, **options)
        metrics = score_model(lake, siftlake.train(lake, minutes=0, where="NOT synthetic", **options).model)
        yield Row(f"random picks, seed {seed}", "", "accuracy {:.3f}, macro F1 {:.3f}".format(*metrics))


def measure_regions(workspace: Workspace) -> Iterator[Row]:
    """The smaller training sets are those of the lowest hashes. Both segmenters choose by the same 10 val masks."""
    if not (lake := workspace.scratch_directory / "msrc").exists():
        siftlake.ingest(lake, workspace.data_directory / "msrc")
        siftlake.classes(lake, map=RECIPES / "regions.csv")
        siftlake.embed(lake)
        siftlake.split(lake, val=0.1, test=0.3)
    yield Row(str(siftlake.split(lake).samples), "")
    for count, minutes in SEGMENTER_MINUTES.items():
        subset_filter = "id IN (SELECT id FROM samples WHERE split = '{}' ORDER BY content_hash LIMIT {})"
        where, cells = (
            count and f"split = 'test' OR {subset_filter.format('train', count)} OR {subset_filter.format('val', 10)}",
            [],
        )
        for architecture in ("regions", "light"):
            lake_copy, started = shutil.copytree(lake, workspace.create_empty_directory() / "lake"), time.perf_counter()
            test = siftlake.train(lake_copy, architecture=architecture, where=where, minutes=minutes, size=224).scores[
                "test"
            ]
            cells.append(f"{test.pixel_accuracy:.1%}, mIoU {test.miou:.1%} in {time.perf_counter() - started:.0f} s")
        yield Row(f"{count or 'all'} masks", *cells)
