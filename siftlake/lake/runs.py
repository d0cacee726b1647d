"""The run history, which determines the rows that a lake shows.

A row is visible when its run has finished and is not undone. A run finishes with one commit to the `runs` table,
so a crash between any two commits leaves the visible state unchanged.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import polars as pl

from siftlake.errors import SiftlakeError, get_first_line
from siftlake.lake.schema import INT, SHARED_TABLES, SUPERVISOR_LOCK_NAMES, TABLES, TEXT, Columns
from siftlake.lake.store import Lake

JSON_FIELDS = ("settings", "inputs", "outputs", "outcome")
RUN_ROW_SCHEMA: Columns = {
    **dict.fromkeys(("id", "verb", "dataset", "status", "undoes", *JSON_FIELDS), TEXT),
    **dict.fromkeys(("seed", "started_at", "finished_at"), INT),
}
_ROW_INDICES = {name: index for index, name in enumerate(RUN_ROW_SCHEMA)}
_EPOCH = datetime.fromtimestamp(0, UTC)


@dataclass(frozen=True)
class RunRecord:
    """One execution of a command that wrote to the lake."""

    id: str  # the command's name and a random suffix
    verb: str  # the command's name
    dataset: str | None  # None if the run applies to every data set
    # `unfinished` is running or interrupted. Only a run that supervises other runs can be `failed` or `killed`.
    status: Literal["done", "undone", "unfinished", "failed", "killed"]
    settings: dict[str, Any]  # the options that determine the result
    seed: int | None  # None if the command uses no randomness
    inputs: dict[str, str]  # table -> the version that was read
    outputs: dict[str, int]  # table -> the number of rows written
    outcome: dict[str, Any]  # the fields of the command's result
    undoes: str | None  # the id of the run that this one undoes
    started_at: datetime  # in UTC
    finished_at: datetime | None  # None while the run is unfinished

    def affects_dataset(self, dataset: str | None) -> bool:
        """Return whether the run applies to `dataset`. On either side, None means every data set."""
        return None in (dataset, self.dataset) or dataset == self.dataset

    @cached_property
    def row(self) -> tuple[object, ...]:
        """The values for RUN_ROW_SCHEMA, with times in microseconds since the epoch."""
        json_texts = (json.dumps(getattr(self, name), default=str) for name in JSON_FIELDS)
        times = (time and round(time.timestamp() * 1e6) for time in (self.started_at, self.finished_at))
        return self.id, self.verb, self.dataset, self.status, self.undoes, *json_texts, self.seed, *times

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """Decode a field of a stored record on first use. A command needs few fields of a long history."""
            if name not in _ROW_INDICES:
                raise AttributeError(name)
            value = self.row[_ROW_INDICES[name]]
            if name in JSON_FIELDS:
                value = json.loads(value)
            elif name.endswith("_at") and value is not None:
                value = _EPOCH + timedelta(0, 0, value)
            vars(self)[name] = value
            return value


class _ParsedRunsTable(NamedTuple):
    files: set[str]
    rows: pl.DataFrame  # the latest row of each run
    records: list[RunRecord]  # one for each of `rows`


def read_runs(lake: Lake, as_of: str | None = None) -> list[RunRecord]:
    """Return the finished runs in the order that they finished, followed by the unfinished ones.

    With `as_of`, the list ends at the run with that id.
    """
    runs = _load_records(lake)
    if overlay := lake.overlay:
        runs = [run for run in runs if overlay.includes_run(run.id)]
    if as_of is not None:
        runs = runs[: _find_run_index(runs, as_of) + 1]
    undone_ids: set[str] = set()
    for index in reversed(range(len(runs))):
        run = runs[index]
        if run.id in undone_ids:  # so an undo that was itself undone has no effect
            runs[index] = replace(run, status="undone")
        elif run.undoes and run.finished_at:
            undone_ids.add(run.undoes)
        elif run.verb in SUPERVISOR_LOCK_NAMES:
            runs[index] = _resolve_supervisor_status(lake, run)
    return runs


def find_run(runs: Sequence[RunRecord], run_id: str) -> RunRecord:
    """Return the finished run with the id `run_id`. Raise SiftlakeError if there is none."""
    return runs[_find_run_index(runs, run_id)]


def filter_completed_runs(runs: Iterable[RunRecord], verb: str, dataset: str | None) -> list[RunRecord]:
    """Return the runs of the command `verb` on `dataset` whose status is `done`, in their order in `runs`."""
    return [run for run in runs if (run.verb, run.dataset, run.status) == (verb, dataset, "done")]


def get_table_versions(runs: Sequence[RunRecord], dataset: str | None, tables: Iterable[str]) -> dict[str, str]:
    """Return a version string for each of `tables` that a visible run has written for `dataset`.

    A version is the id of the last such run and a digest of the ids of all of them, so any write or undo changes it.
    """
    writer_ids: dict[str, list[str]] = {table: [] for table in tables}
    for run in runs:
        if run.status != "done":
            continue
        for table in run.outputs:
            if table in writer_ids and (table in SHARED_TABLES or run.affects_dataset(dataset)):
                writer_ids[table].append(run.id)
    return {
        table: f"{run_ids[-1]}/{hashlib.sha256(' '.join(run_ids).encode()).hexdigest()[:8]}"
        for table, run_ids in writer_ids.items()
        if run_ids
    }


def get_run_lock_name(verb: str, dataset: str | None, settings: Mapping[str, Any]) -> str:
    """Return the name of the lock that a run holds from start to finish."""
    if verb in SUPERVISOR_LOCK_NAMES:
        return SUPERVISOR_LOCK_NAMES[verb].format_map(settings)
    return f"{verb} of {dataset}"


def _resolve_supervisor_status(lake: Lake, run: RunRecord) -> RunRecord:
    """Return `run` with the status in its outcome, or as `killed` if it is unfinished and its lock is free."""
    if run.finished_at:
        return replace(run, status=run.outcome["status"])
    with suppress(SiftlakeError), lake.lock(get_run_lock_name(run.verb, run.dataset, run.settings), timeout_seconds=0):
        return replace(run, status="killed")
    return run


def _find_run_index(runs: Sequence[RunRecord], run_id: str) -> int:
    for index, run in enumerate(runs):
        if run.id == run_id and run.finished_at:
            return index
    raise SiftlakeError(f"This lake has no finished run {run_id!r}. `siftlake history` lists the runs.")


def _load_records(lake: Lake) -> list[RunRecord]:
    with lake.acquire_lease():
        files = set(lake.list_table_files("runs"))
        table: _ParsedRunsTable | None = lake.cache.state.get("runs")
        if table is None:
            table = _ParsedRunsTable(set(), pl.DataFrame(schema=TABLES["runs"]), [])
        if files != table.files:
            table = _update_runs_table(table, files)
            lake.cache.state.put("runs", table)
            lake.cache.state.put("run rows", (table.records, _encode_rows(table.rows)))
    return table.records.copy()


def _update_runs_table(cached: _ParsedRunsTable, files: set[str]) -> _ParsedRunsTable:
    """Return the table that `files` hold, reading only the files and parsing only the rows that `cached` lacks."""
    if cached.files <= files:
        rows = _merge_run_rows(cached.rows, files - cached.files)
    else:  # compaction has replaced files
        rows = _merge_run_rows(cached.rows.clear(), files)
    if not cached.records:
        return _ParsedRunsTable(files, rows, list(_parse_records(rows)))
    key = "run", "written_at"
    cached_indices = rows.join(cached.rows.select(key).with_row_index(), on=key, how="left", maintain_order="left")
    new_records = _parse_records(rows.filter(cached_indices["index"].is_null()))
    records = [
        next(new_records) if index is None else cached.records[index] for index in cached_indices["index"].to_list()
    ]
    return _ParsedRunsTable(files, rows, records)


def _merge_run_rows(known_rows: pl.DataFrame, new_files: set[str]) -> pl.DataFrame:
    """Return one row per run in history order: its latest finished row, or else its latest row."""
    try:
        new_rows = [pl.read_parquet(sorted(new_files), glob=False, hive_partitioning=False)] if new_files else []
        rows = pl.concat([known_rows, *new_rows], rechunk=True).sort("written_at")
    except (OSError, pl.exceptions.PolarsError) as error:
        raise SiftlakeError(
            f"The lake's runs table is damaged: {get_first_line(error)}. Restore it from a copy."
        ) from error
    is_finished = pl.col("finished_at").is_not_null()
    rows = rows.filter(is_finished | ~pl.col("run").is_in(pl.col("run").filter(is_finished).implode()))
    return rows.unique("run", keep="last").sort("finished_at", "started_at", "run", nulls_last=True)


def _encode_rows(rows: pl.DataFrame) -> pl.DataFrame:
    """Return stored `rows` in RUN_ROW_SCHEMA."""
    status = pl.when(pl.col("finished_at").is_null()).then(pl.lit("unfinished")).otherwise(pl.lit("done"))
    return rows.with_columns(id="run", status=status).select(*RUN_ROW_SCHEMA).cast(pl.Schema(RUN_ROW_SCHEMA))


def _parse_records(rows: pl.DataFrame) -> Iterator[RunRecord]:
    """Yield a record for each stored row, with the fields that every command reads from all records."""
    parse_outputs = cache(json.loads)  # most runs have the same
    for row in _encode_rows(rows).iter_rows():
        record = object.__new__(RunRecord)
        run_id, verb, dataset, status, undoes, _, _, outputs, *_ = row
        vars(record).update(
            row=row, id=run_id, verb=verb, dataset=dataset, status=status, undoes=undoes, outputs=parse_outputs(outputs)
        )
        yield record
