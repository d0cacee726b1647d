"""`audit` finds wrong boxes without a trained model, and `clean`, `validate` and reviews act on them."""

import json
import shutil
from pathlib import Path

import polars as pl
import pytest

import siftlake
from siftlake.lake.runs import read_runs
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.store import Lake
from siftlake.pipelines.curation import object_quality
from siftlake.pipelines.curation.box_issues import BoxClassAssessment
from siftlake.pipelines.curation.object_resolution import resolve_object_issues
from siftlake.pipelines.labels.object_edits import relabel_objects
from siftlake.pipelines.training.datasets import SplitData
from siftlake.pipelines.training.training_data import load_training_data
from tests.support.basics import query_rows, query_value, write_file
from tests.support.flawed_scenes import (
    BOX_ERRORS,
    SCENE_COUNT,
    create_flawed_lake,
    get_flawed_boxes,
    get_path,
    get_true_boxes,
    load_issues,
)

CORNERS = ("x1", "y1", "x2", "y2")


@pytest.fixture(scope="module")
def audited(tmp_path_factory, tiny_vit):
    lake = create_flawed_lake(tmp_path_factory.mktemp("boxes"), "detect", tiny_vit)
    return lake, siftlake.audit(lake)


@pytest.fixture(scope="module")
def cleaned(tmp_path_factory, audited):
    lake = shutil.copytree(audited[0], tmp_path_factory.mktemp("cleaned") / "lake")
    return lake, siftlake.clean(lake)


def load_targets(lake, index):
    """Return the (class, iscrowd) of each box that PyTorch gets for a scene."""
    dataset = siftlake.torch_dataset(lake, where=f"path = '{get_path(index)}'")
    target = dataset[0][1]
    return sorted(zip([dataset.classes[label] for label in target["labels"]], target["iscrowd"].tolist(), strict=True))


def load_boxes(lake, index):
    query = f"SELECT label, x1, y1, x2, y2 FROM boxes JOIN samples ON id = sample_id WHERE path = '{get_path(index)}'"
    return siftlake.sql(lake, query + " ORDER BY x1").to_dicts()


def test_audit_finds_the_planted_errors_with_corrections(audited):
    lake, result = audited
    issues = load_issues(lake)
    assert {index: issues[index]["kind"] for index in BOX_ERRORS} == BOX_ERRORS
    assert len(issues) == sum(result.issues[kind] for kind in set(BOX_ERRORS.values())) <= len(BOX_ERRORS) + 1
    assert min(result.sensitivity.values()) > 0.7
    for index in (3, 4, 5, 11):
        suggested = {name: issues[index][f"suggested_{name}"] for name in ("label", *CORNERS)}
        assert suggested == pytest.approx(get_true_boxes(index)[0], abs=4)
    assert query_value(lake, "SELECT count(*) FROM issues JOIN boxes USING (object_id)") == 5
    assert siftlake.audit(lake).run is None
    assert f"Suspect boxes and masks <small>{len(issues)}</small>" in Path(siftlake.report(lake).path).read_text()


def test_the_head_overrules_false_flags_of_the_label_check(audited, lake, monkeypatch):
    def flag_every_box(snapshot, samples, boxes, label_set, seed):
        issues = boxes.with_columns(task=pl.lit("detect"), kind=pl.lit("wrong_class"), score=0.6)
        return BoxClassAssessment(issues, boxes["object_id"], [])

    monkeypatch.setattr(object_quality, "assess_box_classes", flag_every_box)
    siftlake.audit(shutil.copytree(audited[0], lake), exhaustive=True)
    query = "SELECT path, score FROM object_issues JOIN samples ON id = sample_id WHERE kind = 'wrong_class'"
    assert query_rows(lake, query) == [(get_path(3), pytest.approx(0.6))]


def test_clean_makes_training_ignore_only_the_suspect_regions(cleaned, lake):
    shutil.copytree(cleaned[0], lake)
    result = cleaned[1]
    assert result.objects.changes == {"queue": len(load_issues(lake)) - 6, "withhold": 6}
    assert [effect.split for effect in result.objects.effect] == ["val", "test"]
    assert load_targets(lake, 3) == [("blue", False), ("blue", True), ("red", True)]
    assert load_targets(lake, 4) == [("blue", False), ("red", True)]
    assert load_targets(lake, 9) == [("blue", False), ("red", False)]
    assert load_targets(lake, 11) == [("blue", False)]  # val is never changed
    assert load_boxes(lake, 4) == get_flawed_boxes(4)
    siftlake.undo(lake, result.run)
    assert load_targets(lake, 4) == [("blue", False)]


def test_train_gets_the_withheld_boxes_as_crowd_boxes(cleaned):
    lake = Lake.open(cleaned[0])
    snapshot = Snapshot(lake, read_runs(lake), "set")
    data = load_training_data(snapshot, "detect", "default", None, background=False)
    targets = SplitData(snapshot, data, data.train_samples, "train").targets
    assert data.withheld_count == 6
    assert sum(targets.get_target(row)[:, 5].sum() for row in range(len(data.train_samples))) == 7


