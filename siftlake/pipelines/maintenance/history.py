"""`history`: list the lake's runs."""

from dataclasses import dataclass

from siftlake.commands.definition import define_command
from siftlake.commands.maintenance import HistoryOptions
from siftlake.errors import get_choice
from siftlake.lake.runs import RunRecord, read_runs
from siftlake.lake.store import Lake, LakeLike


@dataclass(frozen=True)
class HistoryResult:
    """The result of `history`."""

    runs: list[RunRecord]  # finished runs from oldest to newest, then unfinished runs


@define_command(HistoryOptions)
def history(lake: LakeLike, options: HistoryOptions) -> HistoryResult:
    """Return the record of every run, with its settings, its status and the rows that it wrote."""
    runs = read_runs(Lake.open(lake))
    if options.dataset is None:
        return HistoryResult(runs)
    get_choice("data set", options.dataset, dict.fromkeys(str(run.dataset) for run in runs))
    return HistoryResult([run for run in runs if run.dataset == options.dataset])
