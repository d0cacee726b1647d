"""Merges the issues that several checks find in boxes and masks, and updates the `object_issues` view."""

import polars as pl

from siftlake.lake.schema import BOX_COLUMNS, SUGGESTED_BOX_COLUMNS, conform_rows
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.writing import Run

MIN_SAME_ISSUE_IOU = 0.3  # of two missing boxes, or of the bounds of two wrong areas of a mask
_BOUNDS_SQL = ", ".join(f"coalesce({name}, suggested_{name}) AS {name}" for name in BOX_COLUMNS)
_INTERSECTION_SQL = """
    greatest(least(a.x2, b.x2) - greatest(a.x1, b.x1), 0) * greatest(least(a.y2, b.y2) - greatest(a.y1, b.y1), 0)"""
# The IoU of the boxes of the rows `a` and `b`.
IOU_SQL = f"""
    {_INTERSECTION_SQL} / ((a.x2 - a.x1) * (a.y2 - a.y1) + (b.x2 - b.x1) * (b.y2 - b.y1) - {_INTERSECTION_SQL})"""
# These issues are about an area, which moves slightly from one audit to the next. The others are about one box.
_IS_AREA_SQL = "kind IN ('missing_box', 'wrong_mask')"


def merge_issues(snapshot: Snapshot, tables: list[pl.DataFrame]) -> pl.DataFrame:
    """Return the rows of `tables` with one issue for each box or area. An earlier row takes precedence."""
    issues = pl.concat(conform_rows("object_issues", table) for table in tables)
    query = f"""
        WITH areas AS (SELECT issue_row, model, sample_id, kind, {_BOUNDS_SQL} FROM found WHERE {_IS_AREA_SQL})
        SELECT * EXCLUDE (issue_row) FROM found WHERE issue_row NOT IN (
            SELECT a.issue_row FROM areas a JOIN areas b USING (sample_id, kind)
            WHERE b.issue_row < a.issue_row AND a.model IS DISTINCT FROM b.model
              AND {IOU_SQL} >= {MIN_SAME_ISSUE_IOU}
        )
        QUALIFY {_IS_AREA_SQL} OR row_number() OVER (PARTITION BY object_id ORDER BY issue_row) = 1
        ORDER BY issue_row"""
    return snapshot.query_frame(query, found=issues.with_row_index("issue_row"))


def replace_object_issues(run: Run, issues: pl.DataFrame, selected: pl.DataFrame, label_set: str) -> None:
    """Append the `issues` on the samples in `selected`, and withdraw the stored ones that did not recur."""
    snapshot = run.get_snapshot()
    issues = conform_rows("object_issues", issues).join(selected, on="sample_id", how="semi", maintain_order="left")
    issues = _assign_issue_ids(snapshot, issues.with_columns(label_set=pl.lit(label_set), status=pl.lit("open")))
    query = """
        SELECT issue_id, sample_id, label_set FROM _audited_objects SEMI JOIN selected USING (sample_id)
        ANTI JOIN new_issues USING (issue_id) WHERE label_set = ?"""
    stale_issues = snapshot.query_frame(query, label_set, selected=selected, new_issues=issues)
    run.write("object_issues", pl.concat(conform_rows("object_issues", rows) for rows in (issues, stale_issues)))


def _assign_issue_ids(snapshot: Snapshot, issues: pl.DataFrame) -> pl.DataFrame:
    """An issue keeps its id from one audit to the next, so that a decision on it still applies."""
    query = f"""
        WITH earlier AS (
            SELECT issue_id, sample_id, label_set, kind, {_BOUNDS_SQL} FROM _audited_objects
            UNION SELECT issue_id, sample_id, label_set, kind, {_BOUNDS_SQL} FROM _last_object_verdicts
        ), inherited AS (
            SELECT issue_row, b.issue_id AS earlier_id, {IOU_SQL} AS iou
            FROM (SELECT issue_row, sample_id, label_set, kind, {_BOUNDS_SQL} FROM found WHERE {_IS_AREA_SQL}) a
            JOIN earlier b USING (sample_id, label_set, kind) WHERE iou >= {MIN_SAME_ISSUE_IOU}
            QUALIFY row_number() OVER (PARTITION BY issue_row ORDER BY iou DESC, earlier_id) = 1
                AND row_number() OVER (PARTITION BY earlier_id ORDER BY iou DESC, issue_row) = 1
        ), named AS (
            SELECT found.*, earlier_id, coalesce(earlier_id, object_id || ':' || kind) AS preferred_id,
                   left(md5(concat_ws(' ', sample_id, label_set, region, {", ".join(SUGGESTED_BOX_COLUMNS)})), 16)
                       AS area_hash
            FROM found LEFT JOIN inherited USING (issue_row)
        )
        SELECT * EXCLUDE (issue_row, earlier_id, preferred_id, area_hash) REPLACE (
            if(preferred_id IS NOT NULL AND row_number() OVER claimants = 1, preferred_id, area_hash || ':' || kind)
                AS issue_id)
        FROM named WINDOW claimants AS (PARTITION BY preferred_id ORDER BY earlier_id IS NULL, issue_row)
        ORDER BY issue_row"""
    return snapshot.query_frame(query, found=issues.with_row_index("issue_row"))
