"""Imported boxes score as in pycocotools, are never labels, and are stored whole or not at all."""

import json

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

import siftlake
from siftlake import SiftlakeError
from siftlake.cli.app import app
from siftlake.dashboards.services.cached_reader import CachedReader
from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.dashboards.services.labelling_queue import list_unpredicted_ids, load_predicted_boxes
from siftlake.lake.store import Lake
from tests.support.annotations import get_boxes, write_coco_file, write_images
from tests.support.basics import query_rows, query_value, read_all_files, write_file
from tests.support.coco_results import CATEGORIES, HEIGHT, IMAGE_COUNT, WIDTH, create_results, run_pycocotools

BOX = {"image_id": 100, "category_id": 7, "bbox": [1, 2, 30, 40], "score": 0.9}


def assert_equals_pycocotools(score, truth, results, iou_type="bbox"):
    assert score.samples == IMAGE_COUNT
    expected = run_pycocotools(truth, results, iou_type).stats[:2]
    assert [score.map50_95, score.map50] == pytest.approx(expected, abs=1e-9)
    assert 0.05 < score.map50 < 0.95


def list_corner_rows(truth, results):
    """Return (file name, x1, y1, x2, y2, score, class index) for each of `results`."""
    names = {image["id"]: image["file_name"] for image in truth["images"]}
    return [
        (
            names[entry["image_id"]],
            x,
            y,
            x + width,
            y + height,
            entry["score"],
            [*CATEGORIES].index(entry["category_id"]),
        )
        for entry in results
        for x, y, width, height in [entry["bbox"]]
    ]


def write_yolo_directory(directory, rows):
    for name, x1, y1, x2, y2, score, class_index in rows:
        numbers = (x1 + x2) / 2 / WIDTH, (y1 + y2) / 2 / HEIGHT, (x2 - x1) / WIDTH, (y2 - y1) / HEIGHT, score
        path = directory / "labels" / name.replace(".png", ".txt")
        earlier_lines = path.read_text() if path.exists() else ""
        write_file(path, f"{earlier_lines}{class_index} {' '.join(map(str, numbers))}\n")
    return directory


def test_coco_results_score_as_in_pycocotools_and_are_not_labels(coco_lake, coco_truth, tmp_path):
    results = create_results(coco_truth, 1)
    path = write_file(tmp_path / "results.json", json.dumps(results))
    boxes = get_boxes(coco_lake)
    imported = siftlake.import_predictions(coco_lake, path, model="detr")
    assert (imported.images, imported.boxes, imported.current_model) == (IMAGE_COUNT, len(results), "detr")
    assert imported.implied_empty == IMAGE_COUNT - len({entry["image_id"] for entry in results}) > 0
    assert_equals_pycocotools(siftlake.evaluate(coco_lake).score, coco_truth, results)
    assert get_boxes(coco_lake) == boxes
    assert query_value(coco_lake, "SELECT count(label) FROM predictions") == sum(e["score"] >= 0.5 for e in results)
    assert siftlake.import_predictions(coco_lake, path, model="detr").run is None
    for command in (siftlake.predict, lambda lake: siftlake.export(lake, tmp_path / "onnx", format="onnx")):
        with pytest.raises(SiftlakeError, match="detr is imported"):
            command(coco_lake)
    assert siftlake.check(coco_lake).ok
    siftlake.undo(coco_lake, imported.run)
    assert query_rows(coco_lake, "FROM models") == query_rows(coco_lake, "FROM matches") == []


