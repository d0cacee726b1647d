"""Embedding, searching and projecting boxes, outlines and mask regions."""

import json
import shutil

import numpy as np
import polars as pl
import pytest
from PIL import Image

import siftlake
from siftlake.lake.runs import read_runs
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.store import Lake
from siftlake.pipelines.datasets.feature_maps import FeatureMapsUnavailableError, iterate_feature_maps
from siftlake.pipelines.datasets.object_map import load_object_map
from tests.support.basics import query_rows, query_value, write_file
from tests.support.text_model import save_text_model

COLOURS = {"red": (230, 20, 20), "green": (20, 230, 20), "blue": (20, 20, 230)}
CORNERS = [(0, 0, 64, 64), (64, 32, 128, 96), (20, 76, 28, 84)]  # the last is smaller than a cell of `tiny_vit`
IMAGE_COUNT = 6


def get_boxes(index):
    labels = np.roll(list(COLOURS), index).tolist()
    return [
        dict(zip(("label", "x1", "y1", "x2", "y2"), (label, *corners), strict=True))
        for label, corners in zip(labels, CORNERS, strict=True)
    ]


def write_scenes(directory):
    for index in range(IMAGE_COUNT + 1):
        pixels = np.random.default_rng(index).integers(110, 130, (96, 128, 3), dtype=np.uint8)
        for box in get_boxes(index):
            pixels[box["y1"] : box["y2"], box["x1"] : box["x2"]] = COLOURS[box["label"]]
        write_file(directory / f"{index}.png", Image.fromarray(pixels))
    return directory


def load_vectors(lake, view="object_embeddings", key="object_id"):
    return dict(query_rows(lake, f"SELECT {key}, vector FROM {view}"))


def open_snapshot(lake):
    lake = Lake.open(lake)
    return Snapshot(lake, read_runs(lake), "scenes")


@pytest.fixture(scope="module")
def templates(tmp_path_factory, tiny_vit):
    """A lake with boxes in all but one image, before and after `embed`, and the result of `embed`."""
    root = tmp_path_factory.mktemp("objects")
    siftlake.ingest(root / "annotated", write_scenes(root / "scenes"))
    siftlake.annotate(
        root / "annotated", "ada", boxes={f"{index}.png": get_boxes(index) for index in range(IMAGE_COUNT)}
    )
    shutil.copytree(root / "annotated", root / "embedded")
    return root, siftlake.embed(root / "embedded", encoder=tiny_vit)


@pytest.fixture
def annotated_lake(templates, lake):
    return shutil.copytree(templates[0] / "annotated", lake)


@pytest.fixture
def embedded_lake(templates, tmp_path):
    return shutil.copytree(templates[0] / "embedded", tmp_path / "embedded")


def test_every_box_gets_a_unit_vector_and_only_small_ones_a_crop(templates, embedded_lake):
    result = templates[1]
    assert (result.embedded, result.objects_embedded, result.objects_cropped) == (7, 18, 6)
    assert result.objects_without_vector == 0
    rows = siftlake.sql(embedded_lake, "FROM object_embeddings JOIN boxes USING (object_id, sample_id)")
    np.testing.assert_allclose(np.linalg.norm(rows["vector"].to_list(), axis=1), np.ones(18), atol=1e-5)
    assert set(rows["encoder"]) == {result.encoder}
    assert len(list((embedded_lake / "cache" / "feature-maps").rglob("*.npz"))) == IMAGE_COUNT


def test_embeddings_do_not_depend_on_the_order_of_the_passes(annotated_lake, embedded_lake, tiny_vit):
    assert siftlake.embed(annotated_lake, encoder=tiny_vit, objects=False).objects_embedded == 0
    assert not (annotated_lake / "cache" / "feature-maps").exists()
    partial = siftlake.embed(annotated_lake, where="path = '0.png'")
    assert (partial.embedded, partial.objects_embedded, partial.objects_without_vector) == (0, 3, 15)
    assert siftlake.embed(annotated_lake).objects_embedded == 15
    for view, key in (("embeddings", "sample_id"), ("object_embeddings", "object_id")):
        assert load_vectors(annotated_lake, view, key) == load_vectors(embedded_lake, view, key)


