"""Columns that identify a subject, lot or recording group samples without `split --by`."""

from collections import Counter

import pytest

import siftlake
from siftlake.cli.summaries import format_summary
from tests.support.split_lakes import get_group_ids, get_splits, import_columns, ingest_vectors, make_random_vectors

NAMES = [f"{index:03}.png" for index in range(120)]
PATIENTS = [f"P{index % 20}" for index in range(120)]
LABELS = [index % 2 for index in range(120)]


@pytest.fixture
def embedded_lake(lake):
    ingest_vectors(lake, NAMES, make_random_vectors(120))
    return lake


def count_pairs(first, second):
    return len(set(zip(first, second, strict=True)))


def test_patient_column_groups_splits_and_folds_and_the_summary_names_it(embedded_lake):
    attributes = {"weather": ["sun", "rain", "fog"] * 40, "width": [32, 64] * 60, "record_id": range(120)}
    import_columns(
        embedded_lake, NAMES, LABELS, PatientID=PATIENTS, case=["upper", "lower", "mixed"] * 40, **attributes
    )
    result = siftlake.audit(embedded_lake)
    assert "share a value of 'PatientID' stay in one split" in format_summary("audit", result, {"lake": None})
    assert len(result.split_notes) == 1
    assert Counter(splits := get_splits(embedded_lake, NAMES)) == {"train": 96, "val": 12, "test": 12}
    assert count_pairs(PATIENTS, splits) == count_pairs(PATIENTS, get_group_ids(embedded_lake, NAMES)) == 20
    assert siftlake.split(embedded_lake, by="none").group_columns == []
    assert siftlake.audit(embedded_lake).issues["leak"] == 0
    assert count_pairs(PATIENTS, get_splits(embedded_lake, NAMES)) > 20
    assert siftlake.split(embedded_lake, by="auto").groups == {"train": 16, "val": 2, "test": 2}


def test_table_that_arrives_after_the_split_regroups_and_undo_restores_the_splits(embedded_lake):
    siftlake.split(embedded_lake)
    initial_splits = get_splits(embedded_lake, NAMES)
    result = import_columns(embedded_lake, NAMES, LABELS, patient_id=PATIENTS)
    splits = get_splits(embedded_lake, NAMES)
    assert "'patient_id'" in result.split_notes[0]
    assert Counter(splits) == {"train": 96, "val": 12, "test": 12}
    assert count_pairs(PATIENTS, splits) == count_pairs(PATIENTS, get_group_ids(embedded_lake, NAMES)) == 20
    assert siftlake.split(embedded_lake).run is None
    assert get_splits(embedded_lake, NAMES) == splits
    siftlake.undo(embedded_lake, result.run)
    assert get_splits(embedded_lake, NAMES) == initial_splits


def test_nested_columns_all_group_and_crossed_columns_and_missing_values_do_not(embedded_lake):
    patients = [*PATIENTS[:80], *["", "unknown", "N/A", "nan"] * 10]
    lesions = [*[""] * 80, *(f"L{index // 4}" for index in range(20)), *[""] * 20]
    sessions = [str(index // 20) for index in range(120)]
    import_columns(embedded_lake, NAMES, LABELS, patient=patients, lesion_id=lesions, session=sessions)
    result = siftlake.split(embedded_lake)
    assert sorted(result.group_columns) == ["lesion_id", "patient"]
    assert "'session' does not group" in result.split_notes[1]
    assert sum(result.groups.values()) == 20 + 5 + 20


def test_subject_that_is_the_class_does_not_group(embedded_lake):
    subjects = [index % 4 for index in range(120)]
    import_columns(embedded_lake, NAMES, subjects, subject_id=subjects)
    result = siftlake.split(embedded_lake)
    assert (result.group_columns, result.lacking) == ([], {})


def test_declared_splits_that_divide_a_patient_are_reported_as_a_leak(lake):
    names = [f"{'test' if index >= 110 else 'train'}/{name}" for index, name in enumerate(NAMES)]
    ingest_vectors(lake, names, make_random_vectors(120))
    import_columns(lake, names, LABELS, patient_id=PATIENTS)
    assert siftlake.audit(lake).issues["leak"] == 50
    assert get_splits(lake, names) == [name.split("/")[0] for name in names]
    failed_checks = [check.name for check in siftlake.validate(lake).checks if check.status == "failed"]
    assert "samples are on one side of the splits" in failed_checks
