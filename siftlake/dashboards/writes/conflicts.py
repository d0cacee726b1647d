"""Detection of the samples that someone else has changed since they were shown."""

from collections.abc import Iterable, Sequence

import polars as pl

from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.lake.runs import RunRecord
from siftlake.lake.snapshot import Snapshot
from siftlake.tasks import ANNOTATION_TASK_SPECS

EXCLUSION = "exclusion"
# What can change in a sample -> the table that stores it, and the predicate for its rows.
CHANGE_SOURCES = {
    **{
        task: (spec.table, "source <> 'model'" + ("" if spec.has_class_label else f" AND task = '{task}'"))
        for task, spec in ANNOTATION_TASK_SPECS.items()
    },
    EXCLUSION: ("skips", "label_set IS NULL"),
}


def find_conflicts(
    view: DatasetView, sample_ids: Sequence[str], version: int, annotator: str, aspects: Iterable[str]
) -> pl.DataFrame:
    """Return `sample_id` and `annotator` for each change to `sample_ids` by someone else since `version`.

    `aspects` are the keys of CHANGE_SOURCES to check. `annotator` is null for an import without an annotator.
    """

    def query_changes(snapshot: Snapshot) -> pl.DataFrame:
        new_runs = _list_runs_visible_since(snapshot.runs, version)
        other_runs = [run for run in new_runs if run.settings.get("annotator") != annotator]
        queries = [
            f"""SELECT sample_id, annotator FROM _{table} SEMI JOIN requested USING (sample_id)
                WHERE run IN $1 AND coalesce(label_set = $2, true) AND {predicate}"""
            for table, predicate in map(CHANGE_SOURCES.__getitem__, aspects)
            if any(table in run.outputs for run in other_runs)
        ]
        if not queries:
            return pl.DataFrame(schema={"sample_id": pl.String, "annotator": pl.String})
        requested = pl.DataFrame({"sample_id": sample_ids}, {"sample_id": pl.String})
        run_ids = [run.id for run in other_runs]
        return snapshot.query_frame(" UNION ALL ".join(queries), run_ids, view.label_set, requested=requested)

    return view.read_snapshot(query_changes)


def _list_runs_visible_since(runs: list[RunRecord], version: int) -> list[RunRecord]:
    """Return the visible runs after the first `version` runs, and the earlier runs that those have restored."""
    affected_ids = {run.id for run in runs[version:]}
    for run in reversed(runs):
        if run.undoes and run.id in affected_ids:
            affected_ids.add(run.undoes)
    return [run for run in runs if run.id in affected_ids and run.status == "done"]