def test_second_run_embeds_only_changed_objects_from_the_cached_feature_map(tmp_path, lake, tiny_vit):
    siftlake.ingest(lake, write_scenes(tmp_path / "scenes"))
    siftlake.annotate(lake, "ada", boxes={"0.png": get_boxes(0)})
    siftlake.embed(lake, encoder=tiny_vit)
    assert siftlake.embed(lake).run is None
    before = load_vectors(lake)
    boxes = get_boxes(0)
    boxes[0]["label"], boxes[1]["x1"] = "blue", 60
    siftlake.annotate(lake, "ada", boxes={"0.png": boxes})
    (tmp_path / "scenes" / "0.png").unlink()  # so a forward pass would fail
    result = siftlake.embed(lake)
    after = load_vectors(lake)
    assert (result.objects_embedded, result.skipped, len(after)) == (1, {}, 3)
    assert sum(before.get(object_id) == vector for object_id, vector in after.items()) == 2

    siftlake.undo(lake, result.run)
    for path in (lake / "cache" / "feature-maps").rglob("*.npz"):
        path.write_bytes(path.read_bytes()[:200])
    result = siftlake.embed(lake)
    assert (result.objects_embedded, result.objects_without_vector, len(result.skipped)) == (0, 1, 1)


def test_outlines_and_mask_regions_pool_only_their_own_pixels(embedded_lake):
    values = np.zeros((96, 128), np.uint8)
    values[:64, :64], values[32:, 64:], values[90:92, :2], values[:8, 100:] = 1, 2, 1, 3
    outline = json.dumps([[0, 0, 64, 0, 64, 64, 0, 64], [127, 95, 128, 95, 128, 96]])
    shapes = [{"label": "red", "x1": 0, "y1": 0, "x2": 128, "y2": 96, "outline": outline}]
    class_names = ["background", "red", "green", "void"]
    siftlake.annotate(
        embedded_lake, "ada", boxes={"0.png": shapes}, masks={"0.png": (values, class_names)}, label_set="parts"
    )
    assert siftlake.embed(embedded_lake).objects_embedded == 3
    query = """
        WITH embedded AS (FROM all_objects JOIN object_embeddings USING (object_id, sample_id))
        SELECT a.task, a.label, a.x2, round(cosine(a.vector, b.vector), 3) FROM embedded a
        JOIN embedded b USING (sample_id, label) WHERE (a.label_set, b.label_set) = ('parts', 'default') ORDER BY ALL"""
    expected = [("detect", "red", 128, 1), ("segment", "green", 128, 1), ("segment", "red", 64, 1)]
    assert query_rows(embedded_lake, query) == expected

    query = "SELECT label, object_id FROM all_objects WHERE task = 'segment'"
    before = dict(query_rows(embedded_lake, query))
    values[90:, 120:] = 0
    siftlake.annotate(embedded_lake, "ada", masks={"0.png": (values, class_names)}, label_set="parts")
    assert siftlake.embed(embedded_lake).objects_embedded == 1
    after = dict(query_rows(embedded_lake, query))
    assert (after["red"] == before["red"], after["green"] == before["green"]) == (True, False)


