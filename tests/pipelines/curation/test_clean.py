import csv
import shutil
from pathlib import Path

import numpy as np
import pytest

import siftlake
from siftlake import SiftlakeError
from siftlake.pipelines.curation import clean as clean_module
from siftlake.pipelines.curation.cleaning_effect import CleaningEffect
from tests.support.basics import get_labels_by_path, query_rows, query_value, read_all_files
from tests.support.clustered_lake import (
    CLASS_NAMES,
    add_images,
    import_labels,
    list_images_in_split,
    query_image_numbers,
)

WITHHELD_QUERY, QUEUED_QUERY = "SELECT sample_id FROM labels WHERE withheld", "SELECT sample_id FROM queue"


@pytest.fixture
def mislabelled(labelled_lake):
    """The numbers of the images whose label was corrupted, by split."""
    numbers_by_split = {
        split: list_images_in_split(labelled_lake, split)[:count]
        for split, count in (("train", 9), ("val", 1), ("test", 1))
    }
    import_labels(
        labelled_lake, {number: number + 1 for numbers in numbers_by_split.values() for number in numbers}, "errors.csv"
    )
    return numbers_by_split


def test_suspect_labels_are_withheld_and_queued_and_no_label_changes(lake, mislabelled):
    labels, before = get_labels_by_path(lake), read_all_files(lake)
    preview = siftlake.clean(lake, dry_run=True)
    assert (preview.run, read_all_files(lake)) == (None, before)
    result = siftlake.clean(lake)
    assert result.changes == preview.changes == {"withhold": 9, "queue": 2}
    assert (query_image_numbers(lake, WITHHELD_QUERY), get_labels_by_path(lake)) == (set(mislabelled["train"]), labels)
    assert query_image_numbers(lake, QUEUED_QUERY) == {number for numbers in mislabelled.values() for number in numbers}
    assert all(
        change.suggestion == CLASS_NAMES[int(change.path[:3]) % 3] and change.score > 0.9 for change in result.listed
    )
    assert set(result.effect) == {"val", "test"}
    assert siftlake.train(lake).trained_on == len(list_images_in_split(lake, "train")) - 9
    assert len(siftlake.torch_dataset(lake)) == 231
    assert not siftlake.clean(lake).changes
    siftlake.undo(lake, result.run)
    assert query_image_numbers(lake, WITHHELD_QUERY) == query_image_numbers(lake, QUEUED_QUERY) == set()
    assert siftlake.train(lake).withheld == 0


def test_relabel_records_its_source_skips_val_and_test_and_yields_to_an_annotator(lake, mislabelled):
    siftlake.clean(lake, policy="relabel")
    assert query_image_numbers(lake, "SELECT sample_id FROM labels WHERE source = 'clean'") == set(mislabelled["train"])
    still_mislabelled = {
        int(path[:3]) for path, label in get_labels_by_path(lake).items() if label != CLASS_NAMES[int(path[:3]) % 3]
    }
    assert still_mislabelled == {*mislabelled["val"], *mislabelled["test"]}
    siftlake.audit(lake)
    assert query_value(lake, "SELECT count(*) FROM issues WHERE status = 'relabelled'") == 9
    first = mislabelled["train"][0]
    import_labels(lake, {first: first + 1}, "again.csv")
    assert not siftlake.clean(lake, policy="relabel").changes
    assert get_labels_by_path(lake)[f"{first:03}.png"] == CLASS_NAMES[(first + 1) % 3]


@pytest.mark.parametrize("review", [True, False])
def test_label_on_the_review_sheet_resolves_the_issue_permanently(lake, mislabelled, review):
    sheet = Path(siftlake.clean(lake).sheet)
    header, *lines = csv.reader(sheet.read_text("utf-8-sig").splitlines())
    lines[0][-1], lines[1][-1] = lines[0][header.index("label in doubt")], lines[1][header.index("suggested label")]
    with sheet.open("w", newline="") as file:
        csv.writer(file).writerows([header, *lines])
    assert siftlake.label(lake, sheet, review=review).labels.added == 2
    for _ in range(2):
        assert len(query_image_numbers(lake, QUEUED_QUERY)) == 9
        assert query_value(lake, "SELECT count(*) FROM samples WHERE meta <> '{}'") == 0
        assert not siftlake.clean(lake, policy="withhold").changes
    assert siftlake.audit(lake).issues["label"] == 9


