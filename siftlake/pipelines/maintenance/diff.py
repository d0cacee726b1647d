"""`diff`: list what changed in a lake between two runs."""

from dataclasses import dataclass
from pathlib import Path

import polars as pl

from siftlake.cache_files import write_atomically
from siftlake.commands.base import PathArgument
from siftlake.commands.definition import define_command
from siftlake.commands.versions import DiffOptions
from siftlake.errors import SiftlakeError, check_minimum, get_first_line
from siftlake.formats.tables.csv_escaping import format_safe_csv
from siftlake.lake.comparison import CHANGE_TYPES, STATE_QUERIES, compare_snapshots
from siftlake.lake.runs import read_runs
from siftlake.lake.snapshot import Snapshot, list_datasets, resolve_dataset
from siftlake.lake.store import Lake, LakeLike
from siftlake.pipelines.datasets.user_sql import find_matching_ids

TRANSITION_KINDS = ("label", "split")


@dataclass(frozen=True)
class Change:
    """One difference between two versions of a sample."""

    kind: str  # sample, label, tag, box, mask, split or meta
    change: str  # added, removed or changed
    dataset: str  # the data set's name
    sample_id: str  # the sample's id
    path: str  # the sample's path, in the second version if it is in both
    label_set: str | None  # None for the kinds sample, split and meta
    before: str | None  # the value in the first version; None if it was added
    after: str | None  # the value in the second version; None if it was removed


@dataclass(frozen=True)
class Transition:
    """The samples whose class label or split changed from one value to another."""

    kind: str  # label or split
    label_set: str | None  # None for a split
    before: str  # the value in the first version
    after: str  # the value in the second version
    count: int  # the number of samples


@dataclass(frozen=True, kw_only=True)
class DiffResult:
    """The result of `diff`."""

    dataset: str | None  # None for all data sets
    before: str  # the id of the last run of the first version
    after: str  # the id of the last run of the second version
    change_count: int  # the number of changes, including those beyond `limit`
    sample_count: int  # the number of samples with a change
    counts: dict[str, dict[str, int]]  # kind -> added, removed or changed -> the number of changes
    transitions: list[Transition]  # most frequent first
    changes: list[Change]  # the first `limit`, ordered by kind and path
    output_file: str | None  # the file that holds every change


def _validate_options(options: DiffOptions) -> None:
    check_minimum("--limit", options.limit, 0)
    if options.out is not None and Path(options.out).suffix.lower() not in (".csv", ".parquet"):
        raise SiftlakeError(f"--out must be a .csv or .parquet file, not {options.out}.")


@define_command(DiffOptions, _validate_options)
def diff(lake: LakeLike, options: DiffOptions) -> DiffResult:
    """Compare the lake just after the run `before` with the lake just after the run `after`, or as it is now.

    It covers samples, class labels, tags, boxes, masks, splits and metadata, in every label set. `where` keeps the
    samples that match it in either version. The lake is not modified.
    """
    output_path = _require_new_file(options.out)
    before, after = _open_versions(Lake.open(lake), options)
    sample_ids = None
    if options.where is not None:
        sample_ids = pl.concat([find_matching_ids(snapshot, options.where) for snapshot in (before, after)])
        if sample_ids.is_empty():
            raise SiftlakeError(f"No sample matches {options.where!r} in either version.")
    options.progress("Comparing", 0, 0)
    changes = compare_snapshots(before, after, sample_ids)
    if output_path:
        _write_changes(changes, output_path)
    counts = {(kind, change): count for kind, change, count in changes.group_by("kind", "change").len().iter_rows()}
    return DiffResult(
        dataset=after.dataset,
        before=options.before,
        after=next(run.id for run in reversed(after.runs) if run.finished_at),
        change_count=len(changes),
        sample_count=changes["sample_id"].n_unique(),
        counts={kind: {change: counts.get((kind, change), 0) for change in CHANGE_TYPES} for kind in STATE_QUERIES},
        transitions=_count_transitions(changes),
        changes=[Change(**row) for row in changes.head(options.limit).iter_rows(named=True)],
        output_file=str(output_path) if output_path else None,
    )


def _open_versions(lake: Lake, options: DiffOptions) -> tuple[Snapshot, Snapshot]:
    runs_before, runs_after = read_runs(lake, options.before), read_runs(lake, options.after)
    dataset = options.dataset
    if dataset is not None and dataset not in list_datasets(runs_before):
        resolve_dataset(runs_after, dataset)
    return Snapshot(lake, runs_before, dataset), Snapshot(lake, runs_after, dataset)


def _count_transitions(changes: pl.DataFrame) -> list[Transition]:
    columns = "kind", "label_set", "before", "after"
    rows = changes.filter(pl.col("kind").is_in(TRANSITION_KINDS), change="changed").group_by(columns).len()
    return [Transition(*row) for row in rows.sort(-pl.col("len").cast(pl.Int64), *columns).iter_rows()]


def _require_new_file(file: PathArgument | None) -> Path | None:
    path = None if file is None else Path(file).expanduser().resolve()
    if path and path.exists():
        raise SiftlakeError(f"{path} already exists, and Siftlake never overwrites. Pass a new file as --out.")
    return path


def _write_changes(changes: pl.DataFrame, path: Path) -> None:
    try:
        with write_atomically(path) as file:
            if path.suffix.lower() == ".csv":
                file.write(format_safe_csv(changes).encode())
            else:
                changes.write_parquet(file)
    except OSError as error:
        raise SiftlakeError(f"Could not write to {path}: {error.strerror or get_first_line(error)}.") from error
