"""User-supplied SQL: the public views, the read-only guard, and error messages."""

import pytest

import siftlake
from siftlake import SiftlakeError
from tests.support.basics import query_rows, query_value, read_all_files, write_file

REQUIRED_COLUMNS = {
    "samples": "id dataset domain path uri content_hash width height brightness sharpness video frame time_s "
    "group_id split synthetic meta",
    "labels": "sample_id label_set label source annotator created_at",
    "label_history": "sample_id label_set label source annotator created_at",
    "boxes": "sample_id label x1 y1 x2 y2",
    "masks": "sample_id uri",
    "embeddings": "sample_id encoder vector",
    "issues": "sample_id kind score suggestion other_id status",
    "queue": "sample_id round rank reason",
    "predictions": "sample_id model label confidence",
    "rejects": "uri reason",
    "runs": "id settings seed inputs outcome",
    "models": "run metrics",
}


def test_every_view_has_its_columns_even_when_empty(small_lake):
    for view, columns in REQUIRED_COLUMNS.items():
        assert set(columns.split()) <= set(siftlake.sql(small_lake, f"FROM {view}").columns), view
    view_names = {name for (name,) in query_rows(small_lake, "SHOW TABLES")}
    assert view_names == {
        *REQUIRED_COLUMNS,
        "all_objects",
        "all_predictions",
        "annotations",
        "annotators",
        "fills",
        "matches",
        "model_samples",
        "object_embeddings",
        "object_issues",
        "picks",
        "predicted_boxes",
        "proposals",
        "proposed_boxes",
        "rounds",
        "sample_classes",
        "skips",
        "studies",
        "subsets",
        "classes",
        "consensus",
        "encoders",
        "videos",
    }


def test_sql_cannot_write_or_read_outside_the_lake(small_lake, tmp_path):
    files_before = read_all_files(small_lake)
    outside_file = write_file(tmp_path / "secret.csv", "a\n1\n")
    target = next(path for path in files_before if path.suffix == ".parquet")
    for query in (
        f"COPY (SELECT 1) TO '{target}'",
        f"EXPLAIN ANALYZE COPY (SELECT 1) TO '{target}'",
        f"WITH x AS (COPY (SELECT 1) TO '{target}') SELECT 1",
        f"SELECT 1; COPY (SELECT 1) TO '{target}'",
        f"FROM enable_logging(storage = 'file', storage_path = '{target.parent}')",
        f"FROM query('FROM read_text(''{outside_file}'')')",
        f"FROM read_csv('{outside_file}')",
        f"FROM '{outside_file}'",
        f"ATTACH '{tmp_path}/x.db'",
        "DELETE FROM samples",
        "CREATE TABLE t AS SELECT 1",
        "SET enable_external_access = true",
        "",
    ):
        with pytest.raises(SiftlakeError, match=r"read-only|reads only|outside the lake"):
            siftlake.sql(small_lake, query)
    with pytest.raises(SiftlakeError):
        siftlake.audit(small_lake, where=f"true); COPY (SELECT 1) TO '{target}'; SELECT (1")
    assert read_all_files(small_lake) == files_before


@pytest.mark.parametrize(
    ("query", "message"),
    [("SELEC 1", "syntax error"), ("FROM sample", "The views are"), ("SELECT pth FROM samples", '"pth" not found')],
)
def test_bad_sql_is_one_line_that_names_the_cause(small_lake, query, message):
    with pytest.raises(SiftlakeError, match=message) as raised:
        siftlake.sql(small_lake, query)
    assert "\n" not in str(raised.value)


def test_ordinary_queries_work(small_lake):
    assert query_value(small_lake, "WITH a AS (FROM samples) SELECT sum(width) FROM a; -- all") == 12 * 96
    assert query_value(small_lake, "SELECT count(*) FROM (FROM range(2) UNION ALL FROM unnest([5]))") == 3
    assert query_value(small_lake, "SELECT finished_at - started_at AS duration FROM runs").startswith("00:00:")
    assert query_value(small_lake, "SELECT outcome.added::INT FROM runs") == 12


def test_a_query_can_be_bounded_in_rows_and_time(small_lake):
    assert len(siftlake.sql(small_lake, "FROM range(1000000000000)", limit=3)) == 3
    with pytest.raises(SiftlakeError, match="out of time"):
        siftlake.sql(small_lake, "SELECT max(hash(range)) FROM range(1000000000000)", seconds=0.1)
