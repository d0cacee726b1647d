import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest

import siftlake
from siftlake import SiftlakeError
from siftlake.errors import NotEnoughLabelsError
from siftlake.pipelines.active import queue
from tests.support.basics import query_rows, query_value, read_all_files, write_file
from tests.support.clustered_lake import (
    CLASS_NAMES,
    add_images,
    import_labels,
    list_images_in_split,
    query_image_numbers,
)


@pytest.fixture(scope="module")
def partly_labelled_template(tmp_path_factory):
    root = tmp_path_factory.mktemp("partly_labelled")
    add_images(root / "lake", root / "images", 300)
    siftlake.split(root / "lake", val=0.35)
    # The table declares `train`, so that no label moves to val. It is stored because it changes one sample's split.
    lines = [
        f"{number:03}.png,{CLASS_NAMES[number % 3]},train"
        for number in list_images_in_split(root / "lake", "train")[:24]
    ]
    lines.append(f"{list_images_in_split(root / 'lake', 'test')[-1]:03}.png,,train")
    siftlake.label(root / "lake", write_file(root / "labels.csv", "\n".join(["file,label,split", *lines])))
    return root / "lake"


@pytest.fixture
def partly_labelled_lake(partly_labelled_template, lake):
    """300 images, a third of them in val, and 24 training labels."""
    return shutil.copytree(partly_labelled_template, lake)


def get_picked_ids(result):
    return {pick.sample_id for pick in result.picks}


def test_rounds_record_each_pick_and_skipped_samples_are_not_picked_again(partly_labelled_lake):
    first = siftlake.select(partly_labelled_lake, 5, strategy="margin")
    labelled, skipped, unusable = first.picks[:3]
    assert "could be" in labelled.reason
    import_labels(partly_labelled_lake, {int(labelled.path[:3]): 0}, "one.csv")
    siftlake.skip(partly_labelled_lake, [skipped.path])
    siftlake.skip(partly_labelled_lake, unusable.sample_id, unusable=True)
    assert siftlake.skip(partly_labelled_lake, [skipped.sample_id]).run is None
    assert query_rows(partly_labelled_lake, "SELECT round, strategy, picks, answered, skipped FROM rounds") == [
        (1, "margin", 5, 1, 2)
    ]
    assert query_rows(partly_labelled_lake, "SELECT path FROM samples WHERE split = 'excluded'") == [(unusable.path,)]
    assert len(remaining_ids := get_picked_ids(siftlake.select(partly_labelled_lake, 300))) == 300 - 24 - 5
    assert not remaining_ids & get_picked_ids(first)
    assert siftlake.skip(partly_labelled_lake, where="true", restore=True).changed == 2
    assert query_value(partly_labelled_lake, "SELECT count(*) FROM queue WHERE round = 1") == 4
    assert query_value(partly_labelled_lake, "SELECT count(*) FROM samples WHERE split = 'excluded'") == 0


def test_unusable_sample_is_not_trained_on_and_undo_restores_its_split(partly_labelled_lake, tmp_path):
    add_images(partly_labelled_lake, tmp_path / "more", 3, start=300, dataset="images")
    labelled_number = min(query_image_numbers(partly_labelled_lake, "SELECT sample_id FROM labels"))
    skip_result = siftlake.skip(partly_labelled_lake, [f"{labelled_number:03}.png", "300.png"], unusable=True)
    assert siftlake.train(partly_labelled_lake).trained_on == 23
    siftlake.undo(partly_labelled_lake, skip_result.run)
    assert (
        query_value(partly_labelled_lake, "SELECT count(*) FROM samples WHERE split IN ('train', 'val', 'test')") == 303
    )


def test_concurrent_annotators_get_disjoint_samples_until_a_claim_expires(partly_labelled_lake, monkeypatch):
    unclaimed_round = siftlake.select(partly_labelled_lake, 6)
    with ThreadPoolExecutor() as pool:
        results = list(
            pool.map(lambda name: siftlake.select(partly_labelled_lake, 4, annotator=name, top_up=True), ["ann", "bo"])
        )
    assert sorted(len(result.picks) for result in results) == [0, 2]
    query = "SELECT annotator, count(DISTINCT sample_id) FROM queue GROUP BY 1 ORDER BY 1"
    assert query_rows(partly_labelled_lake, query) == [("ann", 4), ("bo", 4)]
    assert get_picked_ids(unclaimed_round) < {
        sample for (sample,) in query_rows(partly_labelled_lake, "SELECT sample_id FROM queue")
    }
    assert siftlake.select(partly_labelled_lake, 4, annotator="ann", top_up=True).run is None
    monkeypatch.setattr(queue, "CLAIM_TIMEOUT", timedelta(0))
    assert siftlake.select(partly_labelled_lake, 8, annotator="bo", top_up=True).picks == []
    assert query_rows(partly_labelled_lake, query) == [("bo", 8)]


def test_find_selects_the_class(partly_labelled_lake):
    picks = [pick for _ in range(2) for pick in siftlake.select(partly_labelled_lake, 5, find="bee").picks]
    assert [int(pick.path[:3]) % 3 for pick in picks] == [CLASS_NAMES.index("bee")] * 10


def test_holdout_picks_begin_after_100_class_labels_and_go_to_val_first(partly_labelled_lake):
    assert {pick.split for pick in siftlake.select(partly_labelled_lake, 100 - 24).picks} == {"train"}
    picks = [pick for _ in range(4) for pick in siftlake.select(partly_labelled_lake, 5).picks]
    assert [(pick.split, "reserve" in pick.reason) for pick in picks if pick.split != "train"] == [("val", True)] * 2
    box_picks = siftlake.select(partly_labelled_lake, 10, task="detect", label_set="boxes").picks
    assert [pick.split for pick in box_picks].count("val") == 1


