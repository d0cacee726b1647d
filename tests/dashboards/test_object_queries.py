"""Explore's objects, a model's error columns, and the writes to single objects, without a browser."""

import shutil
from uuid import uuid4

import numpy as np
import polars as pl
import pytest

import siftlake
from siftlake import SiftlakeError
from siftlake.dashboards.explore_routes import ResultRequest, load_result
from siftlake.dashboards.routes import open_current_view
from siftlake.dashboards.services.cached_reader import CachedReader
from siftlake.dashboards.services.column_filters import ColumnFilter
from siftlake.dashboards.services.crops import CropRequest, encode_crop
from siftlake.dashboards.services.issue_review import load_review_page
from siftlake.dashboards.services.model_predictions import ModelChoice
from siftlake.dashboards.services.sample_query import SampleQuery, run_query
from siftlake.dashboards.services.search import search_by_image
from siftlake.dashboards.writes.log import apply_write
from siftlake.dashboards.writes.schema import WriteRequest
from siftlake.lake.store import Lake
from siftlake.media.image import decode_image
from tests.support.annotations import create_striped_mask
from tests.support.basics import create_image, encode_image
from tests.support.detection_lake import (
    DATASET,
    PREDICTIONS,
    add_box_issues,
    add_detection_dataset,
    query_boxes,
    write_predictions,
)

FIRST, SECOND = ModelChoice("first", 0.5), ModelChoice("second", 0.5)


@pytest.fixture(scope="module")
def template_lake(tmp_path_factory, tiny_cnn):
    root = tmp_path_factory.mktemp("detection")
    add_detection_dataset(root / "lake", root, tiny_cnn)
    for model in PREDICTIONS:
        siftlake.import_predictions(root / "lake", write_predictions(root, model), model=model)
    add_box_issues(root / "lake")
    return root / "lake"


@pytest.fixture(scope="module")
def view(template_lake):
    return open_view(template_lake)


@pytest.fixture
def writable_lake(template_lake, lake):
    return shutil.copytree(template_lake, lake)


def open_view(lake):
    return open_current_view(CachedReader(Lake.open(lake)), DATASET, "default")


def query_columns(view, columns, **fields):
    result = run_query(view, SampleQuery(**fields))
    return result.ids.to_frame("id").join(result.table, on="id", maintain_order="left").select(columns).rows()


def submit_write(view, action, annotator="ann", request_id=None, **fields):
    scope = {"dataset": DATASET, "label_set": "default", "annotator": annotator, "version": view.version}
    return apply_write(
        view.reader, WriteRequest(request_id=request_id or str(uuid4()), action=action, **scope, **fields)
    )


def test_objects_have_their_own_columns_and_those_of_their_sample(view):
    def query_objects(**fields):
        return query_columns(view, ["path", "label"], unit="object", **fields)

    assert len(query_objects()) == 12
    assert query_objects(where="path = '1.png' AND box_width > 35 AND dataset = 'objects'") == [("1.png", "dog")]
    assert query_objects(filters={"issues": ColumnFilter(values=["wrong_class"])}) == [("0.png", "dog")]
    sample_ids = view.load_table()["id"]
    assert query_objects(subset=f"{sample_ids[2]},{sample_ids[1]}", where="label = 'cat'") == [
        ("2.png", "cat"),
        ("1.png", "cat"),
    ]
    (dog_id,) = query_columns(view, "id", unit="object", where="label = 'dog' AND path = '3.png'")[0]
    nearest = query_objects(similar_to=dog_id)
    assert nearest[0] == ("3.png", "dog")
    assert [label for _, label in nearest] == ["dog"] * 6 + ["cat"] * 6


def test_error_columns_follow_the_threshold_and_are_null_without_ground_truth(view):
    def count_errors(threshold):
        return query_columns(view, ["false_positives", "misses"], models=[ModelChoice("first", threshold)], sort="path")

    assert count_errors(0.5) == [(1, 1), *[(0, 0)] * 5, (None, None)]
    assert count_errors(0.65) == [(1, 1), *[(0, 1)] * 5, (None, None)]
    assert count_errors(0.95) == [*[(0, 2)] * 6, (None, None)]
    changes = query_columns(view, ["path", "error_change"], models=[FIRST, SECOND], sort="error_change")
    assert changes[:2] == [("0.png", -1), ("1.png", 1)]
    assert query_columns(view, "errors", models=[FIRST]) == [(2,), *[(0,)] * 5, (None,)]
    with pytest.raises(SiftlakeError, match="no model 'absent'"):
        run_query(view, SampleQuery(models=[ModelChoice("absent")]))


def test_objects_have_the_outcome_of_each_model_and_false_positives_are_rows(view):
    columns = ["label", "prediction", "outcome", "outcome_b"]
    assert query_columns(view, columns, unit="object", models=[FIRST, SECOND], where="path = '0.png'") == [
        ("cat", "cat", "true_positive", "false_negative"),
        ("dog", None, "false_negative", "true_positive"),
        ("dog", "dog", "false_positive", None),
    ]


