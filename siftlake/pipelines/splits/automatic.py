"""Assigns groups and splits to new samples by the stored plan. Every command that fits or selects does this first."""

from dataclasses import dataclass

import polars as pl

from siftlake import defaults
from siftlake.lake.queries import get_active_encoder
from siftlake.lake.runs import filter_completed_runs, get_table_versions
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.store import Lake
from siftlake.lake.writing import DatasetOutcome, Run, begin_run
from siftlake.pipelines.datasets.dataset_scope import POOL_TABLES
from siftlake.pipelines.splits.assignment import SplitRequest, assign_splits, find_regrouped_ids
from siftlake.pipelines.splits.class_coverage import cover_missing_classes
from siftlake.pipelines.splits.grouping import load_grouping
from siftlake.pipelines.splits.plan import load_split_fractions, load_split_plan
from siftlake.progress import Progress

GROUPING_INPUT_TABLES = ("samples", "locations", "vectors", "encoders", "meta")


@dataclass(frozen=True, kw_only=True)
class SplitAssignmentResult(DatasetOutcome):
    group_columns: list[str]


def assign_missing_splits(
    lake: Lake, dataset: str, label_set: str, seed: int, progress: Progress, allows_unembedded: bool = False
) -> list[str]:
    """Bring groups and splits up to date in a run of their own, and return notes for the caller's `split_notes`.

    With `allows_unembedded`, the samples of a data set without an encoder are grouped by their pixels alone.
    """
    with begin_run(lake, "split", dataset, {"label_set": label_set}, POOL_TABLES, progress, seed=seed) as run:
        notes: list[str] = []
        group_columns: list[str] = []
        must_record = False
        if not _is_up_to_date(run):
            request = prepare_split_request(run.get_snapshot(), _find_new_ids(run.get_snapshot(), allows_unembedded))
            group_columns = request.grouping.columns
            must_assign = len(request.new_ids) > 0 or _has_encoder_changed(run)
            if must_assign or len(request.regrouped_ids):
                progress("Grouping near-duplicates", 0, 0)
                notes = assign_splits(run, request, label_set, seed)
            # With a run on record, the next command need not read the group columns again.
            must_record = must_assign or (bool(group_columns) and _has_groups(run))
        notes += cover_missing_classes(run, label_set, seed)
        result = SplitAssignmentResult(dataset=dataset, group_columns=group_columns, split_notes=notes)
        run.finish(result, even_if_empty=must_record)
        return notes


def update_splits(run: Run, label_set: str) -> list[str]:
    """Adapt the existing splits to the metadata and labels that `run` has written, and return notes on the changes.

    The changes belong to `run`, so undoing it restores the earlier splits.
    """
    notes: list[str] = []
    if not _has_groups(run):
        return notes
    if run.written_row_counts["meta"] or run.written_row_counts["splits"]:
        request = prepare_split_request(run.get_snapshot(), pl.Series("id", [], pl.String))
        if len(request.regrouped_ids):
            notes = assign_splits(run, request, label_set, defaults.SEED)
    if run.written_row_counts["labels"] or run.written_row_counts["annotations"]:
        notes += cover_missing_classes(run, label_set, defaults.SEED)
    return notes


def prepare_split_request(snapshot: Snapshot, new_ids: pl.Series) -> SplitRequest:
    """Return the request that assigns `new_ids` by the stored plan, and regroups the samples that need it."""
    grouping = load_grouping(snapshot)
    return SplitRequest(
        grouping,
        load_split_fractions(snapshot),
        new_ids,
        find_regrouped_ids(snapshot, grouping, new_ids),
        fills_empty_splits=load_split_plan(snapshot) is not None,
    )


def _has_groups(run: Run) -> bool:
    return bool(get_table_versions(run.history, run.record.dataset, ["groups"]))


def _has_encoder_changed(run: Run) -> bool:
    """Return whether the encoder has changed since the last assignment; a new one may reveal more duplicates."""
    split_runs = filter_completed_runs(run.history, "split", run.record.dataset)
    return bool(split_runs) and run.record.inputs.get("encoders") not in (None, split_runs[-1].inputs.get("encoders"))


def _is_up_to_date(run: Run) -> bool:
    """Return whether the run history alone shows that no sample or metadata has arrived since the last assignment."""
    dataset_runs = (record for record in reversed(run.history) if record.affects_dataset(run.record.dataset))
    last = next(
        (record for record in dataset_runs if (record.undoes or record.id).startswith(("split-", "undo-"))), None
    )
    if not (last and last.verb == "split" and "group_columns" in last.outcome):  # releases to 0.4 detected no columns
        return False
    return all(last.inputs.get(table) == run.record.inputs.get(table) for table in GROUPING_INPUT_TABLES)


def _find_new_ids(snapshot: Snapshot, allows_unembedded: bool) -> pl.Series:
    """Return the embedded samples that lack a group or split. Without a vector, their duplicates are not known yet."""
    has_vector = "JOIN encoders USING (dataset) SEMI JOIN _vectors USING (content_hash, encoder)"
    return snapshot.query_frame(f"""
        SELECT id FROM _present s {"" if allows_unembedded and not get_active_encoder(snapshot) else has_vector}
        ANTI JOIN (FROM _groups SEMI JOIN _current_splits USING (sample_id)) g ON g.sample_id = s.id
        ANTI JOIN _parents p ON p.sample_id = s.id""")["id"]
