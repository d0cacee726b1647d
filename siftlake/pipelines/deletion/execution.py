"""Execution of a deletion plan, up to the journal that commits it."""

import json
import secrets
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

import polars as pl

from siftlake import s3
from siftlake.lake.deletion_journal import Journal, TableChange
from siftlake.lake.deletion_rules import DELETE_VERB, EntryRule, list_entries
from siftlake.lake.runs import RUN_ROW_SCHEMA, RunRecord
from siftlake.lake.schema import TABLES, conform_rows
from siftlake.lake.sheet_filter import filter_sheet
from siftlake.lake.storage import LocalStorage
from siftlake.lake.store import Lake
from siftlake.pipelines.deletion.plan import DeletionPlan
from siftlake.progress import Progress, track_progress
from siftlake.version import VERSION

# Samples disappear with the first commit, and the last one records the deletion.
COMMIT_ORDER = sorted(TABLES, key=lambda table: (table == "runs", table != "samples"))
SOURCE_SETTINGS = ("source", "labels", "file")  # of the runs that read users' files


def stage_deletion(
    lake: Lake, runs: list[RunRecord], plan: DeletionPlan, outcome: Mapping[str, Any], progress: Progress
) -> tuple[str, Journal]:
    """Write the new data files, and return the id of the deletion's run with the journal that would commit them.

    The run records `outcome` and nothing else: its condition could name a person.
    """
    started_at = datetime.now(UTC)
    run_id = f"{DELETE_VERB}-{secrets.token_hex(5)}"
    # Appending also creates a missing table. These rows are invisible until the run is recorded.
    tombstones = plan.build_tombstones()
    lake.append("deletions", tombstones.with_columns(run=pl.lit(run_id), written_at=started_at))
    class_lists = plan.rewrites["class_lists"]
    if len(class_lists.new_rows) and not lake.storage.table_exists(class_lists.table):
        lake.append(class_lists.table, class_lists.new_rows.clear())

    with lake.translate_errors("write to"):
        tables = track_progress(COMMIT_ORDER[:-1], "Rewriting tables", len(COMMIT_ORDER) - 1, progress)
        changes = list(filter(None, (plan.rewrites[table].stage_files() for table in tables)))
        targets = plan.targets
        finish_times = [run.finished_at + timedelta(microseconds=1) for run in runs if run.finished_at]
        record = RunRecord(
            id=run_id,
            verb=DELETE_VERB,
            dataset=plan.redactor.get_pseudonym(targets.dataset) if targets.where is None else targets.dataset,
            status="done",
            settings={},
            seed=None,
            inputs={"siftlake": VERSION},
            # A changed table is listed without rows, so that its version changes.
            outputs={change.table: 0 for change in changes} | {"deletions": len(tombstones)},
            outcome=dict(outcome),
            undoes=None,
            started_at=started_at,
            finished_at=max([datetime.now(UTC), *finish_times]),
        )
        changes += filter(None, [_stage_runs_table(runs, plan, changes, record)])
        _filter_sheets(lake, plan)
        _delete_source_mirrors(lake, [run for run in runs if run.dataset == targets.dataset])
    return run_id, Journal(changes, plan.stored_files)


def _stage_runs_table(
    runs: list[RunRecord], plan: DeletionPlan, changes: list[TableChange], record: RunRecord
) -> TableChange | None:
    """Add `record`, and give each finished run the row counts that it has after `changes`."""
    row_counts = {change.table: plan.rewrites[change.table].count_rows_by_run() for change in changes}
    new_outputs = {}
    for run in runs:
        # An earlier deletion keeps its entries without rows.
        counts = {table: count for table, count in run.outputs.items() if table not in row_counts or not count}
        counts |= {table: by_run[run.id] for table, by_run in row_counts.items() if run.id in by_run}
        if run.finished_at and counts != run.outputs:
            new_outputs[run.id] = json.dumps(counts)
    table = plan.rewrites["runs"]
    if new_outputs:
        outputs = pl.col("run").replace_strict(new_outputs, default=pl.col("outputs"))
        table.edits["outputs"] = pl.when(pl.col("finished_at").is_null()).then("outputs").otherwise(outputs)
    row = pl.DataFrame([record.row], RUN_ROW_SCHEMA, orient="row")
    table.new_rows = conform_rows("runs", row.with_columns(run="id", written_at=datetime.now(UTC)))
    return table.stage_files()


def _filter_sheets(lake: Lake, plan: DeletionPlan) -> None:
    """Filter the stored sheets and, for a lake on S3, their local copies, which may have been filled in."""
    deleted_ids = set(plan.targets.samples["id"])
    for storage in [lake.storage, *([LocalStorage(lake.root)] if s3.is_url(lake.address) else [])]:
        for name in (name for entry in list_entries(EntryRule.FILTER_SHEETS) for name in storage.list_files(entry)):
            data = storage.read_file(name) or b""
            filtered = filter_sheet(data, deleted_ids.__contains__, plan.redactor.class_renames)
            if filtered is None:
                storage.delete_file(name)
            elif filtered != data:
                storage.write_file(name, filtered)


def _delete_source_mirrors(lake: Lake, runs: list[RunRecord]) -> None:
    """Delete this machine's cached copies of the annotation files and masks that `runs` read from S3."""
    urls = {str(url) for run in runs for name in SOURCE_SETTINGS if s3.is_url(url := run.settings.get(name))}
    for mirror_path in map(s3.get_mirror_path, urls):
        for path in [mirror_path, *mirror_path.rglob("*")]:
            if path.is_file() and not path.is_relative_to(lake.root):
                path.unlink(missing_ok=True)