def test_a_segmenter_s_error_is_the_percentage_of_wrong_pixels_that_are_not_void(writable_lake):
    masks = {"0.png": (create_striped_mask(0, 1, 2), ["void", "sky", "road"])}
    siftlake.annotate(writable_lake, "ann", masks=masks)
    predictions = {"0.png": create_striped_mask(0, 0, 1, 0, 0, 0)}
    siftlake.import_predictions(writable_lake, predictions, model="segmenter", classes=["road", "sky"])
    assert query_columns(open_view(writable_lake), "errors", models=[ModelChoice("segmenter")])[:2] == [(25,), (None,)]


@pytest.mark.parametrize(
    ("task", "annotations", "expected_errors"),
    [
        ("classify", {"labels": {"0.png": "day", "1.png": "night"}}, [1, 0]),
        ("tag", {"tags": {"0.png": [], "1.png": ["night"]}}, [2, 1]),
    ],
)
def test_image_level_predictions_have_errors_and_overlays(writable_lake, task, annotations, expected_errors):
    siftlake.annotate(writable_lake, "ann", **annotations)
    predictions = {name: np.array([0.9, 0.1]) for name in ("0.png", "1.png")}
    siftlake.import_predictions(writable_lake, predictions, model="scenes", classes=["day", "night"], task=task)
    view, models = open_view(writable_lake), [ModelChoice("scenes")]
    rows = query_columns(view, ["path", "errors"], models=models)[:2]
    assert rows == list(zip(("1.png", "0.png"), expected_errors, strict=True))
    previews = load_result(view, ResultRequest(SampleQuery(models=models)))["previews"]
    assert [entry["label"] for entry in previews[0]["overlays"][0]["labels"]] == ["day"]
    assert previews[2]["overlays"] == [None]


def test_an_uploaded_crop_finds_its_object(view):
    upload = encode_image(create_image(103, "blue", (40, 36)))
    nearest_id = search_by_image(view, upload, objects=True)["id"][0]
    assert query_columns(view, "label", unit="object", subset=nearest_id) == [("dog",)]


def test_a_crop_has_the_requested_pixels(view):
    content_hash = view.load_table()["content_hash"][0]
    jpeg, is_from_original = encode_crop(view.reader, CropRequest(content_hash, 50 / 96, 30 / 72, 90 / 96, 66 / 72))
    rgb = decode_image(jpeg).rgb
    assert (is_from_original, rgb.shape) == (True, (36, 40, 3))
    assert (np.argmax(rgb, axis=2) == 2).all()
    with pytest.raises(KeyError):
        encode_crop(view.reader, CropRequest("absent", 0, 0, 1, 1))


def test_relabelling_changes_exactly_the_requested_objects_once(writable_lake):
    view = open_view(writable_lake)
    ids = {
        (path, label): object_id
        for object_id, path, label in query_columns(view, ["id", "path", "label"], unit="object")
    }
    submit_write(view, "remove_objects", "bob", objects=[ids["3.png", "cat"]])
    requested = [ids["1.png", "dog"], ids["2.png", "cat"], "absent", ids["3.png", "dog"]]
    result = submit_write(view, "relabel_objects", request_id=str(writable_lake), objects=requested, label=" Cat")
    assert (result.changed, result.unchanged, result.conflicts) == (requested[:1], requested[1:3], requested[3:])
    assert result.summary == "Labelled 1 object in 1 image cat."
    assert "changed by bob" in result.message
    assert (
        submit_write(view, "relabel_objects", request_id=str(writable_lake), objects=requested, label="cat") == result
    )
    assert query_boxes(writable_lake, "1.png") == [("cat", 4, 4, 34, 34), ("cat", 50, 30, 90, 66)]
    assert query_boxes(writable_lake, "3.png") == [("dog", 50, 30, 90, 66)]
    submit_write(view, "undo", run=result.run)
    assert query_boxes(writable_lake, "1.png") == [("cat", 4, 4, 34, 34), ("dog", 50, 30, 90, 66)]


def test_an_issue_is_accepted_only_while_it_is_open_and_as_it_was_shown(writable_lake):
    view = open_view(writable_lake)
    (item,) = load_review_page(view, "wrong_class", 12)["items"]
    assert pl.DataFrame(item["related"]).select("label").unique().rows() == [("dog",)]
    fields = {"kind": "wrong_class", "issues": item["issues"]}
    add_box_issues(writable_lake)
    assert "later audit" in submit_write(view, "accept", **fields).message
    view = open_view(writable_lake)
    assert submit_write(view, "accept", **fields).summary == "Relabelled a dog box in 0.png as cat."
    assert "no longer open" in submit_write(view, "dismiss", "bob", **fields).message
    assert load_review_page(open_view(writable_lake), "", 12)["counts"] == {"missing_box": 2, "misplaced_box": 1}
