"""The `matches` view and the error analysis agree with pycocotools, and give each error its cause."""

from pathlib import Path

import numpy as np
import pytest

import siftlake
from siftlake.lake.runs import read_runs
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.store import Lake
from siftlake.pipelines.models.matches import load_matches
from tests.support.annotations import write_coco_file, write_images
from tests.support.basics import query_rows, query_value
from tests.support.coco_results import create_results, run_pycocotools


def count_reference_outcomes(truth, results, min_confidence):
    """Return pycocotools' true positives, false positives and false negatives at an IoU of 0.5."""
    evaluation = run_pycocotools(truth, [entry for entry in results if entry["score"] >= min_confidence])
    counts = np.zeros(3, int)
    for image in (entry for entry in evaluation.evalImgs if entry and entry["aRng"] == evaluation.params.areaRng[0]):
        matches, object_matches = image["dtMatches"][0][image["dtIgnore"][0] == 0], image["gtMatches"][0]
        counts += [(matches > 0).sum(), (matches == 0).sum(), (object_matches[image["gtIgnore"] == 0] == 0).sum()]
    return dict(zip(("true_positive", "false_positive", "false_negative"), counts.tolist(), strict=True))


def test_outcomes_equal_those_of_pycocotools(coco_lake, coco_truth):
    results = create_results(coco_truth, 4, noise=8)
    siftlake.import_predictions(coco_lake, results, model="m", threshold=0.2)
    expected = count_reference_outcomes(coco_truth, results, 0.2)
    assert dict(query_rows(coco_lake, "SELECT outcome, count(*) FROM matches GROUP BY 1")) == expected

    lake = Lake.open(coco_lake)
    sample_ids = siftlake.sql(lake, "SELECT id FROM samples")["id"]
    outcomes = load_matches(Snapshot(lake, read_runs(lake)), "m", sample_ids)["outcome"].value_counts()
    assert dict(outcomes.iter_rows()) == count_reference_outcomes(coco_truth, results, 0)

    result = siftlake.evaluate(coco_lake)
    errors, confusion = result.detection_errors, np.array(result.detection_errors.confusion)
    true_positives, false_positives, false_negatives = expected.values()
    assert (confusion.trace(), confusion.min()) == (true_positives, 0)
    assert (confusion[:-1].sum(), confusion[:, :-1].sum()) == (
        true_positives + false_negatives,
        true_positives + false_positives,
    )
    for rows in (errors.by_cause, errors.by_size):
        assert sum(row.false_positives for row in rows) == false_positives
        assert sum(row.false_negatives for row in rows) == false_negatives
    for row in result.score.classes:
        assert np.mean(errors.precision_curves[row["label"]]) == pytest.approx(row["ap50"], abs=1e-4)
    page = Path(result.report).read_text()
    assert page.count("<polyline") == 3
    assert "<b>bird" not in page
    assert all(heading in page for heading in ("Confusion matrix", "Errors by cause", "Errors by object size"))


def test_each_error_has_its_cause_and_follows_the_labels(lake, tmp_path):
    size = (400, 120)
    siftlake.ingest(lake, write_images(tmp_path / "images", "a.png", "unlabelled.png", size=size))
    objects = [(0, 1, [0, 0, 40, 40]), (0, 1, [50, 0, 20, 20]), (0, 1, [100, 0, 40, 40]), (0, 2, [200, 0, 100, 100])]
    siftlake.label(lake, write_coco_file(tmp_path / "truth.json", objects, size=size))
    rows = [
        [0, 0, 40, 32, 0.9, 0],
        [0, 0, 40, 40, 0.8, 0],  # a better box, but less confident
        [50, 0, 70, 20, 0.7, 1],
        [100, 0, 140, 10, 0.6, 0],
        [350, 0, 360, 10, 0.55, 1],
        [200, 0, 300, 100, 0.4, 1],  # below the threshold
    ]
    siftlake.import_predictions(lake, {"a.png": rows, "unlabelled.png": rows}, model="m", classes="cat,dog")
    query = """
        SELECT outcome, cause, m.label, predicted_label, iou, b.x1 FROM matches m LEFT JOIN boxes b USING (object_id)
        ORDER BY outcome DESC, m.x1"""
    assert query_rows(lake, query) == [
        ("true_positive", None, "cat", "cat", 0.8, 0),
        ("false_positive", "duplicate", "cat", "cat", 1, 0),
        ("false_positive", "class", "cat", "dog", 1, 50),
        ("false_positive", "localisation", "cat", "cat", 0.25, 100),
        ("false_positive", "background", None, "dog", None, None),
        ("false_negative", "class", "cat", "dog", 1, 50),
        ("false_negative", "localisation", "cat", "cat", 0.25, 100),
        ("false_negative", "miss", "dog", None, None, 200),
    ]
    errors = siftlake.evaluate(lake).detection_errors
    assert errors.confusion == [[1, 1, 1], [0, 0, 1], [2, 1, 0]]
    assert [(row.true_positives, row.false_positives, row.false_negatives) for row in errors.by_size] == [
        (0, 3, 1),
        (1, 1, 1),
        (0, 0, 1),
    ]
    siftlake.classes(lake, rename=["dog=cat"])
    assert query_value(lake, "SELECT count(*) FROM matches WHERE outcome = 'true_positive'") == 2
