"""`subset`: save, list and remove named selections of a data set's samples."""

from dataclasses import dataclass

import polars as pl

from siftlake.commands.definition import define_command
from siftlake.commands.versions import SubsetOptions
from siftlake.errors import SiftlakeError, format_names, get_choice
from siftlake.lake.runs import read_runs
from siftlake.lake.snapshot import Snapshot, resolve_dataset
from siftlake.lake.sql_guard import build_matching_query, list_subset_names
from siftlake.lake.store import Lake, LakeLike
from siftlake.lake.writing import Run, RunOutcome, begin_run
from siftlake.pipelines.datasets.dataset_scope import open_dataset
from siftlake.pipelines.datasets.sample_ids import resolve_sample_selection
from siftlake.pipelines.datasets.user_sql import create_unknown_subset_error, find_matching_ids, load_subset_ids

MAX_NAME_LENGTH = 100


@dataclass(frozen=True)
class SubsetInfo:
    """One saved subset."""

    dataset: str  # the data set's name
    name: str  # unique within the data set
    frozen: bool  # whether its samples are fixed; a live subset is evaluated on every use
    condition: str | None  # the SQL predicate that selects or selected its samples; None if they were named
    sample_count: int | None  # the current number of samples; None if there is an `error`
    error: str | None = None  # why its condition cannot be evaluated now


@dataclass(frozen=True, kw_only=True)
class SubsetResult(RunOutcome):
    """The result of `subset`."""

    action: str  # save, list or remove
    dataset: str | None  # None if the subsets of all data sets are listed
    subsets: list[SubsetInfo]  # those that were saved, listed or removed
    replaced: SubsetInfo | None = None  # the different, earlier definition of the saved name


def _validate_options(options: SubsetOptions) -> None:
    get_choice("action", options.action, dict.fromkeys(("save", "list", "remove")))
    name = options.name
    if options.action != "list" and name is None:
        raise SiftlakeError(f"`subset {options.action}` needs the name of the subset.")
    if options.action != "save":
        if options.where is not None or options.samples or options.frozen:
            raise SiftlakeError("--where, --subset, --sample and --frozen go only with `subset save`.")
        return
    if not (name and name == name.strip() and name.isprintable() and len(name) <= MAX_NAME_LENGTH):
        raise SiftlakeError(
            f"A subset's name must be 1 to {MAX_NAME_LENGTH} printable characters without surrounding spaces, "
            f"not {name!r}."
        )
    if bool(options.samples) == (options.where is not None):
        raise SiftlakeError("`subset save` needs either --where or --sample. --where true selects every sample.")


@define_command(SubsetOptions, _validate_options)
def subset(lake: LakeLike, options: SubsetOptions) -> SubsetResult:
    """Save the selection `where` or `samples` as `name`, list the saved subsets, or remove one.

    A live subset stores its condition, and is evaluated on every use. A `frozen` one stores the samples that match
    now, and so does one that is given as `samples`. Saving an existing name replaces its definition. Removing a subset
    does not affect its samples, and both can be undone.
    """
    if options.action == "list":
        return _list_subsets(Lake.open(lake), options)
    lake, dataset = open_dataset(lake, options.dataset)
    settings = {"action": options.action, "name": options.name, "where": options.where, "frozen": options.frozen}
    with begin_run(lake, "subset", dataset, settings, ("subsets",), options.progress) as run:
        change_subset = _save_subset if options.action == "save" else _remove_subset
        return run.finish(change_subset(run, str(options.name), options))


def _list_subsets(lake: Lake, options: SubsetOptions) -> SubsetResult:
    runs = read_runs(lake)
    snapshot = Snapshot(lake, runs, options.dataset and resolve_dataset(runs, options.dataset))
    query = "SELECT DISTINCT dataset FROM subsets WHERE name = coalesce(?, name) ORDER BY dataset"
    datasets = snapshot.query_frame(query, options.name)["dataset"]
    if options.name is not None and datasets.is_empty():
        raise create_unknown_subset_error(snapshot, options.name)
    subsets = [info for dataset in datasets for info in _load_subsets(Snapshot(lake, runs, dataset), options.name)]
    return SubsetResult(action="list", dataset=snapshot.dataset, subsets=subsets)


def _load_subsets(snapshot: Snapshot, name: str | None) -> list[SubsetInfo]:
    """Return the subsets of the snapshot's data set, with their current sizes: the one called `name`, or all."""

    def count_samples(subset_name: str) -> tuple[int | None, str | None]:
        try:
            return len(load_subset_ids(snapshot, subset_name)), None
        except SiftlakeError as error:
            return None, str(error)

    query = "SELECT dataset, name, frozen, condition FROM subsets WHERE name = coalesce(?, name) ORDER BY name"
    return [
        SubsetInfo(dataset, subset_name, is_frozen, condition, *count_samples(subset_name))
        for dataset, subset_name, is_frozen, condition in snapshot.query_frame(query, name).iter_rows()
    ]


def _save_subset(run: Run, name: str, options: SubsetOptions) -> SubsetResult:
    snapshot, dataset = run.get_snapshot(), str(run.record.dataset)
    is_frozen = options.frozen or options.where is None
    if is_frozen:
        ids = resolve_sample_selection(snapshot, options.samples, options.where).sort()
    else:
        ids = find_matching_ids(snapshot, str(options.where), enclosing_subsets=(name,))
    saved = SubsetInfo(dataset, name, is_frozen, options.where, len(ids))
    previous = next(iter(_load_subsets(snapshot, name)), None)
    is_unchanged = (
        previous is not None
        and (previous.frozen, previous.condition) == (saved.frozen, saved.condition)
        and (not is_frozen or load_subset_ids(snapshot, name).sort().equals(ids))
    )
    if is_unchanged:
        return SubsetResult(action="save", dataset=dataset, subsets=[saved])
    _write_definition(run, saved, is_removed=False)
    if is_frozen:
        run.write("subset_members", ids.to_frame("sample_id"))
    return SubsetResult(action="save", dataset=dataset, subsets=[saved], replaced=previous)


def _remove_subset(run: Run, name: str, options: SubsetOptions) -> SubsetResult:
    snapshot = run.get_snapshot()
    removed = _load_subsets(snapshot, name)
    if not removed:
        raise create_unknown_subset_error(snapshot, name)
    query = "SELECT name, condition FROM subsets WHERE NOT frozen AND name <> ? ORDER BY name"
    dependent_names = [
        other_name
        for other_name, condition in snapshot.query_frame(query, name).iter_rows()
        if name in list_subset_names(snapshot, build_matching_query(condition))
    ]
    if dependent_names:
        raise SiftlakeError(
            f"The subset {name!r} is used by {format_names(dependent_names)}. Remove or change those subsets first."
        )
    _write_definition(run, removed[0], is_removed=True)
    return SubsetResult(action="remove", dataset=snapshot.dataset, subsets=removed)


def _write_definition(run: Run, info: SubsetInfo, *, is_removed: bool) -> None:
    row = {"dataset": info.dataset, "name": info.name, "condition": info.condition, "frozen": info.frozen}
    run.write("subsets", pl.DataFrame([row | {"removed": is_removed}]))
