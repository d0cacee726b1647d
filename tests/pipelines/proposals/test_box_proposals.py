import json
import shutil

import numpy as np
import pytest

import siftlake
from siftlake.formats.annotations import geometry
from siftlake.lake.store import Lake
from siftlake.pipelines.proposals.outline_tracing import trace_outline
from tests.support.basics import query_rows, query_value, write_file
from tests.support.moving_scenes import create_boxes, get_corners, write_frames
from tests.support.sam_models import save_tiny_sam

TRIANGLE = "[[120,60,144,60,144,84]]"
OBJECTS_QUERY = "SELECT object_id, label, x1, y1, x2, y2, attributes FROM boxes ORDER BY 1"
SOURCES_QUERY = (
    "SELECT source, count(outline) FROM boxes JOIN samples ON id = sample_id WHERE path = '0.png' GROUP BY 1"
)


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """In the first of three images, a reviewer has drawn a box with attributes, and a polygon."""
    root = tmp_path_factory.mktemp("boxes")
    siftlake.ingest(root / "lake", write_frames(root / "images", range(3)))
    box, polygon = create_boxes(get_corners(0))
    boxes = [box | {"x1": 9.75, "attributes": '{"colour":"red"}'}, polygon | {"outline": TRIANGLE}]
    review = siftlake.annotate(root / "lake", annotator="ann", boxes={"0.png": boxes}, review=True)
    checkpoint = save_tiny_sam(root / "sam")
    siftlake.propose(root / "lake", source="boxes", checkpoint=checkpoint)
    return root / "lake", checkpoint, review.run


def test_accepting_adds_only_outlines_and_the_next_run_does_only_new_images(template, lake):
    shutil.copytree(template[0], lake)
    objects = query_rows(lake, OBJECTS_QUERY)
    assert query_rows(lake, SOURCES_QUERY) == [("review", 1)]
    siftlake.accept(lake, source="boxes")
    assert (query_rows(lake, SOURCES_QUERY), query_rows(lake, OBJECTS_QUERY)) == ([("model", 2)], objects)
    outline, triangle = siftlake.sql(lake, "SELECT outline FROM boxes ORDER BY x1")["outline"]
    assert triangle == TRIANGLE
    x1, y1, x2, y2 = geometry.compute_bounds(json.loads(outline))
    assert 9.75 <= x1 < x2 <= 34
    assert 10 <= y1 < y2 <= 34

    siftlake.annotate(lake, annotator="ann", boxes={"1.png": create_boxes(get_corners(1)), "2.png": []})
    job = f'[[step]]\nverb = "propose"\nsource = "boxes"\ncheckpoint = "{template[1]}"\n'
    assert siftlake.job(lake, "run", write_file(lake.parent / "job.toml", job)).ok
    assert query_rows(lake, "SELECT status FROM proposals ORDER BY 1") == [("accepted",), ("pending",)]
    assert siftlake.propose(lake, source="boxes", checkpoint="not/loaded", where="path = '0.png'").run is None

    siftlake.undo(lake, template[2])
    assert query_rows(lake, SOURCES_QUERY) == []


def test_an_edit_during_the_acceptance_is_not_overwritten(template, lake, monkeypatch):
    shutil.copytree(template[0], lake)
    append = Lake.append

    def edit_before_appending(self, table, rows):
        if table == "annotations" and rows["source"][0] == "model":
            siftlake.annotate(lake, annotator="bob", boxes={"0.png": create_boxes([(1, 1)])}, review=True)
        append(self, table, rows)

    monkeypatch.setattr(Lake, "append", edit_before_appending)
    assert siftlake.accept(lake, source="boxes").proposals.decided == 1
    assert query_rows(lake, "SELECT annotator, x1 FROM boxes") == [("bob", 1)]
    assert query_value(lake, "SELECT status FROM proposals") == "outdated"


def test_a_parquet_export_keeps_the_boxes_and_the_source_of_the_outlines(template, lake, tmp_path):
    siftlake.accept(shutil.copytree(template[0], lake), source="boxes")
    siftlake.export(lake, tmp_path / "export", format="parquet")
    siftlake.ingest(tmp_path / "copy", tmp_path / "export")
    query = "SELECT source, current FROM annotations ORDER BY 1"
    assert query_rows(tmp_path / "copy", query) == [("model", True), ("review", False)]


@pytest.mark.parametrize("seed", range(10))
def test_every_patch_gets_an_outline_within_its_box(seed):
    rng = np.random.default_rng(seed)
    patch = rng.random(rng.integers(1, 12, 2)) < seed / 9
    box = np.array([3.25, 5.5, 20, 9.75])
    outline = json.loads(trace_outline(patch, box, box))
    assert geometry.compute_area(outline) > 0
    bounds = geometry.compute_bounds(outline)
    assert (box[:2] <= bounds[:2]).all()
    assert (box[2:] >= bounds[2:]).all()


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        (siftlake.propose, {"source": "boxes", "names": "cat"}, "apply to --from classes"),
        (siftlake.accept, {"source": "box"}, "boxes"),
        (siftlake.accept, {"reject": True}, "Add --from boxes"),
    ],
)
def test_contradictory_options_are_refused(command, options, message):
    with pytest.raises(siftlake.SiftlakeError, match=message):
        command.validate(**options)