def test_mask_results_score_as_in_pycocotools(coco_lake, coco_truth):
    results = create_results(coco_truth, 2, with_masks=True)
    siftlake.import_predictions(coco_lake, results, model="mask r-cnn")
    evaluation = siftlake.evaluate(coco_lake, model="mask r-cnn")
    assert_equals_pycocotools(evaluation.mask_score, coco_truth, results, "segm")
    assert_equals_pycocotools(evaluation.score, coco_truth, results)
    assert query_value(coco_lake, "SELECT count(outline) FROM predicted_boxes") == len(results)
    siftlake.import_predictions(coco_lake, results, model="segmenter", task="instance")
    evaluation = siftlake.evaluate(coco_lake, task="instance")
    assert_equals_pycocotools(evaluation.score, coco_truth, results, "segm")
    assert evaluation.score.box_map50 == pytest.approx(run_pycocotools(coco_truth, results).stats[1])
    metrics = siftlake.evaluate(coco_lake, model=["mask r-cnn", "segmenter"]).comparison.metrics
    assert [(metric.name, metric.difference) for metric in metrics[::2]] == [("mAP at 0.5", 0), ("mask mAP at 0.5", 0)]
    with pytest.raises(SiftlakeError, match="have no outlines"):
        siftlake.import_predictions(coco_lake, [BOX], model="detector", task="instance")


@pytest.mark.parametrize("kind", ["yolo", "frame", "arrays"])
def test_every_kind_of_source_gives_the_same_score(coco_lake, coco_truth, tmp_path, kind):
    results = create_results(coco_truth, 3)
    rows = list_corner_rows(coco_truth, results)
    if kind == "yolo":
        source = write_yolo_directory(tmp_path / "predict", rows)
    elif kind == "frame":
        source = pl.DataFrame(rows, ["image", "xmin", "ymin", "xmax", "ymax", "confidence", "class"], orient="row")
    else:
        names = [image["file_name"] for image in coco_truth["images"]]
        source = {name: np.array([row[1:] for row in rows if row[0] == name]) for name in names}
    siftlake.import_predictions(coco_lake, source, model="m")
    assert_equals_pycocotools(siftlake.evaluate(coco_lake).score, coco_truth, results)


def test_the_cli_lists_unmatched_images_and_classes(coco_lake, tmp_path):
    results = [BOX, BOX | {"image_id": 5}, BOX | {"category_id": 99}, BOX | {"category_id": 99}]
    path = write_file(tmp_path / "results.json", json.dumps(results))
    arguments = ["import-predictions", str(path), "--model", "m", "--lake", str(coco_lake)]
    output = CliRunner().invoke(app, arguments, catch_exceptions=False).output
    assert "Images that were not matched: 1\n    5: is no sample's COCO image id" in output
    assert "left out: 1. Pass --classes.\n    99: 2 predictions" in output

    named = {
        "photo_00.png": {"boxes": [[1, 2, 30, 40]] * 2, "scores": [0.9, 0.8], "labels": ["Cat", "fox"]},
        "x.png": [],
    }
    result = siftlake.import_predictions(coco_lake, named, model="named")
    assert (result.classes, result.unmatched_classes) == (["cat", "fox"], {"fox": 1})
    assert [(image.name, image.reason) for image in result.unmatched_images] == [("x.png", "matches no sample")]
    assert siftlake.evaluate(coco_lake, model="named", split="all").unpredicted == IMAGE_COUNT - 1
    siftlake.classes(coco_lake, rename=["fox=dog"])
    assert query_rows(coco_lake, "SELECT label FROM predictions ORDER BY 1") == [("cat",), ("dog",)]


