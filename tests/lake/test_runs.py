"""Run history: undo, time travel, compaction, and opening a lake."""

import json
import shutil
from dataclasses import dataclass, field

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import siftlake
from siftlake import SiftlakeError
from siftlake.lake.store import MAX_SMALL_FILES, Lake
from siftlake.lake.writing import TRUNCATED_IN_RECORD, RunOutcome, begin_run
from tests.support.basics import create_class_directories, get_labels_by_path, query_rows, query_value, write_file


def import_label(lake, file_name, label, **options):
    """Label red/000.png from a new CSV file, which also stores `file_name` as the metadata key `note`."""
    table = write_file(lake.parent / file_name, f"file,label,note\nred/000.png,{label},{file_name}\n")
    return siftlake.label(lake, table, **options)


def test_undo_hides_a_run_and_undoing_it_again_restores_it(small_lake):
    first_run = import_label(small_lake, "a.csv", "cat").run
    second_run = import_label(small_lake, "b.csv", "dog").run
    undo_run = siftlake.undo(small_lake, second_run).run
    assert get_labels_by_path(small_lake) == {"red/000.png": "cat"}
    assert get_labels_by_path(small_lake, as_of=second_run) == {"red/000.png": "dog"}
    assert query_value(small_lake, "SELECT meta->>'note' FROM samples WHERE path = 'red/000.png'") == "a.csv"
    with pytest.raises(SiftlakeError, match=f"undo {undo_run}"):
        siftlake.undo(small_lake, second_run)
    siftlake.undo(small_lake, undo_run)
    assert get_labels_by_path(small_lake) == {"red/000.png": "dog"}
    assert get_labels_by_path(small_lake, as_of=first_run) == {"red/000.png": "cat"}
    assert [run.status for run in siftlake.history(small_lake).runs] == ["done", "done", "done", "undone", "done"]


def test_labels_outlive_an_undone_ingest(lake, photos):
    ingested = siftlake.ingest(lake, photos).run
    import_label(lake, "a.csv", "cat")
    siftlake.undo(lake, ingested)
    assert query_value(lake, "SELECT count(*) FROM samples") == 0
    assert siftlake.ingest(lake, photos).added == 12
    assert get_labels_by_path(lake) == {"red/000.png": "cat"}


def test_class_ids_are_only_appended(small_lake):
    first_run = import_label(small_lake, "a.csv", "zebra").run
    import_label(small_lake, "b.csv", "ant")
    siftlake.undo(small_lake, first_run)
    assert query_rows(small_lake, "SELECT class_id, label FROM classes ORDER BY 1") == [(0, "zebra"), (1, "ant")]


@pytest.mark.long
@settings(max_examples=8)
@given(
    st.lists(
        st.tuples(st.sampled_from("ab"), st.sampled_from([None, "ann", "bo", "cy"]), st.booleans()),
        min_size=1,
        max_size=5,
    )
)
def test_the_current_label_is_the_review_or_majority_vote_at_every_point_in_history(tmp_path_factory, events):
    lake = tmp_path_factory.mktemp("case") / "lake"
    siftlake.ingest(lake, create_class_directories(lake.parent / "photos", 1))
    review = None
    votes = {}
    expected = {}
    for index, (label, annotator, is_review) in enumerate(events):
        run = import_label(lake, f"{index}.csv", label, annotator=annotator, review=is_review).run
        if is_review:
            review = label
        else:
            votes.pop(annotator, None)
            votes[annotator] = label
        latest_first = list(votes.values())[::-1]
        expected[run] = review or max(latest_first, key=latest_first.count)
    assert {run: get_labels_by_path(lake, as_of=run)["red/000.png"] for run in expected} == expected
    assert query_value(lake, "SELECT count(*) FROM label_history") == len(events)


def test_a_run_records_its_settings_seed_and_inputs(small_lake):
    siftlake.audit(small_lake, seed=7, where="width > 1")
    ingested, audited = siftlake.history(small_lake).runs
    assert (audited.seed, audited.settings["where"]) == (7, "width > 1")
    assert audited.inputs["samples"].startswith(ingested.id)


def test_only_marked_outcome_fields_are_truncated_in_the_record(small_lake):
    @dataclass(frozen=True)
    class Details:
        marked: list[int] = field(metadata=TRUNCATED_IN_RECORD)
        unmarked: list[int]

    @dataclass(frozen=True, kw_only=True)
    class Outcome(RunOutcome):
        details: list[Details]

    values = list(range(1500))
    with begin_run(Lake.open(small_lake), "example", "photos", {}, ()) as run:
        outcome = run.finish(Outcome(details=[Details(values, values)]), even_if_empty=True)
    assert outcome.details[0].marked == values
    assert siftlake.history(small_lake).runs[-1].outcome["details"] == [{"marked": values[:1000], "unmarked": values}]


def test_small_files_are_merged_automatically_and_history_is_preserved(small_lake):
    lake = Lake.open(small_lake)
    first_run = import_label(small_lake, "a.csv", "cat").run
    import_label(small_lake, "b.csv", "dog")
    for _ in range(MAX_SMALL_FILES + 1):
        lake.append("labels", pl.DataFrame({"label": ["of no finished run"], "run": ["none"]}))
    assert len(lake.list_table_files("labels")) < 5
    compacted = siftlake.compact(small_lake)
    assert compacted.files_after < compacted.files_before
    assert get_labels_by_path(small_lake, as_of=first_run) == {"red/000.png": "cat"}
    assert get_labels_by_path(small_lake) == {"red/000.png": "dog"}
    assert siftlake.check(small_lake).ok


def test_a_moved_lake_opens_with_its_copied_originals(lake, photos, tmp_path):
    siftlake.ingest(lake, photos, labels="folders", copy=True)
    shutil.rmtree(photos)
    moved = lake.rename(tmp_path / "it's 100% élan #1 a=b")
    assert siftlake.check(moved).ok
    assert import_label(moved, "a.csv", "cat").labels.added == 1
    assert query_value(moved, "SELECT min(uri) FROM samples").startswith(str(moved / "originals"))


@pytest.mark.parametrize("damage", [lambda file: file.unlink(), lambda file: file.write_bytes(b"junk")])
@pytest.mark.parametrize("table", ["samples", "runs"])
def test_damage_is_found_by_check_and_reported_by_queries(small_lake, table, damage):
    for file in (small_lake / "tables" / table).glob("*.parquet"):
        damage(file)
    assert [fault.what for fault in siftlake.check(small_lake).faults] == [f"table {table}"]
    with pytest.raises(SiftlakeError):
        siftlake.sql(small_lake, "FROM samples")


def test_a_deleted_table_is_not_mistaken_for_an_empty_one(lake, photos):
    siftlake.ingest(lake, photos, labels="folders")
    shutil.rmtree(lake / "tables/labels")
    assert "0.json is missing. Restore `tables/`" in siftlake.check(lake).faults[0].problem


def test_a_newer_format_is_refused(small_lake):
    (small_lake / "siftlake.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(SiftlakeError, match="Upgrade Siftlake"):
        siftlake.history(small_lake)


def test_a_directory_of_other_files_does_not_become_a_lake(photos, tmp_path):
    with pytest.raises(SiftlakeError, match="not a lake"):
        siftlake.ingest(photos, photos / "red")
    with pytest.raises(SiftlakeError, match="no lake"):
        siftlake.sql(tmp_path / "nothing", "SELECT 1")
    with pytest.raises(SiftlakeError, match="cannot contain"):
        siftlake.ingest(tmp_path / "lake [old]", photos)
