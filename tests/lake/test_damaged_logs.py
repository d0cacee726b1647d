"""A commit or checkpoint that is lost or corrupt is reported, and is never read as a shorter history."""

import os
import re
import shutil

import polars as pl
import pytest

import siftlake
from siftlake import SiftlakeError
from siftlake.lake.commit_log import BACKUP_COUNT
from siftlake.lake.store import Lake
from tests.support.basics import create_class_directories, get_labels_by_path, read_all_files, run_cli

DAMAGE = {
    "deleted": lambda content: None,
    "empty": lambda content: b"",
    "first_line": lambda content: content.splitlines(keepends=True)[0],
    "first_half": lambda content: content[: len(content) // 2],
    "zero_filled": lambda content: bytes(len(content)),
}
EXPECTED_LABELS = {"red/000.png": "label 10", "red/001.png": "label 9"}


@pytest.fixture(scope="module")
def template_lake(tmp_path_factory):
    """`runs` and `labels` each have a checkpoint, and commits after it."""
    root = tmp_path_factory.mktemp("logs")
    siftlake.ingest(root / "lake", create_class_directories(root / "photos", 2))
    for index in range(11):
        siftlake.annotate(root / "lake", "ann", labels={f"red/00{index % 2}.png": f"label {index}"})
    return root / "lake"


@pytest.fixture
def annotated_lake(template_lake, lake):
    return shutil.copytree(template_lake, lake)


def damage_file(lake, table, pattern, index, damage):
    """Apply `damage` to the log file at `index` among those matching `pattern`. Return its lake-relative path."""
    path = sorted((lake / "tables" / table / "_delta_log").glob(pattern))[index]
    content = DAMAGE[damage](path.read_bytes())
    if content is None:
        path.unlink()
    else:
        path.write_bytes(content)
    return path.relative_to(lake).as_posix()


def assert_refused(lake, message):
    files_before = read_all_files(lake)
    for command in (get_labels_by_path, lambda lake: siftlake.annotate(lake, "ann", labels={"red/000.png": "new"})):
        with pytest.raises(SiftlakeError, match=message):
            command(lake)
    assert read_all_files(lake) == files_before


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(("table", "index"), [("runs", -1), ("labels", -2), ("samples", 0)])
def test_a_damaged_commit_is_refused_and_its_backup_restores_every_label(annotated_lake, table, index, damage):
    name = damage_file(annotated_lake, table, "*.json", index, damage)
    assert_refused(annotated_lake, name)
    with pytest.raises(SiftlakeError, match=name):
        siftlake.compact(annotated_lake)
    (fault,) = siftlake.check(annotated_lake).faults
    assert (fault.what, fault.problem.split()[0]) == (f"table {table}", name)
    shutil.copy(annotated_lake / re.search(r"backup, (\S+)\.$", fault.problem)[1], annotated_lake / name)
    assert (get_labels_by_path(annotated_lake), siftlake.check(annotated_lake).ok) == (EXPECTED_LABELS, True)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_reported_and_can_be_deleted(annotated_lake, damage):
    name = damage_file(annotated_lake, "runs", "*.checkpoint.parquet", -1, damage)
    (fault,) = siftlake.check(annotated_lake).faults
    assert fault.problem.startswith(name)
    if damage in ("deleted", "empty"):  # Delta replays the commits instead
        assert get_labels_by_path(annotated_lake) == EXPECTED_LABELS
    else:
        assert_refused(annotated_lake, name)
    (annotated_lake / name).unlink(missing_ok=True)
    (annotated_lake / name).with_name("_last_checkpoint").unlink()
    assert (get_labels_by_path(annotated_lake), siftlake.check(annotated_lake).ok) == (EXPECTED_LABELS, True)


@pytest.mark.parametrize("directory", ["runs", "runs/_delta_log", "labels", "labels/_delta_log"])
def test_a_deleted_log_is_not_an_empty_table(annotated_lake, directory):
    shutil.rmtree(annotated_lake / "tables" / directory)
    assert_refused(annotated_lake, "is missing")
    assert not siftlake.check(annotated_lake).ok


@pytest.mark.parametrize(("table", "damage"), [("runs", "empty"), ("runs", "first_line"), ("labels", "deleted")])
def test_damage_is_detected_in_a_lake_without_backups(annotated_lake, table, damage):
    shutil.rmtree(annotated_lake / "tables/_commits")
    assert siftlake.check(annotated_lake).ok
    damage_file(annotated_lake, table, "*.json", -1, damage)
    assert_refused(annotated_lake, f"The table {table} .* is damaged")
    assert not siftlake.check(annotated_lake).ok


def test_a_write_is_refused_for_damage_in_a_table_that_it_does_not_use(annotated_lake):
    name = damage_file(annotated_lake, "thumbnails", "*.json", -1, "empty")
    with pytest.raises(SiftlakeError, match=name):
        siftlake.skip(annotated_lake, ["green/000.png"])
    process = run_cli("check", "--lake", annotated_lake)
    assert (process.returncode, f"{name} is empty" in process.stdout) == (1, True)


def test_check_reports_a_commit_that_a_checkpoint_supersedes(annotated_lake):
    name = damage_file(annotated_lake, "runs", "*.json", 3, "zero_filled")
    assert [fault.problem.split()[0] for fault in siftlake.check(annotated_lake).faults] == [name]
    assert get_labels_by_path(annotated_lake) == EXPECTED_LABELS


def test_every_file_and_directory_of_a_commit_is_flushed(lake, monkeypatch):
    flushed_inodes = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed_inodes.add(os.fstat(descriptor).st_ino))
    for index in range(10):
        Lake(lake).append("credits", pl.DataFrame({"native": [str(index)]}))
    Lake(lake).compact("credits")
    paths = [lake, lake / "tables", *(lake / "tables").rglob("*")]
    assert [path for path in paths if path.stat().st_ino not in flushed_inodes] == []


def test_the_number_of_backups_is_bounded(lake):
    for index in range(BACKUP_COUNT + 3):
        Lake(lake).append("credits", pl.DataFrame({"native": [str(index)]}))
    assert len(list((lake / "tables/_commits/credits").iterdir())) == BACKUP_COUNT
