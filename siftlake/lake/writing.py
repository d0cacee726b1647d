"""A run in progress, through which every row is written to a lake."""

import json
import secrets
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, fields, is_dataclass, replace
from datetime import UTC, datetime, timedelta
from operator import attrgetter
from typing import Any

import msgspec
import polars as pl

from siftlake.defaults import MAX_SEED
from siftlake.errors import SiftlakeError
from siftlake.lake.deletion_rules import DELETE_VERB
from siftlake.lake.runs import RUN_ROW_SCHEMA, RunRecord, get_run_lock_name, get_table_versions, read_runs
from siftlake.lake.schema import TABLES
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.store import Lake
from siftlake.lake.views_script import write_views_script
from siftlake.lake.write_access import hold_write_access
from siftlake.progress import Progress, ignore_progress
from siftlake.version import VERSION

# Metadata for a list field of an outcome. Every command reads the run history, so long lists are stored truncated.
TRUNCATED_IN_RECORD = {"max_recorded_length": 1000}
LARGE_WRITE_ROW_COUNT = 2000  # in one table

_run_id_collectors = ContextVar[tuple[list[str], ...]]("run_id_collectors", default=())


@dataclass(frozen=True, kw_only=True)
class RunOutcome:
    """The result of a command that may write to the lake."""

    run: str | None = None  # the id of the run to inspect or undo; None if nothing was written
    split_notes: list[str] = field(default_factory=list, compare=False)  # how the command assigned or changed splits


@dataclass(frozen=True, kw_only=True)
class DatasetOutcome(RunOutcome):
    """The result of a command that works on one data set."""

    dataset: str  # the data set's name


class Run:
    """An unfinished run. Create one with `begin_run`."""

    def __init__(self, lake: Lake, all_runs: list[RunRecord], record: RunRecord, resumable: bool) -> None:
        self.lake = lake
        self.all_runs = all_runs  # as of the start of this run, including unfinished ones
        self.history = [run for run in all_runs if run.status == "done" or run.finished_at]  # times are decoded on use
        self._snapshot: Snapshot | None = None
        self._previous = max(
            (run for run in all_runs if (run.verb, run.dataset) == (record.verb, record.dataset)),
            key=attrgetter("started_at"),
            default=None,
        )
        interrupted = self._previous if resumable and self._previous and not self._previous.finished_at else None
        self.resumed = bool(interrupted and interrupted.settings == record.settings)
        self.record = replace(record, id=interrupted.id) if interrupted and self.resumed else record
        self.written_row_counts = self._count_stored_rows() if self.resumed else Counter[str]()  # table -> row count
        self._needs_start_record = resumable and not self.resumed

    def get_snapshot(self, dataset: str | None = None) -> Snapshot:
        """Return `dataset` (by default the run's) as of the start of the run, plus the run's own rows so far."""
        dataset = dataset or self.record.dataset
        if self._snapshot is None or self._snapshot.dataset != dataset:
            current_record = replace(self.record, outputs=dict(self.written_row_counts))
            self._snapshot = Snapshot(self.lake, [*self.history, current_record], dataset, active_run_id=self.record.id)
        return self._snapshot

    def find_reusable_outcome[T: RunOutcome](self, outcome_class: type[T]) -> T | None:
        """Return the outcome of the command's previous run if it is `done` with equal settings, seed and inputs."""
        previous = self._previous
        get_parameters = attrgetter("settings", "seed", "inputs")
        if previous and previous.status == "done" and get_parameters(previous) == get_parameters(self.record):
            return msgspec.convert(previous.outcome, outcome_class)
        return None

    def write(self, table: str, rows: pl.DataFrame, *, in_order: bool = False) -> None:
        """Commit `rows` to `table`. Other readers see them once the run finishes.

        With `in_order`, consecutive rows get increasing `written_at` values, so that views can sort by them.
        """
        if rows.is_empty():
            return
        if self._needs_start_record:
            self.write_record(self.record)
            self._needs_start_record = False
        written_at = pl.lit(datetime.now(UTC)) + pl.duration(microseconds=pl.int_range(pl.len()) * int(in_order))
        self.lake.append(table, rows.with_columns(run=pl.lit(self.record.id), written_at=written_at))
        self.written_row_counts[table] += len(rows)
        self._snapshot = None

    def finish[T: RunOutcome](self, outcome: T, *, even_if_empty: bool = False) -> T:
        """Make the run's rows visible atomically, and return `outcome` with the run's id.

        A run that wrote no rows is not recorded, unless `even_if_empty`.
        """
        if not (self.written_row_counts or self.resumed or even_if_empty):
            return outcome
        write_views_script(self.lake)
        finished_at = datetime.now(UTC)
        if self.history and (last_finished_at := self.history[-1].finished_at):
            # The history keeps its order even if the clock steps back.
            finished_at = max(finished_at, last_finished_at + timedelta(microseconds=1))
        # The unmatched rows of an imported file could name deleted samples again.
        outcome_fields = _serialise(outcome, omits_lists=any(run.verb == DELETE_VERB for run in self.history))
        self.write_record(
            replace(self.record, outputs=dict(self.written_row_counts), outcome=outcome_fields, finished_at=finished_at)
        )
        if not self.lake.overlay:
            for run_ids in _run_id_collectors.get():
                run_ids.append(self.record.id)
            self._update_view_cache()
        return replace(outcome, run=self.record.id)

    def write_record(self, record: RunRecord) -> None:
        """Append `record` to the `runs` table."""
        row = pl.DataFrame([record.row], RUN_ROW_SCHEMA, orient="row")
        self.lake.append("runs", row.with_columns(run="id", written_at=datetime.now(UTC)))

    def _update_view_cache(self) -> None:
        """Update the cached views after a large write, so that the next command does not have to."""
        if tables := [table for table, count in self.written_row_counts.items() if count > LARGE_WRITE_ROW_COUNT]:
            self._snapshot = None
            with suppress(SiftlakeError):  # the run is complete, and the next reader reports the error
                Snapshot(self.lake, read_runs(self.lake), self.record.dataset).update_view_cache(tables)

    def _count_stored_rows(self) -> Counter[str]:
        """Return the number of rows that this run wrote to each table before it was interrupted."""
        snapshot = Snapshot(self.lake, self.history)
        row_counts = {
            table: snapshot.query_value(f"SELECT count(*) FROM _stored_{table} WHERE run = ?", self.record.id)
            for table in TABLES
            if table != "runs"
        }
        return Counter({table: row_count for table, row_count in row_counts.items() if row_count})


