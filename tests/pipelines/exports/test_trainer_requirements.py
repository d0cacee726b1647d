"""Exports have what their trainers require, and no objects that are background."""

import json

import pytest
import yaml
from PIL import Image

import siftlake
from tests.support.annotations import create_striped_mask, write_coco_file, write_images
from tests.support.basics import create_image, encode_image, query_value, read_all_files, write_file


def list_split_images(directory):
    config = yaml.safe_load((directory / "data.yaml").read_text())
    return [sorted(path.name for path in (directory / config[split]).iterdir()) for split in ("train", "val")]


def test_yolo_gets_a_validation_split_that_shares_no_image_with_train(lake, tmp_path):
    root = tmp_path / "set"
    names = [f"{letter}{copy}.gif" for letter in "abcdef" for copy in ("", "_copy")]
    for name in names:
        write_file(root / name, encode_image(create_image(ord(name[0])), "GIF", comment=name))
    write_coco_file(root / "a.json", [(index, 1, [1, 1, 5, 5]) for index in range(12)], names)
    siftlake.ingest(lake, root)
    lake_files = read_all_files(lake)
    result = siftlake.export(lake, tmp_path / "out", format="yolo")
    train, val = list_split_images(tmp_path / "out")
    assert sorted(train + val) == sorted(name.replace(".gif", ".png") for name in names)
    assert (len(val), val[0][0] == val[1][0], "10 train, 2 val" in result.notes[0]) == (2, True, True)
    assert (read_all_files(lake), query_value(lake, "SELECT count(split) FROM samples")) == (lake_files, 0)


def test_set_with_only_train_and_test_exports_some_training_groups_as_val(lake, tmp_path):
    names = [f"train/{letter}.png" for letter in "abcdefghijkl"] + ["test/z.png"]
    boxes = [(index, 1, [1, 1, 5, 5]) for index in range(len(names))]
    write_coco_file(write_images(tmp_path / "set", *names) / "a.json", boxes, names)
    siftlake.ingest(lake, tmp_path / "set")
    (note,) = siftlake.export(lake, tmp_path / "out", format="yolo").notes
    train, val = list_split_images(tmp_path / "out")
    assert (sorted(train + val), "11 train, 1 val" in note) == ([f"{letter}.png" for letter in "abcdefghijkl"], True)
    assert query_value(lake, "SELECT count(*) FROM samples WHERE split = 'val'") == 0


def test_too_few_training_groups_leave_val_empty(lake, tmp_path):
    names = ["train/a.png", "train/b.png", "test/c.png"]
    write_coco_file(write_images(tmp_path / "set", *names) / "a.json", [(0, 1, [1, 1, 5, 5])], names)
    siftlake.ingest(lake, tmp_path / "set")
    (note,) = siftlake.export(lake, tmp_path / "out", format="yolo-seg").notes
    assert (list_split_images(tmp_path / "out"), "no val image" in note) == ([["a.png", "b.png"], []], True)


@pytest.mark.parametrize(
    ("table", "expected"),
    [(None, ["1"]), ("_background_\ncrack", ["crack"]), ("no crack\ncrack", ["crack"]), ("sky\nroad", ["sky", "road"])],
)
def test_background_and_void_are_not_exported_as_objects(lake, tmp_path, table, expected):
    root = write_images(tmp_path / "set", "images/a.png")
    write_file(root / "masks/a.png", Image.fromarray(create_striped_mask(0, 1, 255)))
    if table:
        write_file(root / "classes.txt", table)
    siftlake.ingest(lake, root)
    siftlake.export(lake, tmp_path / "out", format="coco")
    content = json.loads((tmp_path / "out/annotations/instances_default.json").read_text())
    assert ([entry["name"] for entry in content["categories"]], len(content["annotations"])) == (
        expected,
        len(expected),
    )
