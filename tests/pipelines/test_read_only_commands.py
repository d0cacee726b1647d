"""Dry runs and read-only commands do not modify the lake, even when samples have no split yet."""

import shutil

import pytest

import siftlake
from tests.support.basics import query_value, read_all_files, write_file
from tests.support.clustered_lake import add_images, import_labels


@pytest.fixture(scope="module")
def unsplit_lake(tmp_path_factory):
    root = tmp_path_factory.mktemp("unsplit")
    add_images(root / "lake", root / "images", 120)
    import_labels(root / "lake", {index: index for index in range(120) if index % 4 or index < 40})
    return root / "lake"


READ_ONLY_CALLS = {
    "fill": lambda lake, _: siftlake.fill(lake, dry_run=True, per_class=50),
    "clean": lambda lake, _: siftlake.clean(lake, dry_run=True),
    "outlook": lambda lake, _: siftlake.outlook(lake),
    "classes": lambda lake, _: siftlake.classes(lake),
    "search": lambda lake, _: siftlake.search(lake, query_value(lake, "SELECT min(id) FROM samples")),
    "check": lambda lake, _: siftlake.check(lake),
    "history": lambda lake, _: siftlake.history(lake),
    "export": lambda lake, directory: siftlake.export(lake, directory, format="csv", images=False),
}


@pytest.mark.parametrize("command", READ_ONLY_CALLS)
def test_nothing_is_written(unsplit_lake, tmp_path, command):
    files_before = read_all_files(unsplit_lake)
    READ_ONLY_CALLS[command](unsplit_lake, tmp_path / "output")
    assert read_all_files(unsplit_lake) == files_before
    assert query_value(unsplit_lake, "SELECT count(split) FROM samples") == 0


def test_a_dry_run_of_fill_plans_with_the_splits_of_a_real_run(unsplit_lake, lake):
    plan = siftlake.fill(shutil.copytree(unsplit_lake, lake), dry_run=True, per_class=50).classes
    siftlake.audit(lake)
    assert plan == siftlake.fill(lake, dry_run=True, per_class=50).classes != []


def test_a_dry_run_in_a_job_lists_no_run(unsplit_lake, lake, tmp_path):
    file = write_file(tmp_path / "job.toml", "[[step]]\nverb = 'fill'\ndry_run = true")
    (step,) = siftlake.job(shutil.copytree(unsplit_lake, lake), "run", file).steps
    assert (step.status, step.runs) == ("done", [])


def test_commands_that_use_a_model_write_nothing(unsplit_lake, lake):
    siftlake.train(shutil.copytree(unsplit_lake, lake), minutes=0)
    files_before = read_all_files(lake)
    siftlake.accept(lake, error=0.9, dry_run=True)
    siftlake.evaluate(lake)
    assert read_all_files(lake) == files_before
