"""Every command and dashboard page at 10,000, 100,000 and 1,000,000 samples; and a lake of many small commits."""

import secrets
import shutil
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median

import cv2
import numpy as np
import polars as pl

import siftlake
from benchmarks.harness import Row, Workspace, time_siftlake
from benchmarks.scale import sample_class_vectors, save_tiny_vit
from siftlake.curation.corruption import add_uniform_noise
from siftlake.lake.store import Lake
from siftlake.lake.writing import Run, RunOutcome
from tests.support.browser import build_page_url, launch_chromium, serve_dashboard

SIZES = (10_000, 100_000, 1_000_000)
LABELLED_FRACTION, NOISE_RATE = 0.1, 0.05
COMMIT_COUNT = 10_000
COMMANDS = {
    "`ingest`": "ingest {set}/images",
    "`ingest`, nothing new": "ingest {set}/images",
    "`embed`, from a file": "embed --encoder {set}/vectors.npz",
    "`label`": "label {set}/labels.csv",
    "`split`, building the graph": "split",
    "`audit`": "audit",
    "`clean`": "clean",
    "`validate`": "validate",
    "`select -n 1000`": "select -n 1000",
    "`train --minutes 0`": "train --minutes 0",
    "`evaluate`": "evaluate",
    "`predict`, nothing new": "predict",
    "`outlook`": "outlook",
    "`accept`": "accept --error 0.3",
    "`simulate --seeds 1`": "simulate --seeds 1",
    "`study noise`, four draws": "study noise --rates 0.2 --seeds 2",
    "`study transfer`, four sites": "study transfer --by site",
    "`pretrain --backbone resnet18.tv_in1k --minutes 1`": "pretrain --backbone resnet18.tv_in1k --minutes 1",
    "`search`, building the index": "search {sample}",
    "`search`": "search {sample}",
    "`sql`, a join": "sql SELECT\tsplit,label,count(*)\tFROM\tsamples\tJOIN\tlabels\tON\tid=sample_id\tGROUP\tBY\tALL",
    "`skip`": "skip {sample}",
    "`undo`": "undo {run}",
    "`classes`": "classes",
    "`report`": "report",
    "`export --format csv --no-images`": "export {out} --format csv --no-images",
    "`history`": "history",
    "`compact`": "compact",
    "`check`": "check",
}
# `fill` needs an encoder that can embed a new image. These come last, as its embeddings are unrelated to the labels.
LATER_COMMANDS = {
    "`ingest`, 100 more": "ingest {set}/more --dataset images",
    "`embed`, with a one-block ViT": "embed --encoder {vit}",
    "`split`, building its graph": "split",
    "`fill --minutes 1 --share 1`": "fill --minutes 1 --share 1 --per-class {class_size}",
    "`study synthetic`": "study synthetic",
}
PLACEHOLDER_QUERIES = {
    "sample": "SELECT min(sample_id) FROM picks",
    "run": "SELECT max(id) FROM runs WHERE verb = 'skip'",
}
PAGES = ("", "explore", "label", "review", "sql", "models")


def write_dataset(workspace: Workspace, count: int) -> Path:
    """Write `count` blends of two CIFAR images, with embeddings and labels that are sampled independently."""
    if not (root := workspace.scratch_directory / f"set-{count}").exists():
        rng, names = np.random.default_rng(0), [f"{index // 1000:03}/{index:06}.jpg" for index in range(count)]
        photos = [cv2.imread(str(file)) for file in sorted((workspace.data_directory / "cifar10n/images").iterdir())]
        for name, (first, second) in zip(names, rng.integers(len(photos), size=(count, 2)).tolist(), strict=True):
            if name.endswith("000.jpg"):
                (root / "images" / name).parent.mkdir(parents=True)
            cv2.imwrite(f"{root}/images/{name}", cv2.addWeighted(photos[first], 0.5, photos[second], 0.5, 0))
        vectors, true_labels = sample_class_vectors(workspace, count)
        np.savez(root / "vectors.npz", names=names, vectors=vectors)
        labels = pl.DataFrame({"file": names, "label": add_uniform_noise(true_labels, NOISE_RATE, 10, rng)})
        labels = labels.sample(fraction=LABELLED_FRACTION, seed=0).with_columns(site=pl.int_range(pl.len()) % 4)
        labels.write_csv(root / "labels.csv")
        (root / "more").mkdir()
        for index, photo in enumerate(photos[:100]):
            cv2.imwrite(f"{root}/more/new-{index}.jpg", photo)
    return root


