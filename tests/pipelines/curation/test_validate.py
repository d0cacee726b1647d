import json

import polars as pl
import pytest

import siftlake
from siftlake import SiftlakeError
from siftlake.lake.store import Lake
from siftlake.lake.writing import DatasetOutcome, begin_run
from tests.support.annotations import write_coco_file
from tests.support.basics import create_image, query_rows, query_value, write_file
from tests.support.clustered_lake import import_labels


def get_failed_checks(lake, **options):
    result = siftlake.validate(lake, **options)
    failures = {check.name: check.detail for check in result.checks if check.status == "failed"}
    assert result.ok == (not failures)
    return failures


def write_raw_rows(lake, table, rows):
    """Write `rows` directly, to create a state that no command produces."""
    with begin_run(Lake.open(lake), "fault", "images", {}, ()) as run:
        run.write(table, rows)
        run.finish(DatasetOutcome(dataset="images"))


def test_valid_data_passes_and_a_new_class_fails(lake, labelled_lake):
    first = siftlake.validate(lake)
    assert first.ok
    assert [check.name for check in first.checks if check.status != "passed"] == ["labels are known"]
    assert siftlake.validate(lake).run is None
    siftlake.label(lake, write_file(lake.parent / "t.csv", "file,label\n001.png,bea"))
    failures = get_failed_checks(lake)
    assert failures["labels are known"] == "1 of 240 are not: 001.png (bea)"
    assert "bea" in failures["each class has 5 training samples"]
    assert not get_failed_checks(lake, classes=["ant,bee", "cow", "bea"], min_per_class=0)


def test_noise_rate_check_fails_even_after_cleaning(lake, labelled_lake):
    import_labels(lake, {number: number + 1 for number in range(0, 240, 4)}, "wrong.csv")
    siftlake.clean(lake)
    assert list(get_failed_checks(lake)) == ["the estimated share of wrong labels is at most 0.2"]
    assert not get_failed_checks(lake, max_noise=0.3)


def test_missing_and_broken_vectors_and_synthetic_test_samples_fail(lake, labelled_lake, tmp_path):
    write_file(tmp_path / "more/new.png", create_image(0))
    siftlake.ingest(lake, tmp_path / "more", dataset="images")
    assert get_failed_checks(lake) == {"samples have a vector": "1 of 241 are not: new.png (none)"}
    new_sample = siftlake.sql(
        lake, "SELECT *, (SELECT encoder FROM encoders) AS encoder FROM samples WHERE path = 'new.png'"
    )
    write_raw_rows(lake, "vectors", new_sample.with_columns(vector=pl.lit([0.0] * 32)))
    synthetic_sample = new_sample.with_columns(
        id=pl.lit("fake"), sample_id=pl.lit("fake"), synthetic=True, gone=False, declared=True
    )
    for table in ("samples", "locations", "splits"):
        write_raw_rows(lake, table, synthetic_sample.with_columns(split=pl.lit("test"), origin="uri"))
    assert {"val and test samples are real", "vectors are finite"} <= get_failed_checks(lake).keys()


def test_bad_boxes_and_leaks_fail_until_they_are_dismissed(lake, tmp_path):
    for name in ("train/a.png", "test/a.png"):
        write_file(tmp_path / "set" / name, create_image(0))
    write_coco_file(tmp_path / "set/train/a.json", [(0, 1, [1, 1, 5, 5]), (0, 1, [1, 1, 0, 5])])
    siftlake.ingest(lake, tmp_path / "set")
    failures = get_failed_checks(lake, min_per_class=1)
    assert "train/a.png (cat: zero area)" in failures["boxes are sound and inside their image"]
    assert "like test/a.png in test" in failures["samples are on one side of the splits"]
    for kind in ("bad_box", "leak"):
        siftlake.clean(lake, dismiss=kind)
    assert list(get_failed_checks(lake, min_per_class=1)) == ["samples have a vector"]


def test_unlabelled_data_set_fails_the_class_size_check(small_lake):
    assert get_failed_checks(small_lake)["each class has 5 training samples"] == "there are no values to check"


def test_suite_saved_by_great_expectations_is_run(lake, labelled_lake, tmp_path):
    import great_expectations as gx

    siftlake.label(lake, write_file(tmp_path / "t.csv", "file,label,lux\n000.png,ant,950\n001.png,bee,80"))
    expect = gx.expectations
    expectations = [
        expect.ExpectColumnValuesToBeBetween(column="width", min_value=32),
        expect.ExpectColumnValuesToBeBetween(column="lux", min_value=100, description="bright enough"),
        expect.ExpectColumnMeanToBeBetween(column="brightness", max_value=0.1, severity="warning"),
        expect.ExpectColumnValuesToBeInSet(column="domain", value_set=["x"]),
        expect.ExpectColumnValuesToNotBeNull(column="sight"),
        expect.ExpectTableRowCountToEqual(value=0, meta={"query": "FROM rejects"}),
    ]
    suite = write_file(tmp_path / "own.json", json.dumps(gx.ExpectationSuite("own", expectations).to_json_dict()))
    checks = siftlake.validate(lake, suite=suite).checks[-6:]
    assert [check.status for check in checks] == ["passed", "failed", "warned", "failed", "failed", "passed"]
    assert (checks[1].name, checks[1].detail) == ("own.json: bright enough", "1 of 2 are not: 001.png (80)")
    assert ("no values" in checks[3].detail, "sight" in checks[4].detail) == (True, True)
    assert query_value(lake, "SELECT outcome->>'ok' FROM runs WHERE verb = 'validate'") == "false"


@pytest.mark.parametrize(
    ("expectations", "message"),
    [
        ([], "check nothing"),
        ([{"type": "expect_nonsense"}], "expect_nonsense"),
        ([{"type": "expect_column_to_exist", "kwargs": {"colum": "x"}}], "colum"),
        (
            [{"type": "expect_column_to_exist", "kwargs": {"column": "x"}, "meta": {"query": "DROP VIEW labels"}}],
            "read-only",
        ),
    ],
)
def test_invalid_suite_is_rejected(small_lake, tmp_path, expectations, message):
    with pytest.raises(SiftlakeError, match=message):
        siftlake.validate(
            small_lake, suite=[write_file(tmp_path / "own.json", json.dumps({"expectations": expectations}))]
        )
    assert not query_rows(small_lake, "FROM runs WHERE verb = 'validate'")