def test_the_editor_starts_from_confident_boxes_inside_the_image(lake, tmp_path):
    siftlake.ingest(lake, write_images(tmp_path / "images", "a.png"))
    rows = [[-5, 2, 30, 400, 0.9, 1], [4, 4, 4, 9, 0.8, 0], [1, 1, 9, 9, 0.2, 0]]
    siftlake.import_predictions(lake, {"a.png": rows}, model="m", classes="cat,dog")
    reader = CachedReader(Lake.open(lake))
    reader.refresh()
    view, samples = DatasetView(reader, "images", "default"), siftlake.sql(lake, "SELECT id FROM samples")
    assert list(load_predicted_boxes(view, samples).values()) == [
        [{"label": "dog", "x1": 0, "y1": 2, "x2": 30, "y2": 72, "outline": None}]
    ]
    assert list_unpredicted_ids(view, samples, "detect") == []


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", json.dumps([BOX, BOX])[:-9], "cannot be read as COCO results"),
        ("a.json", json.dumps([BOX, BOX | {"bbox": [1, 2, "x", 4]}]), "not numbers"),
        ("a.json", json.dumps([BOX, BOX | {"bbox": [9, 9, -4, 4]}]), "inverted"),
        ("a.json", json.dumps([BOX, BOX | {"score": float("nan")}]), "no confidence"),
        ("a.json", json.dumps([BOX, BOX, BOX | {"score": 7}]), "confidence 7"),
        ("a.json", json.dumps([BOX | {"segmentation": {"size": [HEIGHT, WIDTH], "counts": [5]}}]), "RLE"),
        ("a.json", json.dumps([BOX, {"score": 1}]), "entry 2"),
        ("a.json", json.dumps([BOX | {"image_id": 5}]), "refer to no sample"),
        ("yolo/photo_00.txt", "0 .5 .5 .2 .2 .9\n1 .5 .5", "photo_00.txt"),
        ("yolo/photo_00.txt", "0 .5 .5 .2 .2\n", "no confidences"),
    ],
)
def test_a_damaged_source_stores_nothing(coco_directory, tmp_path, name, content, message):
    lake = coco_directory / "lake"
    files = read_all_files(lake)
    write_file(tmp_path / name, content)
    with pytest.raises(SiftlakeError, match=message):
        siftlake.import_predictions(lake, tmp_path / name.partition("/")[0], model="m")
    assert read_all_files(lake) == files


def test_a_further_part_adds_samples_and_a_new_version_replaces_them(coco_lake):
    def import_boxes(*image_ids, **options):
        return siftlake.import_predictions(
            coco_lake, [BOX | {"image_id": id_} for id_ in image_ids], model="m", **options
        )

    def count_boxes():
        return query_value(coco_lake, "SELECT count(label) FROM predictions")

    import_boxes(100, 103)
    import_boxes(106)
    assert count_boxes() == 3
    new_version = import_boxes(100)
    assert count_boxes() == 1
    siftlake.undo(coco_lake, new_version.run)
    assert count_boxes() == 3
    import_boxes(106, threshold=0.95)
    assert (count_boxes(), query_value(coco_lake, "SELECT count(*) FROM models")) == (0, 1)
    with pytest.raises(SiftlakeError, match="already a detect model"):
        siftlake.import_predictions(coco_lake, {"photo_00.png": [0.3, 0.7]}, model="m")


def test_ids_that_could_mean_two_things_are_refused(lake, tmp_path):
    root = write_images(tmp_path / "set", "train/a.png", "train/b.png", "test/c.png", "test/d.png")
    for split, names in (("train", ("a.png", "b.png")), ("test", ("c.png", "d.png"))):
        write_coco_file(root / split / "_annotations.coco.json", [(0, 1, [1, 1, 9, 9])], names, ("cat", "dog", "fox"))
    siftlake.ingest(lake, root)
    results = json.dumps([BOX | {"image_id": 0, "category_id": 1}])
    path = write_file(tmp_path / "results.json", results)
    with pytest.raises(SiftlakeError, match="different samples"):
        siftlake.import_predictions(lake, path, model="m")
    with pytest.raises(SiftlakeError, match="from 0 or from 1"):
        siftlake.import_predictions(lake, {"a.png": [[1, 1, 9, 9, 0.9, 1]]}, model="m")

    siftlake.import_predictions(lake, path, model="file", annotations=root / "test/_annotations.coco.json")
    siftlake.import_predictions(lake, path, model="where", where="split = 'test'")
    siftlake.import_predictions(lake, write_file(tmp_path / "test_results.json", results), model="name")
    query = "SELECT path, label, count(*) FROM all_predictions JOIN samples ON id = sample_id GROUP BY ALL ORDER BY 1"
    assert query_rows(lake, query) == [("test/c.png", "cat", 3), ("test/d.png", None, 3)]
