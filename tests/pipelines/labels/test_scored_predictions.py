"""Objects and rows with confidence scores are a model's output, and never become ground truth by default."""

import json
import shutil

import pytest

import siftlake
from tests.support.annotations import (
    get_boxes,
    get_class_names,
    get_object_counts,
    write_coco_file,
    write_images,
    write_voc_file,
)
from tests.support.basics import get_labels_by_path, query_rows, write_file

NAMES = ["a.png", "b.png", "c.png"]
GROUND_TRUTH = {"a.png": [("cat", 1, 1, 6, 6)], "b.png": [("cat", 2, 2, 7, 7)]}
BOX = [10, 10, 20, 20]


def write_coco(directory, *fields):
    """The objects are on a.png and c.png; b.png is listed as empty."""
    objects = [(image, 2, {"bbox": BOX} | extra) for image in (0, 2) for extra in fields]
    return write_coco_file(directory / "predictions.json", objects, NAMES, ["cat", "dog", "toaster"])


def write_yolo(directory, row):
    for name, text in {"a": row, "b": "", "c": row}.items():
        write_file(directory / f"labels/{name}.txt", text)
    return directory


def write_voc(directory, score_element):
    for name in "abc":
        path = write_voc_file(directory / f"{name}.xml", [] if name == "b" else [("dog", 10, 10, 30, 30)])
        write_file(path, path.read_text().replace("</object>", f"{score_element}</object>"))
    return directory


def write_cvat(directory, source):
    box = f'<box label="dog" source="{source}" xtl="10" ytl="10" xbr="30" ybr="30">'
    box += '<attribute name="score">0.02</attribute></box>'
    body = "".join(f'<image name="{name}.png" width="96" height="72">{box}</image>' for name in "ac")
    return write_file(directory / "cvat.xml", f"<annotations>{body}</annotations>")


def write_label_studio(directory, key, **fields):
    value = {"x": 10, "y": 10, "width": 20, "height": 20, "rectanglelabels": ["dog"]}
    entry = {"completed_by": 1, "result": [{"type": "rectanglelabels", "score": 0.02, "value": value}]} | fields
    tasks = [{"data": {"image": f"{name}.png"}, key: [entry]} for name in "ac"]
    return write_file(directory / "tasks.json", json.dumps(tasks))


PREDICTIONS = {
    "coco": lambda directory: write_coco(directory, {"score": 0.02}, {"score": 1.0}),
    "coco-attributes": lambda directory: write_coco(directory, {"attributes": {"Confidence": "87"}}),
    "yolo": lambda directory: write_yolo(directory, "1 0.5 0.5 0.2 0.2 2e-05"),
    "yolo-polygon": lambda directory: write_yolo(directory, "1 0.1 0.1 0.5 0.1 0.5 0.5 0.02"),
    "yolo-track": lambda directory: write_yolo(directory, "1 0.5 0.5 0.2 0.2 0.02 2"),
    "voc": lambda directory: write_voc(directory, "<confidence>0.02</confidence>"),
    "cvat": lambda directory: write_cvat(directory, "file"),
    "label-studio": lambda directory: write_label_studio(directory, "annotations"),
    "label-studio-predictions": lambda directory: write_label_studio(directory, "predictions"),
}
CORRECTED = {
    "cvat": lambda directory: write_cvat(directory, "semi-auto"),
    "label-studio": lambda directory: write_label_studio(directory, "annotations", lead_time=4.5, parent_prediction=1),
}


