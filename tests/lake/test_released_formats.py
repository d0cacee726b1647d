"""Each archive holds a lake written by a past release, and the rows that its views returned in that release."""

import json
import tarfile
from pathlib import Path

import pytest

import siftlake
from siftlake.lake.schema import FORMAT_VERSION
from tests.support.annotations import get_boxes, write_coco_file
from tests.support.basics import create_image, get_labels_by_path, write_file


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_released_lake_returns_the_same_rows_and_accepts_new_runs(lake, tmp_path, version):
    with tarfile.open(Path(__file__).parent / "released" / f"format-{version}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for view, expected in json.loads((tmp_path / "views.json").read_text()).items():
        columns = ", ".join(f'"{name}"' for name in expected[0]) if expected else "*"
        assert json.loads(siftlake.sql(lake, f"SELECT {columns} FROM {view} ORDER BY ALL").write_json()) == expected
    assert siftlake.check(lake).ok
    for model, weight_directory, classes in siftlake.sql(lake, "SELECT id, folder, classes FROM models").rows():
        if weight_directory:
            image = write_file(tmp_path / "new.png", create_image(0))
            assert siftlake.predict(lake, image, model=model, out=tmp_path / model).classes == classes
        else:
            assert siftlake.predict(lake, model=model).classes == classes
    siftlake.label(lake, write_file(tmp_path / "t.csv", "file,label\ngreen/000.png,new\n"))
    assert get_labels_by_path(lake)["green/000.png"] == "new"
    assert len(siftlake.select(lake, 1).picks) == 1
    siftlake.label(lake, write_coco_file(tmp_path / "a.json", [(0, 2, [1, 1, 5, 5])], ["green/001.png"]))
    assert get_boxes(lake)["green/001.png"] == [("dog", 1, 1, 6, 6)]
    assert siftlake.train(lake, task="classify", minutes=0, where="split <> 'val'").current
    assert json.loads((lake / "siftlake.json").read_text())["format"] == FORMAT_VERSION