@contextmanager
def begin_run(
    lake: Lake,
    verb: str,
    dataset: str | None,
    settings: Mapping[str, object],
    input_tables: Sequence[str],
    progress: Progress = ignore_progress,
    *,
    seed: int | None = None,
    resumable: bool = False,
    undoes: str | None = None,
    lock_timeout_seconds: float = -1,
) -> Iterator[Run]:
    """Start a run of the command `verb`, once no other run of it is active on `dataset`.

    The versions of `input_tables` are recorded. If a `resumable` run is interrupted, the next run
    with equal `settings` continues it and keeps its rows. LockTimeoutError is raised after waiting
    `lock_timeout_seconds` for another run; a negative value waits indefinitely.
    """
    if seed is not None and not 0 <= seed <= MAX_SEED:
        raise SiftlakeError(f"A seed must be from 0 to {MAX_SEED}, not {seed}.")
    lock_name = get_run_lock_name(verb, dataset, settings)
    with lake.lock(lock_name, progress, lock_timeout_seconds), hold_write_access(lake, progress):
        runs = read_runs(lake)
        lake.verify_logs(_sum_written_rows(runs))
        record = RunRecord(
            id=f"{verb}-{secrets.token_hex(5)}",
            verb=verb,
            dataset=dataset,
            status="unfinished",
            settings=json.loads(json.dumps(settings, default=str)),
            seed=seed,
            inputs=get_table_versions(runs, dataset, input_tables) | {"siftlake": VERSION},
            outputs={},
            outcome={},
            undoes=undoes,
            started_at=datetime.now(UTC),
            finished_at=None,
        )
        yield Run(lake, runs, record, resumable)


@contextmanager
def collect_run_ids() -> Iterator[list[str]]:
    """Yield a list that receives the id of each run that this thread finishes in the block."""
    run_ids: list[str] = []
    token = _run_id_collectors.set((*_run_id_collectors.get(), run_ids))
    try:
        yield run_ids
    finally:
        _run_id_collectors.reset(token)


def _serialise(value: Any, omits_lists: bool) -> Any:
    """Convert nested dataclasses to dicts. Fields marked TRUNCATED_IN_RECORD are cut, to nothing if `omits_lists`."""
    if is_dataclass(value):
        field_values = {}
        for item in fields(value):
            field_value = getattr(value, item.name)
            if max_length := item.metadata.get("max_recorded_length"):
                field_value = field_value[: 0 if omits_lists else max_length]
            field_values[item.name] = _serialise(field_value, omits_lists)
        return field_values
    if isinstance(value, dict):
        return {key: _serialise(element, omits_lists) for key, element in value.items()}
    if isinstance(value, list | tuple):
        return [_serialise(element, omits_lists) for element in value]
    return value


def _sum_written_rows(runs: list[RunRecord]) -> Counter[str]:
    row_counts = Counter[str]()
    for run in runs:
        for table, row_count in run.outputs.items():
            row_counts[table] += row_count
    return row_counts
