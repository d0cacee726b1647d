"""Imported masks take their classes from the label set, and unknown values count as errors."""

import numpy as np
import pytest
from PIL import Image

import siftlake
from siftlake import SiftlakeError
from tests.support.annotations import create_striped_mask, get_masks, write_images
from tests.support.basics import read_all_files, write_file

VOID = 255


@pytest.fixture
def mask_lake(lake, tmp_path):
    root = write_images(tmp_path / "set", "images/a.png", "images/b.png", "images/unlabelled.png")
    write_file(root / "classes.csv", "value,name\n0,sky\n1,road\n5,car\n255,void\n")
    for name in "ab":
        write_file(root / f"masks/{name}.png", Image.fromarray(create_striped_mask(0, 1, 5, VOID)))
    siftlake.ingest(lake, root)
    return lake


def get_class_ious(lake, model):
    return {row["label"]: row["iou"] for row in siftlake.evaluate(lake, model=model).score.classes}


def test_a_directory_of_masks_is_scored_at_the_size_of_the_images(mask_lake, tmp_path):
    write_file(tmp_path / "out/a.png", Image.fromarray(create_striped_mask(0, 1, 1, 0, size=(48, 36))))
    write_file(tmp_path / "out/b.png", Image.fromarray(create_striped_mask(0, 9, 5, 5)))
    write_file(tmp_path / "out/c.png", Image.fromarray(create_striped_mask(0)))
    result = siftlake.import_predictions(mask_lake, tmp_path / "out", model="m")
    assert (result.task, result.images, result.unmatched_image_count) == ("segment", 2, 1)
    assert (result.unnamed_classes, result.unmatched_classes) == ({"9": 1}, {})
    assert get_class_ious(mask_lake, "m") == pytest.approx({"sky": 1, "road": 1 / 3, "car": 1 / 2})
    assert all((values == create_striped_mask(0, 1, 5, VOID)).all() for values, _ in get_masks(mask_lake).values())

    probabilities = np.eye(3, dtype=np.float32)[create_striped_mask(2, 1, 0, 0)].transpose(2, 0, 1) * 0.7 + 0.1
    siftlake.import_predictions(mask_lake, {"a.png": probabilities}, model="arrays", classes="car,road,sky")
    assert get_class_ious(mask_lake, "arrays") == {"sky": 1, "road": 1, "car": 1}
    assert siftlake.sql(mask_lake, "SELECT doubt FROM predictions").item() == pytest.approx(0.2)
    comparison = siftlake.evaluate(mask_lake, model=["m", "arrays"]).comparison
    assert {row.name: row.difference for row in comparison.classes} == {"sky": 0, "road": 0.5, "car": 1}


def test_one_bad_mask_stores_nothing(mask_lake, tmp_path):
    files, mask_files = read_all_files(mask_lake), set(mask_lake.glob("masks/*/*"))
    good_path = write_file(tmp_path / "out/a.png", Image.fromarray(create_striped_mask(0, 1)))
    write_file(tmp_path / "out/unlabelled.png", good_path.read_bytes())
    for content in (Image.fromarray(create_striped_mask(0, 1, size=(50, 50))), good_path.read_bytes()[:60]):
        write_file(tmp_path / "out/b.png", content)
        with pytest.raises(SiftlakeError, match=r"b\.png"):
            siftlake.import_predictions(mask_lake, tmp_path / "out", model="m")
    assert (read_all_files(mask_lake), set(mask_lake.glob("masks/*/*"))) == (files, mask_files)
