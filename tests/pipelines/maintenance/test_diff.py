"""`diff` lists exactly what changed between two runs."""

import polars as pl
import pytest

import siftlake
from siftlake import SiftlakeError
from siftlake.cli.summaries import format_summary
from tests.support.annotations import create_striped_mask
from tests.support.basics import create_class_directories, create_image, write_file


def create_box(label, x1):
    return {"label": label, "x1": x1, "y1": 1, "x2": x1 + 10, "y2": 20}


def list_changes(result, kind):
    return [(entry.path, entry.change, entry.before, entry.after) for entry in result.changes if entry.kind == kind]


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """A lake, and the id of the last run before a change of every kind."""
    root = tmp_path_factory.mktemp("diff")
    lake, photos = root / "lake", create_class_directories(root / "photos", 2)
    table = "file,label,split,site\nred/000.png,cat,train,north\nred/001.png,cat,train,north\nblue/000.png,dog,val,a\n"
    siftlake.ingest(lake, photos, labels=write_file(root / "first.csv", table))
    boxes = {"green/000.png": [create_box("a", 0), create_box("a", 20), create_box("b", 40)], "green/001.png": []}
    siftlake.annotate(lake, "ann", boxes=boxes)
    masks = dict.fromkeys(("red/000.png", "red/001.png"), (create_striped_mask(0, 1), ["sky", "road"]))
    siftlake.annotate(lake, "ann", tags={"green/000.png": ["wet", "torn"]})
    first_run = siftlake.annotate(lake, "ann", masks=masks).run

    siftlake.label(lake, write_file(root / "second.csv", "file,label,split,site\nred/000.png,=1+1,test,east\n"))
    siftlake.undo(lake, siftlake.annotate(lake, "ann", labels={"red/001.png": "undone"}).run)
    boxes = {"green/000.png": [create_box("b", 40), create_box("c", 0)], "green/001.png": [create_box("a", 5)]}
    siftlake.annotate(lake, "ann", boxes=boxes)
    siftlake.annotate(lake, "ann", masks={"red/001.png": (create_striped_mask(1, 0), ["sky", "road"])})
    siftlake.annotate(lake, "ann", tags={"green/000.png": ["wet"], "green/001.png": []})
    (photos / "blue/000.png").unlink()
    (photos / "blue/001.png").rename(photos / "blue/moved.png")
    write_file(photos / "new.png", create_image(99))
    siftlake.ingest(lake, photos, prune=True, labels="none")
    return lake, first_run


def test_every_kind_of_change_is_listed(history):
    result = siftlake.diff(*history)
    assert [change[:2] for change in list_changes(result, "sample")] == [
        ("blue/000.png", "removed"),
        ("blue/moved.png", "changed"),
        ("new.png", "added"),
    ]
    assert list_changes(result, "label") == [
        ("blue/000.png", "removed", "dog", None),
        ("red/000.png", "changed", "cat", "=1+1"),
    ]
    assert list_changes(result, "box") == [
        ("green/000.png", "changed", "a at 0.00 1.00 10.00 20.00", "c at 0.00 1.00 10.00 20.00"),
        ("green/000.png", "removed", "a at 20.00 1.00 30.00 20.00", None),
        ("green/001.png", "added", None, "a at 5.00 1.00 15.00 20.00"),
        ("green/001.png", "removed", "no objects", None),
    ]
    assert list_changes(result, "tag") == [
        ("green/000.png", "removed", "torn", None),
        ("green/001.png", "added", None, "no tags"),
    ]
    assert [change[:2] for change in list_changes(result, "mask")] == [("red/001.png", "changed")]
    assert ("red/000.png", "changed", "site: north", "site: east") in list_changes(result, "meta")
    assert [(entry.kind, entry.before, entry.after, entry.count) for entry in result.transitions] == [
        ("label", "cat", "=1+1", 1),
        ("split", "train", "test", 1),
    ]
    assert (result.counts["split"], result.sample_count) == ({"added": 0, "removed": 1, "changed": 1}, 7)
    assert "1 label: cat -> =1+1" in format_summary("diff", result, {"lake": None})


def test_swapping_the_runs_swaps_additions_and_removals(history):
    lake, first_run = history
    forward = siftlake.diff(lake, first_run)
    backward = siftlake.diff(lake, forward.after, first_run)
    for kind, counts in forward.counts.items():
        assert backward.counts[kind] == counts | {"added": counts["removed"], "removed": counts["added"]}
    assert siftlake.diff(lake, first_run, first_run).change_count == 0


def test_where_matches_in_either_version_and_the_file_has_every_change(history, tmp_path):
    result = siftlake.diff(*history, where="label IN ('dog', '=1+1')", limit=1, out=tmp_path / "changes.csv")
    rows = pl.read_csv(result.output_file)
    assert (len(result.changes), len(rows)) == (1, result.change_count)
    assert set(rows["path"]) == {"blue/000.png", "red/000.png"}
    assert "'=1+1" in rows["after"]


def test_invalid_input_is_refused(history, tmp_path):
    lake, first_run = history
    invalid_options = [
        ({"after": "label-0"}, "no finished run 'label-0'"),
        ({"dataset": "other"}, "no data set 'other'"),
        ({"where": "false"}, "in either version"),
        ({"out": tmp_path / "changes.txt"}, "must be a .csv or .parquet"),
        ({"out": write_file(tmp_path / "existing.csv", "")}, "never overwrites"),
    ]
    for options, message in invalid_options:
        with pytest.raises(SiftlakeError, match=message):
            siftlake.diff(lake, first_run, **options)
