import json
import shutil

import pytest

import siftlake
from tests.support.coco_results import write_ground_truth


@pytest.fixture(scope="session")
def coco_directory(tmp_path_factory):
    """A directory with `images`, `truth.json`, and a `lake` of both that has no splits."""
    directory = tmp_path_factory.mktemp("coco")
    write_ground_truth(directory)
    siftlake.ingest(directory / "lake", directory / "images")
    siftlake.label(directory / "lake", directory / "truth.json")
    return directory


@pytest.fixture
def coco_truth(coco_directory):
    return json.loads((coco_directory / "truth.json").read_text())


@pytest.fixture
def coco_lake(coco_directory, lake):
    return shutil.copytree(coco_directory / "lake", lake)