def test_suspects_queues_flagged_labels_for_review(labelled_lake):
    mislabelled = list_images_in_split(labelled_lake, "train")[:2]
    import_labels(labelled_lake, {number: number + 1 for number in mislabelled}, "errors.csv")
    siftlake.audit(labelled_lake)
    result = siftlake.select(labelled_lake, 5, suspects=2)
    assert sorted(int(pick.path[:3]) for pick in result.picks) == mislabelled
    assert query_rows(labelled_lake, "SELECT round, reason[:6] FROM queue") == [(1, "review")] * 2
    import_labels(labelled_lake, {mislabelled[0]: mislabelled[0]}, "corrected labels.csv")
    assert query_image_numbers(labelled_lake, "SELECT sample_id FROM queue") == {mislabelled[1]}
    assert query_rows(labelled_lake, "SELECT picks, answered FROM rounds") == [(2, 1)]


def test_outlook_and_accept_use_only_val(partly_labelled_lake, tmp_path):
    siftlake.train(partly_labelled_lake)
    import_labels(
        partly_labelled_lake,
        {number: number for number in list_images_in_split(partly_labelled_lake, "test")},
        "test.csv",
    )
    assert siftlake.outlook(partly_labelled_lake).advice == "unknown"
    rejected = siftlake.accept(partly_labelled_lake)
    assert (rejected.ok, rejected.run, rejected.held_out) == (False, None, 0)

    import_labels(
        partly_labelled_lake,
        {number: number for number in list_images_in_split(partly_labelled_lake, "val")},
        "val.csv",
    )
    outlook = siftlake.outlook(partly_labelled_lake)
    assert (outlook.advice, outlook.held_out, outlook.curve[-1].labels, outlook.curve[-1].score) == ("stop", 105, 24, 1)
    assert not siftlake.accept(partly_labelled_lake, error=0.01).ok
    queued, before = get_picked_ids(siftlake.select(partly_labelled_lake, 3)), read_all_files(partly_labelled_lake)
    assert (
        siftlake.accept(partly_labelled_lake, dry_run=True).accepted
        == len(list_images_in_split(partly_labelled_lake, "train")) - 24 - 3
    )
    assert read_all_files(partly_labelled_lake) == before
    accepted = siftlake.accept(partly_labelled_lake).accepted
    model_labels = query_rows(
        partly_labelled_lake,
        "SELECT id, path, split, label FROM labels JOIN samples ON id = sample_id WHERE source = 'model'",
    )
    assert len(model_labels) == accepted
    assert all(
        split == "train" and label == CLASS_NAMES[int(path[:3]) % 3] and sample_id not in queued
        for sample_id, path, split, label in model_labels
    )
    assert siftlake.accept(partly_labelled_lake).run is None
    assert siftlake.train(partly_labelled_lake, minutes=0).trained_on == 24
    default_export, full_export = (
        siftlake.export(partly_labelled_lake, tmp_path / str(flag), format="csv", images=False, accepted=flag)
        for flag in (False, True)
    )
    assert full_export.labels - default_export.labels == accepted
    assert accepted in default_export.lost.values()

    import_labels(
        partly_labelled_lake,
        {number: number + (number % 4 == 0) for number in list_images_in_split(partly_labelled_lake, "val")},
        "val.csv",
    )
    assert not siftlake.accept(partly_labelled_lake).ok


def test_simulation_measures_label_savings_and_ignores_test(labelled_lake):
    options = {"strategy": ["herding", "margin"], "seeds": 3}
    result = siftlake.simulate(labelled_lake, 30, **options)
    assert list(result.strategies) == ["herding", "margin", "random"]
    assert result.strategies["herding"].scores[0] > 0.95 > result.strategies["random"].scores[0]
    assert result.strategies["herding"].ratio > 1
    assert Path(result.report).read_text().count("<polyline") == 3
    import_labels(
        labelled_lake, {number: number + 1 for number in list_images_in_split(labelled_lake, "test")}, "test.csv"
    )
    assert siftlake.simulate(labelled_lake, 30, **options).strategies == result.strategies


def test_invalid_requests_name_their_cause_and_write_nothing(partly_labelled_lake, tmp_path):
    write_file(tmp_path / "job.toml", "[[step]]\nverb = 'select'\nfind = ['bee']\nstrategy = 'margin'")
    before = read_all_files(partly_labelled_lake)
    for call_command, cause in [
        (lambda: siftlake.select(partly_labelled_lake, find=["yak"]), "'ant', 'bee', 'cow'"),
        (lambda: siftlake.job(partly_labelled_lake, "run", tmp_path / "job.toml"), "strategy of its own"),
        (lambda: siftlake.skip(partly_labelled_lake, ["000.png", "nope.png"]), "nope.png"),
        (lambda: siftlake.skip(partly_labelled_lake), "--where"),
        (lambda: siftlake.accept(partly_labelled_lake, error=5), "between 0 and 1"),
        (lambda: siftlake.accept(partly_labelled_lake), "siftlake train"),
        (lambda: siftlake.simulate(partly_labelled_lake, strategy="random"), "baseline"),
    ]:
        with pytest.raises(SiftlakeError, match=cause):
            call_command()
    with pytest.raises(NotEnoughLabelsError, match="40 labelled"):
        siftlake.simulate(partly_labelled_lake)
    assert read_all_files(partly_labelled_lake) == before
