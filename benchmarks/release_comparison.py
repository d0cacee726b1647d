"""The commands whose cost should follow the change and not the lake, beside an earlier release in the same run.

SIFTLAKE_BASELINE names the source directory of that release. SIFTLAKE_BENCHMARK_LAKES may name a directory in which
the lakes are kept for later runs. Each release has its own copy of a lake, with its own caches, built before timing.
"""

import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import siftlake
from benchmarks import synthetic_lake
from benchmarks.harness import PEAK_MEMORY_PATTERN, CommandTiming, Row, Workspace, time_module
from benchmarks.million import COMMIT_COUNT
from benchmarks.scale import save_tiny_vit
from siftlake.lake.store import MARKER_FILE_NAME
from tests.support.basics import create_class_directories, create_image, encode_image, write_file
from tests.support.browser import launch_chromium, wait_until

SAMPLE_COUNT = 1_000_000
SMALL_REPETITION_COUNT = 3
JOIN_QUERY = "SELECT split, label, count(*) FROM samples JOIN labels ON id = sample_id GROUP BY ALL ORDER BY ALL"


@dataclass(frozen=True)
class Release:
    source_directory: Path
    version: str
    lakes_directory: Path

    @classmethod
    def open(cls, source_directory: Path, root: Path) -> "Release":
        command = [sys.executable, "-m", "siftlake", "--version"]
        version = subprocess.check_output(command, cwd=source_directory, text=True).strip()
        return cls(source_directory, version, root / version)

    def time_command(self, lake_name: str | None, *arguments: object) -> CommandTiming:
        lake_options = ("--lake", self.lakes_directory / lake_name, "--json") if lake_name else ()
        return time_module("siftlake", *arguments, *lake_options, working_directory=self.source_directory)


def measure_releases(workspace: Workspace) -> Iterator[Row]:
    root = Path(os.environ.get("SIFTLAKE_BENCHMARK_LAKES", workspace.scratch_directory)).resolve()
    current = Release.open(Path(siftlake.__file__).parents[1], root)
    baseline = Release.open(Path(os.environ["SIFTLAKE_BASELINE"]).resolve(), root)
    prepare_small_lakes(workspace, current, baseline)
    prepare_large_lakes(current, baseline)
    yield from _measure_large_lake(workspace, current, baseline)
    yield from _measure_small_lakes(current, baseline)


def prepare_small_lakes(workspace: Workspace, current: Release, baseline: Release) -> None:
    """Create `small` by each release's `run`, and `commits` as a copy with COMMIT_COUNT more runs."""
    images = current.lakes_directory.parent / "photos"
    if not images.exists():
        create_class_directories(images, 100)
    for release in (current, baseline):
        if not (release.lakes_directory / "small").exists():
            release.time_command("small", "run", images, "--labels", "folders", "--encoder", save_tiny_vit(workspace))
    lake = current.lakes_directory / "commits"
    if not lake.exists():
        synthetic_lake.add_commits_in_bulk(shutil.copytree(current.lakes_directory / "small", lake), COMMIT_COUNT)
    if not (baseline.lakes_directory / "commits").exists():
        _share_tables(lake, baseline)


def _share_tables(lake: Path, baseline: Release) -> Path:
    """Return a lake in the format of `baseline` with the files of `lake`. It ignores the tables that it lacks."""
    copy = baseline.lakes_directory / lake.name
    shutil.copytree(lake / "tables", copy / "tables", copy_function=os.link)
    shutil.copy(baseline.lakes_directory / "small" / MARKER_FILE_NAME, copy)
    (copy / "cache").mkdir()
    return copy


def prepare_large_lakes(current: Release, baseline: Release) -> None:
    lake = current.lakes_directory / "large"
    if not lake.exists():
        synthetic_lake.write_lake(lake, SAMPLE_COUNT)
        baseline_lake = _share_tables(lake, baseline)
        synthetic_lake.write_empty_graph(lake, current.version)
        synthetic_lake.write_empty_graph(baseline_lake, baseline.version)
        shutil.rmtree(baseline_lake / "cache" / "views")


