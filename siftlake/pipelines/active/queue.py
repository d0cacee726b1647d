"""Writes a round of picks to the labelling queue, and assigns picks to annotators."""

from datetime import timedelta

import polars as pl

from siftlake.lake.schema import REVIEW_REASONS, TAG_ISSUE_KIND
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.writing import Run
from siftlake.tasks import TAG

CLAIM_TIMEOUT = timedelta(days=2)


def queue_round(run: Run, snapshot: Snapshot, picks: pl.DataFrame, label_set: str, annotator: str | None) -> None:
    """Append `picks` as the next round. It has `id`, `reason` and optionally `label` and `confidence`, best first."""
    if picks.is_empty():
        return
    query = "SELECT max(round) FROM _picks SEMI JOIN _located ON id = sample_id WHERE label_set = ?"
    last_round = snapshot.query_value(query, label_set) or 0
    ranked_picks = picks.with_row_index("rank", 1)
    run.write("picks", ranked_picks.with_columns(sample_id="id", round=last_round + 1, label_set=pl.lit(label_set)))
    if "label" in picks.columns:
        run.write("suggestions", picks.drop_nulls("label").with_columns(sample_id="id"))
    if annotator:
        _write_claims(run, picks["id"], label_set, annotator)


def claim_queued_samples(
    run: Run, queued: pl.DataFrame, max_count: int, label_set: str, annotator: str
) -> pl.DataFrame:
    """Assign to `annotator` up to `max_count` rows of `queued` whose claim is missing or expired, and return them."""
    is_available = (pl.col("claimed_at") < run.record.started_at - CLAIM_TIMEOUT).fill_null(True)
    claimed = queued.filter(is_available, pl.col("annotator").ne_missing(annotator)).head(max_count)
    _write_claims(run, claimed["id"], label_set, annotator)
    return claimed


def select_suspect_labels(
    run: Run, sample_filter: pl.Expr, max_count: int, label_set: str, task: str | None
) -> pl.DataFrame:
    """Return `id` and `reason` for the `max_count` highest-scoring label issues that match `sample_filter`.

    For the `task` tag, they are the issues of tags.
    Each open issue gets the verdict `queue`, so that the annotator's next label resolves it.
    """
    if not max_count:
        return pl.DataFrame(schema={"id": pl.String, "reason": pl.String})
    kind, view = (TAG_ISSUE_KIND, "_tag_sets") if task == TAG else ("label", "_class_labels")
    issues = run.get_snapshot().query_frame(
        f"""
        SELECT sample_id AS id, sample_id, kind, label_set, 'queue' AS action, suggestion AS label, score, status
        FROM issues SEMI JOIN (FROM {view} WHERE source NOT IN ('review', 'model')) USING (sample_id, label_set)
        ANTI JOIN skips USING (sample_id)
        WHERE kind = ? AND label_set = ? AND status IN ('open', 'withheld', 'queued') ORDER BY score DESC, id""",
        kind,
        label_set,
    )
    issues = issues.filter(sample_filter).head(max_count)
    run.write("verdicts", issues.filter(status="open"))
    return issues.select("id", reason=pl.lit(REVIEW_REASONS[kind]))


def select_unsure_frames(
    snapshot: Snapshot, sample_filter: pl.Expr, max_count: int, label_set: str, task: str | None
) -> pl.DataFrame:
    """Return `id` and `reason` for up to `max_count` unannotated frames at which `propose --from frames` stopped."""
    query = """
        SELECT DISTINCT id, path, 'propagation from a labelled frame became unsure here' AS reason
        FROM proposals ANTI JOIN (FROM _annotated WHERE usable) USING (sample_id, label_set, task)
        ANTI JOIN (FROM skips WHERE coalesce(label_set = $1, true)) USING (sample_id) JOIN _present ON id = sample_id
        WHERE status = 'unsure' AND label_set = $1 AND task = coalesce($2, task) ORDER BY path, id"""
    if not snapshot.list_writes("proposals"):
        return pl.DataFrame(schema={"id": pl.String, "reason": pl.String})
    return snapshot.query_frame(query, label_set, task).filter(sample_filter).head(max_count).drop("path")


def load_propagated_ids(snapshot: Snapshot, label_set: str, task: str | None) -> pl.Series:
    """Return the frames that have a proposal which can be accepted in bulk, and so need no labelling."""
    query = """
        SELECT sample_id FROM proposals ANTI JOIN (FROM _current_splits WHERE split <> 'train') USING (sample_id)
        WHERE status = 'pending' AND method = 'frames' AND label_set = ? AND task = coalesce(?, task)"""
    if not snapshot.list_writes("proposals"):
        return pl.Series(dtype=pl.String)
    return snapshot.query_frame(query, label_set, task)["sample_id"]


def _write_claims(run: Run, sample_ids: pl.Series, label_set: str, annotator: str) -> None:
    claims = sample_ids.to_frame("sample_id").with_columns(label_set=pl.lit(label_set), annotator=pl.lit(annotator))
    run.write("claims", claims)