def test_exports_mark_or_omit_withheld_boxes(cleaned, tmp_path):
    lake = cleaned[0]
    siftlake.export(lake, tmp_path / "coco", format="coco", images=False)
    annotations = [
        entry for file in (tmp_path / "coco").rglob("*.json") for entry in json.loads(file.read_text())["annotations"]
    ]
    assert sum(entry["iscrowd"] for entry in annotations) == 7
    assert siftlake.export(lake, tmp_path / "yolo", format="yolo", images=False).excluded["withheld_object"] == 5
    verbatim = siftlake.export(lake, tmp_path / "all", format="yolo", images=False, include_excluded=True)
    assert verbatim.boxes == sum(len(get_flawed_boxes(index)) for index in range(SCENE_COUNT))


def test_a_review_of_the_image_ends_its_verdicts(cleaned, lake):
    shutil.copytree(cleaned[0], lake)
    siftlake.annotate(lake, annotator="bo", review=True, boxes={get_path(4): get_true_boxes(4)})
    assert load_issues(lake)[4]["status"] == "answered"
    assert load_targets(lake, 4) == [("blue", False), ("red", False)]


def test_review_policy_releases_the_withheld_regions(cleaned, lake):
    shutil.copytree(cleaned[0], lake)
    assert siftlake.clean(lake, policy="review", dry_run=True).objects.changes == {"queue": 6}
    assert load_issues(lake)[4]["status"] == "withheld"
    assert siftlake.clean(lake, policy="review").objects.withheld == 0


def test_accepted_corrections_restore_the_true_boxes(audited, lake):
    shutil.copytree(audited[0], lake)
    issue_ids = [issue["issue_id"] for issue in load_issues(lake).values()]
    result = resolve_object_issues(lake, issue_ids, action="accept", annotator="bo")
    for index in BOX_ERRORS:
        assert load_boxes(lake, index) == [pytest.approx(box, abs=4) for box in get_true_boxes(index)]
    assert query_rows(lake, "SELECT DISTINCT status FROM object_issues") == [("answered",)]
    with pytest.raises(siftlake.SiftlakeError, match="is not open"):
        resolve_object_issues(lake, issue_ids[:1], action="accept", annotator="bo")
    siftlake.undo(lake, result.run)
    assert query_rows(lake, "SELECT DISTINCT status FROM object_issues") == [("open",)]


def test_dismissals_and_relabelling_outlast_an_audit(audited, lake):
    shutil.copytree(audited[0], lake)
    missing_count = audited[1].issues["missing_box"]
    assert siftlake.clean(lake, dismiss="missing_box").objects.changes == {"dismiss": missing_count}
    relabel_objects(lake, [load_issues(lake)[3]["object_id"]], "red", annotator="bo")
    assert load_issues(lake)[3]["status"] == "answered"
    result = siftlake.audit(lake)
    assert (result.issues["wrong_class"], result.issues["misplaced_box"]) == (0, 1)
    assert (load_issues(lake)[4]["status"], load_issues(lake)[4]["run"]) == ("dismissed", result.run)


def test_without_embeddings_geometry_is_checked_and_the_rest_says_so(tmp_path):
    lake = create_flawed_lake(tmp_path, "detect", None, scene_count=12)
    result = siftlake.audit(lake)
    assert (result.issues["duplicate_box"], result.issues["spurious_box"]) == (1, 1)
    assert "missing_box" not in result.issues
    assert "run `siftlake embed`" in result.not_run["missing_box"]

    def get_status():
        return {check.name: check.status for check in siftlake.validate(lake).checks}[
            "no box is a duplicate or degenerate"
        ]

    assert get_status() == "failed"
    assert siftlake.clean(lake, policy="relabel").objects.changes == {"relabel": 2}
    assert load_targets(lake, 10) == [("blue", False), ("red", False)]
    assert get_status() == "passed"
    siftlake.undo(lake, query_value(lake, "SELECT id FROM runs WHERE verb = 'annotate'"))
    assert query_rows(lake, "FROM object_issues") == []


def test_a_job_cleans_again_with_an_imported_model_and_no_embeddings(tmp_path):
    lake = create_flawed_lake(tmp_path, "detect", None)
    job_file = write_file(tmp_path / "job.toml", 'lake = "lake"\n[[step]]\nverb = "clean"\n')
    siftlake.job(lake, "run", job_file)
    predictions = [
        box | {"path": get_path(index), "confidence": 0.9}
        for index in range(SCENE_COUNT)
        for box in get_true_boxes(index)
    ]
    siftlake.import_predictions(lake, pl.DataFrame(predictions), model="detector")
    siftlake.job(lake, "run", job_file)
    issues = load_issues(lake)
    assert {index: issue["kind"] for index, issue in issues.items()} == BOX_ERRORS
    assert (issues[4]["model"], issues[4]["status"]) == ("detector", "withheld")