def _measure_large_lake(workspace: Workspace, current: Release, baseline: Release) -> Iterator[Row]:
    def compare(description: str, measure: Callable[[Release], CommandTiming]) -> Row:
        results[description] = measure(current), measure(baseline)
        return _format_row(f"{description}, {SAMPLE_COUNT:,} samples", baseline, *results[description])

    results: dict[str, tuple[CommandTiming, CommandTiming]] = {}
    lake = current.lakes_directory / "large"
    sample = siftlake.sql(lake, "SELECT min(sample_id) FROM picks").item()
    current.time_command("large", "search", sample)  # builds the index, and any view that an edit has outdated
    current.time_command("large", "sql", "FROM samples, labels, issues, queue LIMIT 0")
    if not any(baseline.lakes_directory.glob("large/cache/index-*")):
        baseline.time_command("large", "search", sample)
    shutil.rmtree(lake / "cache" / "learning-curves", ignore_errors=True)
    new_images = workspace.create_empty_directory()
    for index in range(100):
        write_file(new_images / f"{index}.jpg", encode_image(create_image(secrets.randbits(32), size=(32, 32)), "JPEG"))

    ingest = "ingest", new_images, "--dataset", synthetic_lake.DATASET
    for suffix in ("", " right after that"):
        yield compare(f"`search`{suffix}", lambda release: release.time_command("large", "search", sample))
        yield compare(f"`sql`, a join{suffix}", lambda release: release.time_command("large", "sql", JOIN_QUERY))
        if not suffix:
            yield compare("the first overview", _time_overview)
            yield compare("`ingest`, 100 more", lambda release: release.time_command("large", *ingest))
    for release, timing in zip((current, baseline), results["`ingest`, 100 more"], strict=True):
        assert timing.output["added"] == 100
        release.time_command("large", "undo", timing.output["run"])
    assert len({json.dumps(timing.output) for timing in results["`sql`, a join right after that"]}) == 1
    assert len({timing.output["matches"][0]["sample_id"] for timing in results["`search` right after that"]}) == 1
    yield Row("the learning curve on that overview", f"{results['the first overview'][0].output:.1f} s")


def _time_overview(release: Release) -> CommandTiming:
    """Time the page on a new server as `million.time_pages` does. `output` is the time until the curve is drawn."""
    log_path = release.lakes_directory / "server.log"
    command = [sys.executable, "-m", "siftlake", "ui", "--port", "0", "--lake", release.lakes_directory / "large"]
    with log_path.open("w") as log_file:
        server = subprocess.Popen(command, cwd=release.source_directory, stdout=log_file, stderr=log_file)
    try:
        url = wait_until(lambda: re.search(r"http://[^\s;]+(?=[\s;])", log_path.read_text()))[0]
        with launch_chromium() as browser:
            page = browser.new_page(viewport={"width": 1440, "height": 860})
            page.set_default_timeout(600_000)
            started = time.perf_counter()
            page.goto(url)
            page.get_by_text("Learning curve", exact=True).wait_for()
            page.locator("[data-test-script-state=notRunning]").wait_for()
            seconds = time.perf_counter() - started
            page.get_by_text("more labels: about").wait_for()
            curve_seconds = time.perf_counter() - started
            assert not page.locator("[data-testid=stException]").count()
        peak_kib = int(PEAK_MEMORY_PATTERN.findall(Path(f"/proc/{server.pid}/status").read_text())[0])
    finally:
        server.send_signal(signal.SIGINT)
        server.wait(60)
    return CommandTiming(seconds, peak_kib / 1024, curve_seconds)


def _measure_small_lakes(current: Release, baseline: Release) -> Iterator[Row]:
    def time_repeatedly(*arguments: object, lake_names: tuple[str | None, ...]) -> list[CommandTiming]:
        """Return the median timing of each release on each lake. The repetitions are interleaved."""
        cases = [(release, name) for name in lake_names for release in (current, baseline)]
        rounds = [
            [release.time_command(name, *arguments) for release, name in cases] for _ in range(SMALL_REPETITION_COUNT)
        ]
        return [
            timings[0]._replace(seconds=median(timing.seconds for timing in timings))
            for timings in zip(*rounds, strict=True)
        ]

    yield _format_row("`--help`", baseline, *time_repeatedly("--help", lake_names=(None,)))
    images = current.lakes_directory.parent / "photos"
    timings = time_repeatedly("run", images, "--labels", "folders", lake_names=("small",))
    yield _format_row("`run`, nothing new, 300 samples", baseline, *timings)
    sample = siftlake.sql(current.lakes_directory / "small", "SELECT min(id) FROM samples").item()
    for description, arguments in {"`sql`": ("sql", JOIN_QUERY), "`skip`": ("skip", sample)}.items():
        before, baseline_before, after, baseline_after = time_repeatedly(*arguments, lake_names=("small", "commits"))
        yield _format_row(f"{description}, 300 samples", baseline, before, baseline_before)
        yield _format_row(f"the same after {COMMIT_COUNT:,} commits", baseline, after, baseline_after)


def _format_row(description: str, baseline: Release, timing: CommandTiming, baseline_timing: CommandTiming) -> Row:
    current_text, baseline_text = (
        f"{entry.seconds:.2f} s, {entry.peak_mib / 1024:.1f} GiB" for entry in (timing, baseline_timing)
    )
    ratio = baseline_timing.seconds / timing.seconds
    return Row(description, current_text, f"{baseline.version}: {baseline_text}", f"{ratio:.1f}x")
