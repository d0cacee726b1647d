"""Import, storage and export of tags, alone and beside class labels."""

import json
import shutil

import pytest

import siftlake
from siftlake import SiftlakeError
from tests.support.basics import create_image, query_rows, query_value, write_file
from tests.support.tagged_lake import get_tags_by_path

TAGS = {"0.png": ["=1+1", "a, b|c"], "1.png": ["hot dog"], "2.png": []}  # 3.png is unlabelled


@pytest.fixture(scope="module")
def _template(tmp_path_factory):
    root = tmp_path_factory.mktemp("tags")
    for number in range(4):
        write_file(root / f"images/{number}.png", create_image(number))
    siftlake.ingest(root / "lake", root / "images")
    return root / "lake"


@pytest.fixture
def lake(_template, tmp_path):
    return shutil.copytree(_template, tmp_path / "lake")


def import_text(lake, text, name="tags.csv", **options):
    return siftlake.label(lake, write_file(lake.parent / name, text), **options)


def test_a_table_is_imported_once_and_never_reverts_a_correction(lake):
    table = "file,tags\n0.png,Cat|dog\n1.png,cat\n2.png,[]\n3.png,\n"
    counts = import_text(lake, table).labels
    assert (counts.added, counts.tagged, counts.without_tags, counts.blank) == (3, 2, 1, 1)
    assert get_tags_by_path(lake) == {"0.png": ["cat", "dog"], "1.png": ["cat"], "2.png": []}
    assert import_text(lake, table).run is None

    correction = siftlake.annotate(lake, "ann", tags={"0.png": ["owl"]})
    counts = import_text(lake, table.replace("3.png,", "3.png,dog")).labels
    assert (counts.tagged, counts.outranked, get_tags_by_path(lake)["0.png"]) == (1, 1, ["owl"])
    siftlake.undo(lake, correction.run)
    siftlake.classes(lake, rename="dog=cat")
    assert get_tags_by_path(lake) == {"0.png": ["cat"], "1.png": ["cat"], "2.png": [], "3.png": ["cat"]}
    with pytest.raises(SiftlakeError, match="must be a list"):
        siftlake.annotate(lake, "ann", tags={"0.png": "owl"})


def test_columns_change_only_their_own_tags(lake):
    import_text(lake, "file,a,b\n0.png,1,1\n1.png,0,0\n")
    import_text(lake, "file,b,c\n0.png,0,1\n1.png,1,1\n", "more.csv")
    assert get_tags_by_path(lake) == {"0.png": ["a", "c"], "1.png": ["b", "c"]}
    import_text(lake, "file,label\n0.png,indoor\n", "classes.csv")
    assert query_rows(lake, "SELECT task, count(*) FROM labels GROUP BY 1 ORDER BY 1") == [("classify", 1), ("tag", 4)]


@pytest.mark.parametrize(
    ("export_format", "file_name"),
    [
        ("csv", "labels.csv"),
        ("parquet", "samples.parquet"),
        ("label-studio", "tasks.json"),
        ("cvat", "annotations.xml"),
    ],
)
def test_an_export_restores_tags_and_class_labels(lake, tmp_path, export_format, file_name):
    empty_lake = shutil.copytree(lake, tmp_path / "empty")
    labels = {"0.png": "hot dog", "3.png": "indoor"}
    siftlake.annotate(lake, "ann", tags=TAGS, labels=labels)
    task = "tag" if export_format == "cvat" else None
    siftlake.export(lake, tmp_path / "out", format=export_format, task=task)
    siftlake.label(empty_lake, tmp_path / "out" / file_name)
    assert get_tags_by_path(empty_lake) == TAGS
    query = "SELECT path, label FROM labels JOIN samples ON id = sample_id WHERE task = 'classify'"
    assert dict(query_rows(empty_lake, query)) == ({} if task else labels)


def test_other_targets_and_formats(lake, tmp_path):
    siftlake.annotate(lake, "ann", tags=TAGS)
    dataset = siftlake.torch_dataset(lake)
    assert (dataset.task, dataset.classes) == ("tag", ["=1+1", "a, b|c", "hot dog"])
    assert [dataset[index][1].tolist() for index in range(len(dataset))] == [[1, 1, 0], [0, 0, 1], [0, 0, 0]]
    with pytest.raises(SiftlakeError, match="Use one of 'csv'"):
        siftlake.export(lake, tmp_path / "out", format="folders")
    assert query_value(lake, "SELECT count(*) FROM boxes") == 0


def test_labelling_tools_give_tags_if_any_image_has_several_or_the_tags_are_known(lake):
    def build_task(name, choices):
        result = [{"type": "choices", "from_name": "choice", "value": {"choices": choices}}] if choices else []
        return {"data": {"image": name}, "annotations": [{"completed_by": 1, "result": result}] * (choices is not None)}

    choices = {"0.png": ["a", "b"], "1.png": ["a"], "2.png": [], "3.png": None}
    import_text(lake, json.dumps([build_task(*entry) for entry in choices.items()]), "project.json")
    assert get_tags_by_path(lake) == {"0.png": ["a", "b"], "1.png": ["a"], "2.png": []}

    images = '<image name="3.png"><tag label="b"/></image><image name="1.png"/>'
    import_text(lake, f"<annotations>{images}</annotations>", "batch.xml")
    assert get_tags_by_path(lake) == {"0.png": ["a", "b"], "1.png": ["a"], "2.png": [], "3.png": ["b"]}
    images = '<image name="3.png"><tag label="x"/><tag label="y"/></image><image name="1.png"><tag label="x"/></image>'
    result = import_text(lake, f"<annotations>{images}</annotations>", "classes.xml", task="classify")
    assert (result.labels.added, result.labels.tagged, len(result.annotations.problems)) == (1, 0, 1)
