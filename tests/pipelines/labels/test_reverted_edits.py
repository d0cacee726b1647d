"""A file that is edited back to earlier content is imported again, and an unchanged one is not."""

import polars as pl
import pytest
from PIL import Image

import siftlake
from siftlake.lake.store import Lake
from siftlake.lake.writing import begin_run
from tests.support.annotations import (
    create_striped_mask,
    get_boxes,
    get_masks,
    write_coco_file,
    write_images,
    write_voc_file,
)
from tests.support.basics import get_labels_by_path, query_rows, write_file


def write_mask(directory, label):
    write_file(directory / "masks/classes.txt", "cat\ndog\n")
    write_file(directory / "masks/a.png", Image.fromarray(create_striped_mask(["cat", "dog"].index(label))))


def write_yolo(directory, label):
    write_file(directory / "classes.txt", "cat\ndog\n")
    write_file(directory / "a.txt", f"{['cat', 'dog'].index(label)} 0.5 0.5 0.25 0.25\n")


WRITERS = {
    "coco": lambda directory, label: write_coco_file(directory / "a.json", [(0, 1, [1, 1, 5, 5])], categories=[label]),
    "voc": lambda directory, label: write_voc_file(directory / "a.xml", [(label, 1, 1, 6, 6)]),
    "yolo": write_yolo,
    "masks": write_mask,
}


@pytest.mark.long
@pytest.mark.parametrize("command", ["label", "ingest"])
def test_reverted_table_restores_label_metadata_and_split(small_lake, photos, tmp_path, command):
    def import_table():
        return (
            siftlake.label(small_lake, table)
            if command == "label"
            else siftlake.ingest(small_lake, photos, labels=table)
        )

    query = "SELECT label, meta->>'site', split FROM labels JOIN samples ON id = sample_id"
    for cells in [("cat", "a", "val"), ("dog", "b", "test"), ("cat", "a", "val"), ("cat", "b", "val")] * 2:
        table = write_file(tmp_path / "t.csv", f"file,label,site,split\nred/000.png,{','.join(cells)}")
        import_table()
        assert query_rows(small_lake, query) == [cells]
    siftlake.label(small_lake, write_file(tmp_path / "other/t.csv", "file,label,site\nred/000.png,fox,c"))
    assert import_table().run is None
    assert query_rows(small_lake, query) == [("fox", "c", "val")]


def test_revert_does_not_override_a_review(small_lake, tmp_path):
    for label in ("cat", "dog"):
        siftlake.label(small_lake, write_file(tmp_path / "t.csv", f"file,label\nred/000.png,{label}"))
    siftlake.annotate(small_lake, "ann", labels={"red/000.png": "fox"}, review=True)
    counts = siftlake.label(small_lake, write_file(tmp_path / "t.csv", "file,label\nred/000.png,cat")).labels
    assert (counts.added, counts.outranked, get_labels_by_path(small_lake)) == (1, 1, {"red/000.png": "fox"})


def test_revert_is_detected_after_imports_that_recorded_no_location(small_lake, tmp_path):
    table = tmp_path / "t.csv"
    for label in ("cat", "dog"):
        result = siftlake.label(small_lake, write_file(table, f"file,label\nred/000.png,{label}"))
        lake = Lake.open(small_lake)
        with begin_run(lake, "label", "photos", {"file": str(table)}, ()) as run:
            stored = {
                name: run.get_snapshot().query_frame(f"FROM _{name} WHERE run = ?", result.run)
                for name in ("labels", "imports")
            }
            run.write("labels", stored["labels"])
            run.write("imports", stored["imports"].with_columns(pl.col("digest").str.split("\n").list.first()))
            run.finish(result)
        siftlake.undo(small_lake, result.run)
    assert siftlake.label(small_lake, table).run is None
    siftlake.label(small_lake, write_file(table, "file,label\nred/000.png,cat"))
    assert get_labels_by_path(small_lake) == {"red/000.png": "cat"}


@pytest.mark.long
@pytest.mark.parametrize(
    ("format_name", "command"), [("coco", "label"), ("voc", "ingest"), ("yolo", "ingest"), ("masks", "label")]
)
def test_reverted_annotation_file_restores_its_annotation(lake, tmp_path, format_name, command):
    source = write_images(tmp_path / "set", "a.png")
    siftlake.ingest(lake, source)
    directory = source if command == "ingest" else tmp_path / "annotations"
    for label in ("cat", "dog", "cat"):
        WRITERS[format_name](directory, label)
        getattr(siftlake, command)(lake, directory)
        current = get_masks(lake)["a.png"][1].values() if format_name == "masks" else [get_boxes(lake)["a.png"][0][0]]
        assert list(current) == [label]
    assert getattr(siftlake, command)(lake, directory).run is None


@pytest.mark.long
@pytest.mark.parametrize("file_name", ["a.json", "annotations/a.json"])
@pytest.mark.parametrize("commands", [("ingest", "label", "ingest"), ("label", "ingest", "label")], ids="-".join)
def test_edit_is_reverted_whether_the_file_or_its_directory_is_imported(lake, tmp_path, file_name, commands):
    source = write_images(tmp_path / "set", "a.png")
    siftlake.ingest(lake, source)
    paths = {"ingest": source, "label": source / file_name}

    def import_with(command):
        return getattr(siftlake, command)(lake, paths[command])

    for command, label in zip(commands, ("cat", "dog", "cat"), strict=True):
        write_coco_file(paths["label"], [(0, 1, [1, 1, 5, 5])], categories=[label])
        import_with(command)
        assert get_boxes(lake) == {"a.png": [(label, 1, 1, 6, 6)]}
    assert import_with(commands[0]).run is None

    # Importing the unchanged file either way must not revert a correction from another file in the directory.
    siftlake.label(lake, write_coco_file(source / "fix.json", [(0, 1, [1, 1, 5, 5])], categories=["fox"]))
    (source / "fix.json").unlink()
    for command in commands:
        import_with(command)
        assert get_boxes(lake) == {"a.png": [("fox", 1, 1, 6, 6)]}
    assert [import_with(command).run for command in commands] == [None] * 3


def test_successive_exports_revert_each_other_but_not_a_correction_made_elsewhere(lake, tmp_path):
    def import_export(version, label):
        file = write_coco_file(
            tmp_path / f"export{version}.json", [(0, 1, [1, 1, 5, 5])], categories=[label], info={"v": version}
        )
        siftlake.label(lake, file, annotator="ann")
        return get_boxes(lake)["a.png"][0][0]

    siftlake.ingest(lake, write_images(tmp_path / "set", "a.png"))
    assert [import_export(*pair) for pair in enumerate(["cat", "dog", "cat"])] == ["cat", "dog", "cat"]
    siftlake.annotate(lake, "ann", boxes={"a.png": [{"label": "fox", "x1": 1, "y1": 1, "x2": 6, "y2": 6}]})
    assert import_export(3, "cat") == "fox"


@pytest.mark.parametrize("copy", [False, True])
def test_file_moved_to_another_class_directory_and_back(lake, photos, copy):
    siftlake.ingest(lake, photos, labels="folders", copy=copy)
    path = photos / "red/000.png"
    for label, name in [("blue", "blue/moved.png"), ("red", "red/000.png")] * 2:
        path = path.rename(photos / name)
        siftlake.ingest(lake, photos, labels="folders", copy=copy)
        labels = get_labels_by_path(lake)
        assert (labels[name], len(labels)) == (label, 12)