@pytest.fixture(scope="module")
def template_lake(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scored")
    write_coco_file(
        write_images(directory / "set", *NAMES) / "truth.json", [(0, 1, [1, 1, 5, 5]), (1, 1, [2, 2, 5, 5])], NAMES[:2]
    )
    siftlake.ingest(directory / "lake", directory / "set")
    return directory / "lake"


@pytest.fixture
def annotated_lake(template_lake, lake):
    """a.png and b.png have ground truth, and c.png is unlabelled."""
    return shutil.copytree(template_lake, lake)


@pytest.mark.parametrize("name", PREDICTIONS)
def test_label_writes_nothing_from_predictions(annotated_lake, tmp_path, name):
    result = siftlake.label(annotated_lake, PREDICTIONS[name](tmp_path / "out"), annotator="yolov8", review=True)
    assert (result.run, get_boxes(annotated_lake)) == (None, GROUND_TRUTH)
    assert result.annotations.suggestions == (2 if name.startswith(("cvat", "label-studio")) else 3)


@pytest.mark.parametrize("fields", [[{"score": 0.02}], [{"score": 0.02}, {}]])
def test_ingest_prefers_ground_truth_to_predictions_in_the_same_directory(lake, tmp_path, fields):
    source = write_images(tmp_path / "set", *NAMES)
    for name in NAMES:
        write_voc_file(source / name.replace("png", "xml"), [("cat", 1, 1, 6, 6)])
    write_coco(source, *fields)
    assert siftlake.ingest(lake, source).annotations.suggestions == 3
    assert (get_boxes(lake), get_class_names(lake)) == (dict.fromkeys(NAMES, GROUND_TRUTH["a.png"]), ["cat"])


@pytest.mark.parametrize("name", CORRECTED)
def test_prelabels_that_a_person_corrected_are_imported(annotated_lake, tmp_path, name):
    siftlake.label(annotated_lake, CORRECTED[name](tmp_path), annotator="ann")
    query = "SELECT label, source, count(*) FROM boxes GROUP BY ALL ORDER BY ALL"
    assert query_rows(annotated_lake, query) == [("cat", "import", 1), ("dog", "person", 2)]


@pytest.mark.parametrize(("fields", "source"), [([{"score": 1}], "import"), ([{"score": 0.4}, {}], "person")])
def test_inconclusive_scores_label_unannotated_samples_and_replace_only_their_own_file(
    annotated_lake, tmp_path, fields, source
):
    for repeat_count in (1, 2):
        siftlake.label(annotated_lake, write_coco(tmp_path, *fields * repeat_count), annotator="ann")
        assert get_boxes(annotated_lake) == GROUND_TRUTH | {
            "c.png": [("dog", 10, 10, 30, 30)] * len(fields) * repeat_count
        }
    assert query_rows(annotated_lake, "SELECT DISTINCT source FROM boxes WHERE label = 'dog'") == [(source,)]


def test_accepted_predictions_are_imported_and_their_parquet_export_replaces_nothing(
    template_lake, annotated_lake, tmp_path
):
    file = write_coco(tmp_path, {"score": 0.02})
    siftlake.label(annotated_lake, file, annotator="ann", accept_suggestions=True)
    assert get_object_counts(annotated_lake) == {"a.png": 1, "b.png": 0, "c.png": 1}
    siftlake.export(annotated_lake, tmp_path / "out", format="parquet")
    siftlake.label(other_lake := shutil.copytree(template_lake, tmp_path / "other"), tmp_path / "out")
    assert get_boxes(other_lake) == GROUND_TRUTH | {"c.png": [("dog", 10, 10, 30, 30)]}


def test_coco_results_file_is_rejected_with_a_specific_message(annotated_lake, tmp_path):
    results = write_file(
        tmp_path / "r.json", json.dumps([{"image_id": 0, "category_id": 1, "bbox": BOX, "score": 0.5}])
    )
    with pytest.raises(siftlake.SiftlakeError, match="COCO results file"):
        siftlake.label(annotated_lake, results)


@pytest.mark.parametrize(
    ("header", "cells", "column", "expected"),
    [
        ("label,confidence", ["dog,0.02", "dog,inf"], None, ["red", "red"]),
        ("label,Prob", ["dog,87%", "dog,"], None, ["red", "dog"]),
        ("label,prediction,score", ["cat,dog,0.5", "cat,dog,0.9"], "prediction", ["red", "red"]),
        ("label,prediction,score", ["cat,dog,0.5", "cat,dog,0.9"], None, ["cat", "cat"]),
        ("label,confidence,checked", ["dog,0.5,cat", "dog,0.9,cat"], "checked", ["cat", "cat"]),
        ("label,confidence,score", ["dog,5,7.5", "dog,1,0.5"], None, ["dog", "dog"]),
    ],
)
def test_table_rows_with_a_confidence_are_predictions(lake, tmp_path, header, cells, column, expected):
    paths = ["red/0.png", "red/1.png"]
    siftlake.ingest(lake, write_images(tmp_path / "set", *paths), labels="folders")
    table = write_file(
        tmp_path / "t.csv", "\n".join([f"file,{header}", *map(",".join, zip(paths, cells, strict=True))])
    )
    counts = siftlake.label(lake, table, column=column, annotator="resnet").labels
    assert (get_labels_by_path(lake), counts.suggestions) == (
        dict(zip(paths, expected, strict=True)),
        expected.count("red"),
    )
    siftlake.label(lake, table, column=column, annotator="resnet", accept_suggestions=True)
    assert "red" not in get_labels_by_path(lake).values()