def time_commands(workspace: Workspace, count: int, commands: dict[str, str]) -> Iterator[tuple[str, str]]:
    lake, names = (
        workspace.scratch_directory / f"lake-{count}",
        {"set": write_dataset(workspace, count), "out": workspace.create_empty_directory()},
    )
    names |= {"vit": save_tiny_vit(workspace), "class_size": count // 100}
    for description, command in commands.items():
        names |= {
            name: siftlake.sql(lake, query).item()
            for name, query in PLACEHOLDER_QUERIES.items()
            if f"{{{name}}}" in command
        }
        timing = time_siftlake(lake, *(argument.format(**names) for argument in command.split(" ")))
        yield description, f"{timing.seconds:.1f} s, {timing.peak_mib / 1024:.1f} GiB"


def time_warm_search(lake: Path) -> str:
    times = []
    for sample in siftlake.sql(lake, "SELECT sample_id FROM picks LIMIT 21")["sample_id"]:
        started = time.perf_counter()
        siftlake.search(lake, sample)
        times.append(time.perf_counter() - started)
    return f"{1000 * median(times):.0f} ms"


def time_pages(lake: Path) -> Iterator[tuple[str, str]]:
    """Time each page until its script ends, including the map: on a new server, then on a second visit."""
    with serve_dashboard(lake) as url, launch_chromium() as browser:
        page = browser.new_page(viewport={"width": 1440, "height": 860})
        page.set_default_timeout(180_000)
        for name in PAGES:
            times = []
            for _ in range(2):
                started = time.perf_counter()
                page.goto(build_page_url(url, name, annotator="ann"))
                page.get_by_role("link", name="Explore").first.wait_for()
                page.locator("[data-test-script-state=notRunning]").wait_for()
                times.append(time.perf_counter() - started)
                assert not page.locator("[data-testid=stException]").count()
            yield f"page: {name or 'overview'}", "{:.1f} s, then {:.1f} s".format(*times)


def measure_commands(workspace: Workspace) -> Iterator[Row]:
    columns = []
    for count in SIZES:
        lake, results = workspace.scratch_directory / f"lake-{count}", dict(time_commands(workspace, count, COMMANDS))
        results |= {"`search`, warm, from Python": time_warm_search(lake)} | dict(time_pages(lake))
        columns.append(results | dict(time_commands(workspace, count, LATER_COMMANDS)))
    yield from (Row(description, *(column[description] for column in columns)) for description in columns[0])


def add_commits(lake: Path, count: int) -> None:
    """Add `count` runs of one label, each with the two Delta commits of `annotate` but without its reads."""
    opened_lake, labels = Lake.open(lake), siftlake.sql(lake, "FROM labels ORDER BY sample_id")
    record = siftlake.history(lake).runs[-1]
    for index in range(count):
        run = Run(opened_lake, [], replace(record, id=f"annotate-{secrets.token_hex(5)}"), resumable=False)
        run.write("labels", labels[index % len(labels)])
        run.finish(RunOutcome())


def _time_common_commands(lake: Path) -> list[float]:
    times = []
    for sample, label in siftlake.sql(lake, "SELECT sample_id, label FROM labels LIMIT 32").rows():
        started = time.perf_counter()
        siftlake.annotate(lake, "ann", labels={sample: label})
        times.append(time.perf_counter() - started)
    queries = [time_siftlake(lake, "sql", "SELECT label, count(*) FROM labels GROUP BY 1").seconds for _ in range(3)]
    return [fmean(times), median(queries), time_siftlake(lake, "train", "--minutes", 0).seconds]


def measure_many_commits(workspace: Workspace) -> Iterator[Row]:
    lake = shutil.copytree(workspace.get_embedded_lake("sonar"), workspace.create_empty_directory() / "lake")
    times_before = _time_common_commands(lake)
    add_commits(lake, COMMIT_COUNT)
    for description, after, before in zip(
        ("`annotate`", "`sql`", "`train --minutes 0`"), _time_common_commands(lake), times_before, strict=True
    ):
        yield Row(
            f"{description} after {COMMIT_COUNT:,} commits",
            f"{after:.2f} s",
            f"before: {before:.2f} s",
            f"{after / before:.1f}x",
        )
    sizes = siftlake.compact(lake)
    yield Row("`compact` then", f"{sizes.bytes_after >> 20} MiB", f"before: {sizes.bytes_before >> 20} MiB")