def test_search_finds_objects_of_the_same_class(embedded_lake, tmp_path):
    object_id = query_value(embedded_lake, "SELECT min(object_id) FROM boxes WHERE label = 'red' AND x1 = 0")
    result = siftlake.search(embedded_lake, object_id, objects=True, n=100)
    assert (len(result.matches), result.not_searched) == (17, 0)
    assert [match.label for match in result.matches[:5]] == ["red"] * 5
    assert {match.box for match in result.matches} == set(CORNERS)
    query = f"SELECT object_id, sample_id, rank FROM object_neighbours('{object_id}', 100) ORDER BY rank"
    assert query_rows(embedded_lake, query) == [(m.object_id, m.sample_id, m.rank) for m in result.matches]

    vector = load_vectors(embedded_lake)[object_id]
    assert siftlake.search(embedded_lake, vector, objects=True, n=1).matches[0].similarity == pytest.approx(1)
    crop = write_file(tmp_path / "crop.png", Image.new("RGB", (30, 20), COLOURS["blue"]))
    matches = siftlake.search(embedded_lake, crop, objects=True, where="path = '4.png'").matches
    assert [(match.path, match.label == "blue") for match in matches] == [("4.png", True), *[("4.png", False)] * 2]

    siftlake.annotate(embedded_lake, "ada", boxes={"1.png": [], "6.png": get_boxes(6)})
    result = siftlake.search(embedded_lake, crop, objects=True, n=100)
    assert (len(result.matches), result.not_searched) == (15, 3)


def test_search_explains_a_query_of_the_wrong_kind(embedded_lake):
    object_id, sample_id = query_rows(embedded_lake, "SELECT object_id, sample_id FROM boxes")[0]
    for query, objects, message in [
        (object_id, False, "Pass --objects"),
        (sample_id, True, "is a sample's id"),
        ("missing.png", True, "No object with the id 'missing.png'"),
        ([1.0, 2.0], True, "has 2 dimensions"),
    ]:
        with pytest.raises(siftlake.SiftlakeError, match=message):
            siftlake.search(embedded_lake, query, objects=objects)
    with pytest.raises(siftlake.SiftlakeError, match="at least 1"):
        siftlake.sql(embedded_lake, f"FROM object_neighbours('{object_id}', 0)")


def test_text_search_embeds_each_crop_once(annotated_lake, tmp_path):
    save_text_model(tmp_path / "siglip", ["red"])
    options = {"text": "red", "text_model": str(tmp_path / "siglip"), "objects": True, "n": 100}
    result = siftlake.search(annotated_lake, **options)
    assert len({match.object_id for match in result.matches}) == 18
    assert siftlake.search(annotated_lake, **options) == result
    assert query_value(annotated_lake, "SELECT count(*) FROM runs WHERE verb = 'search'") == 1


def test_encoder_without_feature_maps_embeds_a_crop_of_each_object(annotated_lake):
    result = siftlake.embed(annotated_lake, encoder=lambda images: [np.mean(image, (0, 1)) for image in images])
    assert (result.objects_embedded, result.objects_cropped) == (18, 18)
    rows = query_rows(annotated_lake, "SELECT label, vector FROM object_embeddings JOIN boxes USING (object_id)")
    assert all(list(COLOURS)[np.argmax(vector)] == label for label, vector in rows)
    with pytest.raises(FeatureMapsUnavailableError):
        next(iterate_feature_maps(open_snapshot(annotated_lake), siftlake.sql(annotated_lake, "FROM samples"), {}))


def test_imported_embeddings_report_that_objects_have_none(annotated_lake, tmp_path):
    np.savez(tmp_path / "own.npz", names=[f"{index}.png" for index in range(7)], vectors=np.eye(7))
    assert siftlake.embed(annotated_lake, encoder=tmp_path / "own.npz").objects_without_vector == 18
    with pytest.raises(siftlake.SiftlakeError, match="None of these objects has a vector"):
        siftlake.search(annotated_lake, np.ones(7), objects=True)


def test_map_keeps_its_points_when_an_object_is_added(embedded_lake):
    before = load_object_map(open_snapshot(embedded_lake))
    siftlake.annotate(embedded_lake, "ada", boxes={"6.png": get_boxes(6)[:1]})
    siftlake.embed(embedded_lake)
    after = load_object_map(open_snapshot(embedded_lake))
    assert (len(before), len(after), len(after.join(before, on=["id", "x", "y"]))) == (18, 19, 18)
    assert after.select(pl.all_horizontal(pl.col("x", "y").is_between(0, 1)).all()).item()
