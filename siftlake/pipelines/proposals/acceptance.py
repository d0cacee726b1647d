"""Accepting and rejecting proposals in bulk."""

from dataclasses import dataclass

import polars as pl

from siftlake.commands.active import AcceptOptions
from siftlake.lake.schema import BASE_RUN_SEPARATOR
from siftlake.lake.writing import Run
from siftlake.pipelines.datasets.dataset_scope import HOLDOUT_SPLITS, build_selection_filter

# An accepted annotation keeps the COCO fields of the image.
UNDECIDED_PROPOSALS_QUERY = """
    SELECT p.*, sample_id AS id, split, native,
           (split = 'excluded' OR sample_id IN (
               SELECT sample_id FROM queue WHERE label_set = $1
               UNION ALL SELECT sample_id FROM skips WHERE label_set = $1)) IS true AS is_queued_or_skipped
    FROM _current_proposals p JOIN (SELECT id AS sample_id, split FROM samples) USING (sample_id)
    LEFT JOIN (SELECT sample_id, label_set, task, native FROM _every_annotation WHERE current)
    USING (sample_id, label_set, task)
    WHERE label_set = $1 AND method = $2 AND task = coalesce($3, task)
      AND status IN ('pending', 'unsure')"""


@dataclass(frozen=True, kw_only=True)
class DecisionCounts:
    """The outcome of accepting or rejecting proposals. Each number counts samples."""

    rejected: bool  # whether the decision was to reject
    decided: int  # proposals that were accepted, or rejected
    objects: int  # objects in them
    masks: int  # those of them that are a mask
    held_out: int = 0  # left because they are in val or test
    unsure: int = 0  # left because propagation stopped there
    queued: int = 0  # left because their sample is in a queue, or was skipped


def decide_proposals(run: Run, options: AcceptOptions) -> DecisionCounts:
    """Reject the selected proposals, or store them as annotations whose source is `model`."""
    snapshot = run.get_snapshot()
    proposals = snapshot.query_frame(UNDECIDED_PROPOSALS_QUERY, options.label_set, options.source, options.task)
    proposals = proposals.filter(build_selection_filter(snapshot, options.where))
    remaining_counts = {}
    if options.reject:
        table, rows = "proposals", proposals.with_columns(rejected=True)
    else:
        obstacles = {
            "unsure": pl.col("status") == "unsure",
            "held_out": pl.col("split").is_in(HOLDOUT_SPLITS).fill_null(False),
            "queued": pl.col("is_queued_or_skipped"),
        }
        for name, obstacle in obstacles.items():
            remaining_counts[name] = len(proposals.filter(obstacle))
            proposals = proposals.remove(obstacle)
        origin = pl.concat_str("run", "base_run", separator=BASE_RUN_SEPARATOR, ignore_nulls=True)
        provenance = {"source": pl.lit("model"), "annotator": pl.lit(options.annotator, pl.String), "origin": origin}
        table, rows = "annotations", proposals.with_columns(usable=True, **provenance)
    if not options.dry_run:
        run.write(table, rows)
    object_count = int(rows["objects"].list.len().sum())
    return DecisionCounts(
        rejected=options.reject, decided=len(rows), objects=object_count, masks=rows["mask"].count(), **remaining_counts
    )
