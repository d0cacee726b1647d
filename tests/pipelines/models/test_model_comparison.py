"""`evaluate` with two models gives their paired difference, by class and by slice, and the changed samples."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

import siftlake
from siftlake import SiftlakeError
from siftlake.cli.app import app
from tests.support.clustered_lake import CLASS_NAMES, list_images_in_split
from tests.support.coco_results import create_results, run_pycocotools


def import_classifier(lake, name, wrong_numbers, count=240):
    """Import a model that predicts the next class for `wrong_numbers`, and the true class for the other images."""
    rows = [(f"{n:03}.png", CLASS_NAMES[(n + (n in wrong_numbers)) % 3], 0.6 + n / 1000) for n in range(count)]
    siftlake.import_predictions(
        lake, pl.DataFrame(rows, ["file", "prediction", "confidence"], orient="row"), model=name
    )


def test_classifiers_are_compared_on_the_samples_that_both_predicted(labelled_lake):
    shared_errors, fixed, broken = set(range(1, 210, 6)), set(range(0, 210, 6)), {2, 5}
    import_classifier(labelled_lake, "old", shared_errors | fixed)
    import_classifier(labelled_lake, "new", shared_errors | broken, count=210)
    result = siftlake.evaluate(labelled_lake, model=["old", "new"], split="all", by="label")
    comparison, accuracy = result.comparison, result.comparison.metrics[0]
    assert (result.baseline.model, result.model, result.unpredicted) == ("old", "new", 30)
    assert (accuracy.baseline, accuracy.candidate) == (result.baseline.score.accuracy, result.score.accuracy)
    changes = np.array([(number in fixed) - (number in broken) for number in range(210)])
    assert accuracy.difference == pytest.approx(changes.mean())
    assert accuracy.high - accuracy.low == pytest.approx(2 * 1.96 * changes.std() / 210**0.5, rel=0.25)
    assert result.decision.startswith("new is significantly better than old")
    assert {row.name: row.difference for row in comparison.slices} == pytest.approx(
        {"ant": 0.5, "bee": 0, "cow": -2 / 70}
    )
    assert [row.is_significant for row in comparison.slices] == [True, False, False]
    f1_scores = [{row["label"]: row["f1"] for row in scores.score.classes} for scores in (result.baseline, result)]
    for row in comparison.classes:
        assert [row.baseline, row.candidate] == pytest.approx([scores[row.name] for scores in f1_scores])
    assert (comparison.improved_count, comparison.regressed_count) == (35, 2)
    assert [sample.path for sample in comparison.improved[:2]] == ["204.png", "198.png"]
    assert [(sample.path, sample.baseline_label, sample.candidate_label) for sample in comparison.regressed] == [
        ("005.png", "cow", "ant"),
        ("002.png", "cow", "ant"),
    ]

    trained = siftlake.train(labelled_lake, minutes=0).model
    result = siftlake.evaluate(labelled_lake, model=[trained, "old"], split="all")
    assert result.fitted_on == len(list_images_in_split(labelled_lake, "train")) == 240 - result.score.samples
    for models in (["old", "old"], ["old", "new", trained]):
        with pytest.raises(SiftlakeError, match="two different ones"):
            siftlake.evaluate(labelled_lake, model=models)


def test_detectors_are_compared_by_the_map_of_pycocotools(coco_lake, coco_truth):
    results = [create_results(coco_truth, 5, noise, with_masks=True) for noise in (1, 9)]
    siftlake.import_predictions(coco_lake, results[0], model="precise")
    siftlake.import_predictions(coco_lake, results[1], model="noisy")
    result = siftlake.evaluate(coco_lake, model=["precise", "noisy"])
    expected = [
        [run_pycocotools(coco_truth, entries, iou_type).stats[1::-1] for entries in results]
        for iou_type in ("bbox", "segm")
    ]
    expected_differences = [value for before, after in expected for value in after - before]
    assert [row.difference for row in result.comparison.metrics] == pytest.approx(expected_differences, abs=1e-6)
    assert result.decision.startswith("noisy is significantly worse than precise")
    page = Path(result.report).read_text()
    assert page.count("data:image/jpeg") == len(result.comparison.improved) + len(result.comparison.regressed) > 0
    assert "<b>bird" not in page

    arguments = ["evaluate", "--model", "precise", "--model", "noisy", "--by", "folder", "--lake", str(coco_lake)]
    output = CliRunner().invoke(app, arguments, catch_exceptions=False).output
    assert all(text in output for text in (result.decision, "AP at 0.5 by class", "by folder", "Regressed samples"))
