"""`check`: verify the lake's tables, originals and model weights."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import polars as pl

from siftlake.commands.definition import define_command
from siftlake.commands.maintenance import CheckOptions
from siftlake.errors import SiftlakeError, get_first_line
from siftlake.lake.commit_log import CommitLog
from siftlake.lake.runs import RunRecord, read_runs
from siftlake.lake.schema import TABLES
from siftlake.lake.snapshot import Snapshot, resolve_dataset
from siftlake.lake.store import Lake, LakeLike
from siftlake.lake.write_access import pause_deletions
from siftlake.media.files import find_file_fault
from siftlake.parallel import map_in_threads
from siftlake.pipelines.datasets.weight_store import find_weight_fault
from siftlake.progress import track_progress

# The sample id, URI and expected hash of every file that a table refers to. A mask's file name is its hash.
FILES_QUERY = """
    SELECT id, uri, content_hash FROM samples UNION ALL SELECT NULL, uri, content_hash FROM videos
    UNION ALL SELECT sample_id, uri, parse_filename(uri, true) FROM masks
    UNION ALL SELECT sample_id, mask, parse_filename(mask, true) FROM predictions WHERE mask IS NOT NULL
    UNION ALL SELECT id, uri, file_hash FROM _scaled_originals
    ORDER BY uri"""
WEIGHT_DIRECTORIES_QUERY = """
    SELECT folder AS directory FROM _model_cards SEMI JOIN models USING (run)
    UNION SELECT outcome->>'folder' FROM runs WHERE verb = 'pretrain' AND status = 'done' ORDER BY 1"""


@dataclass(frozen=True)
class Fault:
    """One integrity failure."""

    what: str  # the table, or the URI of the file or weights directory
    problem: str  # what is wrong with it
    sample_id: str | None = None  # the sample that the file belongs to


@dataclass(frozen=True)
class CheckResult:
    """The result of `check`."""

    ok: bool  # whether no fault was found
    originals: int | None  # the number of files verified; None if damaged tables prevented that
    faults: list[Fault]  # every fault found
    unfinished_deletion: bool = False  # whether an interrupted `delete` is waiting for the next writer to finish it


@define_command(CheckOptions)
def check(lake: LakeLike, options: CheckOptions) -> CheckResult:
    """Verify the lake without modifying it.

    Reads every commit log, compares each table's row counts with the run records, and compares every original, mask
    and weights file with its stored hash.
    """
    lake = Lake.open(lake)
    with pause_deletions(lake, options.progress) as changing_tables:
        result = _check_lake(lake, options, changing_tables)
    return replace(result, unfinished_deletion=bool(changing_tables))


def _check_lake(lake: Lake, options: CheckOptions, changing_tables: set[str]) -> CheckResult:
    """The row counts of `changing_tables` need not match the run records, which a deletion rewrites last."""
    options.progress("Checking tables", 0, 0)
    if faults := _find_log_faults(lake):
        return CheckResult(ok=False, originals=None, faults=faults)
    try:
        runs = read_runs(lake)
    except SiftlakeError as error:
        return CheckResult(ok=False, originals=None, faults=[Fault("table runs", str(error))])
    tables = [table for table in TABLES if table != "runs" and table not in changing_tables]
    if faults := [fault for table in tables for fault in _find_row_count_faults(lake, table, runs)]:
        return CheckResult(ok=False, originals=None, faults=faults)

    snapshot = Snapshot(lake, runs, options.dataset and resolve_dataset(runs, options.dataset))
    files = snapshot.query_frame(FILES_QUERY)
    file_faults = map_in_threads(_find_original_fault, files.iter_rows(), chunk_size=16)
    faults = list(filter(None, track_progress(file_faults, "Checking originals", len(files), options.progress)))
    faults += _find_weight_faults(snapshot)
    return CheckResult(ok=not faults, originals=len(files), faults=faults)


def _find_log_faults(lake: Lake) -> list[Fault]:
    with lake.translate_errors("read"):
        return [
            Fault(f"table {table}", problem)
            for table in TABLES
            for problem in CommitLog(lake.storage, table).find_faults()
        ]


def _find_row_count_faults(lake: Lake, table: str, runs: list[RunRecord]) -> Iterator[Fault]:
    """Compare the rows of `table` with the row count that each finished run recorded."""
    subject = f"table {table}"
    row_counts = Counter[str]()  # by run id
    try:
        with lake.acquire_lease():
            for file in lake.list_table_files(table):
                row_counts.update(dict(pl.read_parquet(file, glob=False)["run"].value_counts().iter_rows()))
    except (SiftlakeError, OSError, pl.exceptions.PolarsError) as error:
        yield Fault(subject, f"cannot be read: {get_first_line(error)}")
        return
    if row_counts and not runs:
        yield Fault(subject, "has rows, but the lake has no record of any run")
    for run in runs:
        expected_count = run.outputs.get(table, 0)
        if run.finished_at and row_counts[run.id] != expected_count:
            yield Fault(subject, f"has {row_counts[run.id]} rows of {run.id}, which wrote {expected_count}")


def _find_original_fault(file_row: tuple[str | None, str, str]) -> Fault | None:
    sample_id, uri, content_hash = file_row
    problem = find_file_fault(uri, content_hash)
    return Fault(uri, problem, sample_id) if problem else None


def _find_weight_faults(snapshot: Snapshot) -> Iterator[Fault]:
    for directory in snapshot.query_frame(WEIGHT_DIRECTORIES_QUERY)["directory"].drop_nulls():
        if problem := find_weight_fault(snapshot.lake, directory):
            yield Fault(snapshot.lake.get_uri(directory), problem)
