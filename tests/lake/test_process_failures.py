"""Real processes that run concurrently, are killed after a given commit, or run out of disk space."""

import json
import resource
import signal
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import siftlake
from tests.support.annotations import get_class_names, write_coco_file, write_images
from tests.support.basics import (
    build_cli_command,
    create_class_directories,
    get_labels_by_path,
    query_rows,
    query_value,
    run_cli,
    write_file,
)
from tests.support.videos import write_video

# Runs the CLI with small commits, and sends itself SIGKILL after as many commits as its first argument specifies.
SELF_KILLING_PROGRAM = """
import os, signal, sys
from siftlake.cli.app import main
from siftlake.lake.store import Lake
from siftlake.pipelines.datasets import embedding_store, write_buffer

write_buffer.COMMIT_ROWS = 6
embedding_store.COMMIT_VECTORS = 5
original_append = Lake.append
remaining_commits = int(sys.argv.pop(1))

def append_and_count(*arguments):
    global remaining_commits
    original_append(*arguments)
    remaining_commits -= 1
    if not remaining_commits:
        os.kill(os.getpid(), signal.SIGKILL)

Lake.append = append_and_count
main()
"""


def run_until_killed(commit_count, *arguments):
    command = [sys.executable, "-c", SELF_KILLING_PROGRAM, str(commit_count), *map(str, arguments)]
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL


def run_concurrently(*commands):
    """Run the CLI `commands` in parallel processes, and return their JSON results."""
    processes = [
        subprocess.Popen(build_cli_command(*arguments, "--json"), stdout=subprocess.PIPE) for arguments in commands
    ]
    outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * len(commands)
    return [json.loads(output) for output in outputs]


@pytest.mark.parametrize("commit_count", [1, 2, 3, 4, 5, 8, 10])
def test_an_ingest_killed_between_any_two_commits_resumes(lake, photos, commit_count):
    run_until_killed(commit_count, "ingest", photos, "--labels", "folders", "--lake", lake)
    assert query_value(lake, "SELECT count(*) FROM samples") == 0
    assert siftlake.check(lake).ok
    progress_totals = []
    result = siftlake.ingest(
        lake, photos, labels="folders", progress=lambda step, done, total: progress_totals.append(total)
    )
    assert (result.resumed, result.added) == (True, 12)
    assert max(progress_totals) == 12 - 6 * ((commit_count - 1) // 4)
    assert query_rows(lake, "SELECT count(*), count(DISTINCT sample_id) FROM label_history") == [(12, 12)]
    assert [run.status for run in siftlake.history(lake).runs] == ["done"]
    assert siftlake.check(lake).ok


@pytest.mark.long
@pytest.mark.parametrize("commit_count", [5, 7, 8, 9, 10, 11])
def test_an_ingest_of_video_and_boxes_that_is_killed_resumes(lake, tmp_path, commit_count):
    root = write_video(tmp_path / "set/clip.mp4").parent
    write_coco_file(write_images(root, "a.png") / "a.json", [(0, 1, [1, 1, 5, 5])])
    run_until_killed(commit_count, "ingest", root, "--lake", lake)
    assert siftlake.ingest(lake, root).added == 4
    assert query_rows(lake, "SELECT (SELECT count(*) FROM annotations), count(*), max(frames) FROM videos") == [
        (1, 1, 30)
    ]
    assert (get_class_names(lake), siftlake.check(lake).ok) == (["cat", "dog"], True)


def test_an_ingest_killed_between_a_revision_and_its_location_finishes_rescaling(lake, tmp_path):
    source, ramp = tmp_path / "camera", np.linspace(0, 1, 256).reshape(16, 16)
    dim = write_file(source / "dim.png", Image.fromarray((4000 * ramp).astype(np.uint16)))
    siftlake.ingest(lake, source, copy=True)
    dim.unlink()
    write_file(source / "bright.png", Image.fromarray((4200 * ramp).astype(np.uint16)))
    run_until_killed(8, "ingest", source, "--lake", lake)
    assert siftlake.ingest(lake, source).rescaled == 1
    assert query_rows(lake, "SELECT scaling, count(*) FROM samples GROUP BY 1") == [("0..8191", 2)]
    assert siftlake.check(lake).ok


def test_a_killed_embed_keeps_its_finished_vectors(small_lake, tiny_vit):
    run_until_killed(3, "embed", "--encoder", tiny_vit, "--lake", small_lake)
    result = siftlake.embed(small_lake, encoder=tiny_vit)
    assert (result.resumed, result.embedded, result.without_vector) == (10, 12, 0)
    assert query_value(small_lake, "SELECT count(*) FROM embeddings") == 12


def test_a_killed_label_import_shows_nothing_and_can_be_repeated(small_lake, tmp_path):
    table = write_file(tmp_path / "t.csv", "file,label\nred/000.png,cat\n")
    run_until_killed(2, "label", table, "--lake", small_lake)
    assert get_labels_by_path(small_lake) == {}
    siftlake.label(small_lake, table)
    assert get_labels_by_path(small_lake) == {"red/000.png": "cat"}


def test_identical_concurrent_ingests_add_each_sample_once(lake, photos):
    results = run_concurrently(*[("ingest", photos, "--labels", "folders", "--lake", lake)] * 3)
    assert sorted(result["added"] for result in results) == [0, 0, 12]
    assert query_rows(lake, "SELECT count(*), (SELECT count(*) FROM label_history) FROM samples") == [(12, 12)]


def test_writers_readers_and_compaction_run_concurrently(small_lake, tmp_path):
    ingests = [("ingest", create_class_directories(tmp_path / f"set{n}", 3, start=10 * n)) for n in (1, 2, 3)]
    tables = [write_file(tmp_path / f"{n}.csv", f"file,label\nred/00{n}.png,cat\n") for n in range(3)]
    readers_and_compactions = [("compact",), ("sql", "SELECT count(*) AS n FROM samples")] * 2
    commands = [*ingests, *(("label", table, "--dataset", "photos") for table in tables), *readers_and_compactions]
    results = run_concurrently(*((*arguments, "--lake", small_lake) for arguments in commands))
    assert {result["rows"][0]["n"] for result in results if "rows" in result} <= {12, 21, 30, 39}
    assert (query_value(small_lake, "SELECT count(*) FROM samples"), len(get_labels_by_path(small_lake))) == (39, 3)
    assert siftlake.check(small_lake).ok


@pytest.mark.parametrize("max_file_bytes", [0, 40_000])
def test_a_full_disk_gives_one_message_and_changes_nothing(small_lake, tmp_path, max_file_bytes):
    source = create_class_directories(tmp_path / "more", 20, start=50)
    process = run_cli(
        "ingest",
        source,
        "--lake",
        small_lake,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes)),
    )
    assert process.returncode == 2
    assert "the disk is full" in process.stderr.splitlines()[-1]
    assert "Traceback" not in process.stderr
    assert query_value(small_lake, "SELECT count(*) FROM samples") == 12
    assert siftlake.check(small_lake).ok
    assert siftlake.ingest(small_lake, source).added == 60