def test_reviewed_and_dismissed_labels_are_not_flagged_again(lake, mislabelled):
    reviewed, dismissed, *others = mislabelled["train"]
    import_labels(lake, {reviewed: reviewed + 1}, "review.csv", review=True)
    siftlake.clean(lake)
    assert siftlake.clean(lake, dismiss="label", where=f"path = '{dismissed:03}.png'").changes == {"dismiss": 1}
    import_labels(lake, {others[0]: others[0]}, "fix.csv")
    assert siftlake.audit(lake).issues["label"] == 8
    siftlake.clean(lake, policy="relabel")
    assert query_image_numbers(lake, "SELECT sample_id FROM labels WHERE source = 'clean'") == set(others[1:])
    assert query_image_numbers(lake, "SELECT sample_id FROM issues WHERE status = 'dismissed'") == {dismissed}


def test_relabelled_sample_that_moves_to_test_gets_its_original_label(lake, mislabelled):
    siftlake.clean(lake, policy="relabel")
    siftlake.split(lake, test=0.6)
    moved = set(mislabelled["train"]) & set(list_images_in_split(lake, "test"))
    assert moved
    assert not moved & query_image_numbers(lake, "SELECT sample_id FROM labels WHERE source = 'clean'")


def test_a_policy_that_lowers_val_accuracy_is_not_applied(lake, mislabelled, monkeypatch):
    monkeypatch.setattr(
        clean_module, "measure_effect", lambda *_: {"val": CleaningEffect(99, 0.9, 0.7, -0.3, -0.1, 0.9, 0.7)}
    )
    result = siftlake.clean(lake)
    assert (result.policy, result.changes, query_image_numbers(lake, WITHHELD_QUERY)) == (
        "review",
        {"queue": 11},
        set(),
    )


def test_consensus_overrides_a_noisy_majority_except_in_test(lake, labelled_lake):
    outvoted = [list_images_in_split(lake, split)[0] for split in ("train", "test")]
    import_labels(lake, {number: number for number in range(240)}, "ann.csv", annotator="ann")
    for step, name in ((3, "bo"), (4, "cy"), (5, "di")):
        noisy_labels = {number: number + (number % step == 0 or number in outvoted) for number in range(240)}
        import_labels(lake, noisy_labels, f"{name}.csv", annotator=name)
    best = max(siftlake.audit(lake).annotators, key=lambda score: (score.quality, score.annotator or ""))
    assert (best.annotator, query_value(lake, "SELECT count(*) FROM consensus")) == ("ann", 240)
    siftlake.clean(lake)
    labels = get_labels_by_path(lake)
    assert [labels[f"{number:03}.png"] == CLASS_NAMES[number % 3] for number in outvoted] == [True, False]
    assert query_rows(
        lake, f"SELECT source FROM labels JOIN samples ON id = sample_id WHERE path = '{outvoted[0]:03}.png'"
    ) == [("consensus",)]


def test_consensus_does_not_restore_an_import_over_a_correction(lake, labelled_lake):
    number = list_images_in_split(lake, "train")[0]
    import_labels(lake, {number: number + 1}, "fix.csv", annotator="ann")
    siftlake.clean(lake)
    assert get_labels_by_path(lake)[f"{number:03}.png"] == CLASS_NAMES[(number + 1) % 3]


def test_dry_run_needs_no_splits_and_reports_too_few_labels(lake, tmp_path):
    add_images(lake, tmp_path / "images", 90)
    with pytest.raises(SiftlakeError, match="cannot be checked yet"):
        siftlake.clean(lake, dry_run=True)
    import_labels(lake, {number: number + (number == 7) for number in range(90)})
    assert [change.path for change in siftlake.clean(lake, dry_run=True).listed] == ["007.png"]
    assert query_value(lake, "SELECT count(split) FROM samples") == 0


def test_label_check_is_reused_until_its_inputs_change(lake, mislabelled, tmp_path):
    def read_cache_stamp():
        (path,) = (lake / "cache").glob("label-scores-*")
        return path.stat().st_ino, path.stat().st_mtime_ns

    siftlake.clean(lake)
    stamp = read_cache_stamp()
    uncached_lake = shutil.copytree(lake, tmp_path / "uncached", ignore=shutil.ignore_patterns("label-scores-*"))
    assert siftlake.validate(lake).checks == siftlake.validate(uncached_lake).checks
    assert read_cache_stamp() == stamp
    issue_query = "SELECT sample_id, kind, score, suggestion FROM issues ORDER BY ALL"
    assert query_rows(lake, issue_query) == query_rows(uncached_lake, issue_query)

    corrected = mislabelled["train"][0]
    import_labels(lake, {corrected: corrected}, "fix.csv")
    assert siftlake.audit(lake).issues["label"] == 10
    stamp = read_cache_stamp()
    names = [f"{number:03}.png" for number in range(240)]
    np.savez(tmp_path / "other.npz", names=names, vectors=np.random.default_rng(0).normal(size=(240, 32)))
    siftlake.embed(lake, encoder=tmp_path / "other.npz")
    siftlake.audit(lake)
    assert read_cache_stamp() != stamp
