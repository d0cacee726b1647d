"""Explore saves its filters or its selection as a subset, and opens one."""

import polars as pl
import pytest
from playwright.sync_api import expect

import siftlake
from siftlake import SiftlakeError
from siftlake.dashboards.services.cached_reader import CachedReader
from siftlake.dashboards.services.column_filters import ColumnFilter
from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.dashboards.services.live_condition import build_live_condition, get_column_expression
from siftlake.dashboards.services.sample_query import SampleQuery, run_query
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.store import Lake
from siftlake.pipelines.datasets.user_sql import find_matching_ids
from tests.support.basics import query_rows
from tests.support.explore_page import apply_condition, expect_summary, get_button, select_tiles


def test_a_live_condition_selects_what_explore_shows_for_every_column(labelled_lake):
    lake = labelled_lake
    meta = {"file": [f"{number:03}.png" for number in range(60)], "site": ["it's", "b"] * 30, "depth": range(60)}
    siftlake.label(lake, pl.DataFrame(meta).with_columns(label=pl.lit("ant")), column="label", annotator="ann")
    siftlake.annotate(lake, "ann", labels={"001.png": "cow"}, label_set="other")
    box = {"label": "cow", "x1": 1, "y1": 2, "x2": 10, "y2": 20}
    siftlake.annotate(lake, "ann", boxes={"000.png": [box], "003.png": []})
    siftlake.annotate(lake, "ann", tags={"004.png": [], "005.png": ["wet"]})
    siftlake.train(lake, task="classify", minutes=0)
    siftlake.clean(lake)
    siftlake.subset(lake, "save", "first", where="path < '100'")
    reader = CachedReader(Lake.open(lake))
    snapshot = Snapshot(reader.lake, reader.refresh(), "images")
    view = DatasetView(reader, "images", "default")

    table = view.load_table().sort("id")
    expressions = (f'{get_column_expression(view, SampleQuery(), column)} AS "{column.name}"' for column in table)
    rows = snapshot.query_frame(f"SELECT {', '.join(expressions)} FROM samples")
    assert rows.sort("id").to_dicts() == table.to_dicts()

    queries = [
        SampleQuery(),
        SampleQuery(filters={"tags": ColumnFilter(values=["wet", None]), "meta.depth": ColumnFilter(maximum=7.5)}),
        SampleQuery(filters={"synthetic": ColumnFilter(values=["false"]), "width": ColumnFilter(values=["32"])}),
        SampleQuery(filters={"drawn": ColumnFilter(values=[None]), "path": ColumnFilter(contains="00")}),
        SampleQuery(filters={"meta.site": ColumnFilter(values=["b", None])}, saved_subset="first"),
        SampleQuery(where="label = 'cow' AND meta.depth < 30 OR 'label' IN issues -- a comment"),
        SampleQuery(where="label_set = 'other' OR (prediction <> label AND confidence > 0.5)"),
    ]
    for query in queries:
        expected_ids = run_query(view, query).ids
        assert len(expected_ids), query
        assert find_matching_ids(snapshot, build_live_condition(view, query)).sort().equals(expected_ids.sort()), query
    with pytest.raises(SiftlakeError, match="cannot depend on the column 'similarity'"):
        build_live_condition(view, SampleQuery(similar_to=expected_ids[0], where="similarity > 0.5"))


def test_filters_and_a_selection_are_saved_opened_removed_and_restored(dashboard, open_page):
    page = open_page("explore", "subsets")
    apply_condition(page, "path < '024'")
    expect_summary(page, "24 of 150 samples")
    get_button(page, "Save filters").click()
    page.keyboard.type("<b>early")
    page.keyboard.press("Enter")
    expect(page.locator(".write-message")).to_have_text("Saved the live subset <b>early of 24 samples.")
    expect_summary(page, "24 of 150 samples")

    selected_ids = select_tiles(page, 0, 2)
    get_button(page, "Save").click()
    page.get_by_label("Subset name").fill("picked")
    get_button(page, "Save 2 samples").click()
    expect(page.locator(".write-message")).to_have_text("Saved the frozen subset picked of 2 samples.")
    assert {sample_id for (sample_id,) in query_rows(dashboard.lake, "FROM subset('picked')")} == selected_ids

    get_button(page, "Clear filters").click()
    page.get_by_label("Open a subset").select_option("<b>early")
    expect_summary(page, "24 of 150 samples")
    page.get_by_label("Open a subset").select_option("picked")
    expect_summary(page, "2 of 150 samples")
    get_button(page, "Remove subset").click()
    options = page.get_by_label("Open a subset").locator("option")
    expect(options).to_have_text(["All samples", "<b>early"])
    page.get_by_role("button", name="Undo").click()
    expect(options).to_have_text(["All samples", "<b>early", "picked"])
