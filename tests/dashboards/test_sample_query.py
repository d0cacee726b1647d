"""The queries of the Explore page, and the descriptions of runs, without a browser."""

import numpy as np
import polars as pl
import pytest

import siftlake
from siftlake import SiftlakeError
from siftlake.dashboards.routes import open_current_view
from siftlake.dashboards.services.cached_reader import CachedReader
from siftlake.dashboards.services.column_filters import ColumnFilter, compute_facet
from siftlake.dashboards.services.id_lists import store_id_list
from siftlake.dashboards.services.run_descriptions import describe_runs
from siftlake.dashboards.services.sample_query import SampleQuery, run_query
from siftlake.lake.store import Lake
from tests.support.basics import write_file
from tests.support.clustered_lake import CLASS_NAMES, add_images


@pytest.fixture(scope="module")
def view(tmp_path_factory):
    """60 labelled images with predictions, and the `meta` keys `camera` and `depth`."""
    root = tmp_path_factory.mktemp("query")
    lake = root / "lake"
    add_images(lake, root / "images", 60)
    rows = "".join(f"{index:03}.png,{CLASS_NAMES[index % 3]},{'ab'[index < 10]},{index}\n" for index in range(60))
    siftlake.label(lake, write_file(root / "labels.csv", "file,label,camera,depth\n" + rows))
    siftlake.annotate(lake, "ann", labels={"000.png": "other"}, label_set="second")
    siftlake.train(lake, minutes=0)
    return open_current_view(CachedReader(Lake.open(lake)), "images", "default")


def count_matches(view, **fields):
    return len(run_query(view, SampleQuery(**fields)).ids)


def test_the_sql_condition_accepts_every_column_that_can_be_filtered(view):
    result = run_query(view, SampleQuery())
    assert {"prediction", "confidence", "source", "folder", "issues", "meta.camera"} <= set(result.list_columns())
    for column in result.list_columns():
        assert count_matches(view, where=f"{column} IS NOT NULL") == result.table[column].count(), column


@pytest.mark.parametrize(
    ("condition", "expected_count"),
    [
        ("meta.camera = 'b' AND meta.depth >= 4", 6),
        ("meta->>'camera' = 'b' AND uri <> 'meta.camera'", 10),
        ("LABEL = 'ant' AND NOT withheld", 20),
        ("label = 'other'", 0),
        ("label = 'other' AND label_set = 'second'", 1),
        ("'duplicate' IN issues", 0),
        ("id IN (SELECT sample_id FROM neighbours((SELECT min(id) FROM samples), 5))", 5),
    ],
)
def test_a_condition_matches_the_expected_samples(view, condition, expected_count):
    assert count_matches(view, where=condition) == expected_count


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"where": "true); DROP TABLE samples; SELECT (1"}, "read-only"),
        ({"where": "colour = 1"}, "no column 'colour'"),
        ({"filters": {"meta.absent": ColumnFilter(values=["a"])}}, "no column 'meta.absent'"),
        ({"sort": "similarity"}, "no column 'similarity'"),
        ({"subset": "@" + "0" * 20}, "no longer"),
        ({"subset": "@../../labels"}, "no longer"),
        ({"similar_to": "absent"}, "No sample"),
    ],
)
def test_a_condition_that_cannot_be_evaluated_is_an_error(view, fields, message):
    with pytest.raises(SiftlakeError, match=message):
        count_matches(view, **fields)


def test_a_stored_subset_keeps_its_order_and_an_empty_one_matches_nothing(view):
    sample_ids = view.load_table()["id"].shuffle(seed=0).head(50).to_list()
    subset = store_id_list(view.reader.lake, sample_ids)
    assert run_query(view, SampleQuery(subset=subset)).ids.to_list() == sample_ids
    assert count_matches(view, subset=store_id_list(view.reader.lake, [])) == 0


def test_each_count_is_the_number_of_rows_that_its_choice_matches():
    rng = np.random.default_rng(0)
    columns = {
        "text": ["a", "(none)", "", None],
        "flag": [True, False],
        "constant": [7, None],
        "classes": [["a"], ["a", "b"], [], None],
    }
    for name, values in columns.items():
        column = pl.Series(name, [values[index] for index in rng.integers(len(values), size=200)])
        is_matching = pl.Series(rng.random(200) < 0.5)
        for choice in compute_facet(column, is_matching)["choices"]:
            mask = ColumnFilter(values=[choice["value"]]).match_rows(column)
            assert (mask.sum(), (mask & is_matching).sum()) == (choice["total"], choice["count"])


def test_a_histogram_counts_every_finite_value_and_its_range_includes_them():
    column = pl.Series("value", [0.1, 0.7, 0.7, 0.3, None, float("nan"), float("inf")], pl.Float32)
    facet = compute_facet(column, pl.Series([True, True, *[False] * 5]))
    assert (sum(facet["totals"]), sum(facet["counts"]), facet["missing"]) == (4, 2, 3)
    assert ColumnFilter(minimum=facet["minimum"], maximum=facet["maximum"]).match_rows(column).sum() == 4
    assert ColumnFilter(minimum=0.5).match_rows(column).to_list() == [False, True, True, False, False, False, True]


def test_each_run_is_described_by_what_it_did(view):
    lake = view.reader.lake
    skip_run = siftlake.skip(lake, ["001.png", "002.png"]).run
    siftlake.undo(lake, siftlake.undo(lake, skip_run).run)
    descriptions = list(describe_runs(view.reader, view.reader.refresh()).values())
    assert descriptions[0].startswith("Ingested 60 new images from ")
    assert "Imported labels.csv. Labelled 60 samples as 'ant', 'bee', 'cow'" in descriptions
    assert "Labelled 000.png as 'other' (label set 'second')" in descriptions
    assert descriptions[-3:] == ["Skipped 2 samples", "Undid: Skipped 2 samples", "Redid: Skipped 2 samples"]
    assert not [description for description in descriptions if description.startswith("Ran ")]
