"""Summaries of the commands that maintain and serve a whole lake."""

from __future__ import annotations

from typing import TYPE_CHECKING

from siftlake.cli.formatting import Lines, SummaryContext, format_list, format_table, pluralise

if TYPE_CHECKING:
    from siftlake.dashboards.server import UiResult
    from siftlake.lake.runs import RunRecord
    from siftlake.pipelines.maintenance.check import CheckResult
    from siftlake.pipelines.maintenance.compact import CompactResult
    from siftlake.pipelines.maintenance.history import HistoryResult
    from siftlake.pipelines.maintenance.undo import UndoResult


def format_history(result: HistoryResult, context: SummaryContext) -> Lines:
    rows = [
        (run.id, f"{run.started_at:%Y-%m-%d %H:%M:%S}", run.dataset or "", run.status, _describe_outputs(run))
        for run in result.runs
    ]
    yield format_table(["run", "started (UTC)", "dataset", "status", "rows written"], rows)


def _describe_outputs(run: RunRecord) -> str:
    if run.undoes:
        return f"undoes {run.undoes}"
    if run.verb == "delete":
        return f"deleted {pluralise(run.outcome['samples'], 'sample')}"
    return ", ".join(f"{row_count:,} {table}" for table, row_count in run.outputs.items())


def format_undo(result: UndoResult, context: SummaryContext) -> Lines:
    yield f"Reverted {result.undone}. To restore it: {context.format_command('undo', str(result.run))}"


def format_check(result: CheckResult, context: SummaryContext) -> Lines:
    if result.unfinished_deletion:
        yield (
            "A deletion was interrupted, so its data is still stored and its tables' row counts were not compared. "
            f"Any command that writes finishes it, such as: {context.format_command('compact')}"
        )
    if result.ok:
        yield f"No faults found. Verified every table and {pluralise(result.originals or 0, 'original file')}."
        return
    yield f"Found {pluralise(len(result.faults), 'fault')}:"
    yield from format_list(f"{fault.what}: {fault.problem}" for fault in result.faults)
    if result.originals is None:
        yield "The original files were not verified. Repair the tables first."
    else:
        yield "If files have moved, ingest their directory again. Add --prune to remove the samples of deleted files."


def format_compact(result: CompactResult, context: SummaryContext) -> Lines:
    size_before, size_after = (f"{size / 2**20:,.1f} MiB" for size in (result.bytes_before, result.bytes_after))
    yield (
        f"Merged {pluralise(result.files_before, 'table file')} ({size_before}) "
        f"into {result.files_after:,} ({size_after})."
    )
    if not result.reclaimed:
        yield "A reader may still be using the replaced files. A later compaction deletes them once they are a day old."


def format_ui(result: UiResult, context: SummaryContext) -> Lines:
    yield f"The dashboard at {result.url} has stopped."
