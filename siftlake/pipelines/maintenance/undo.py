"""`undo`: revert a run."""

from dataclasses import dataclass

from siftlake.commands.definition import define_command
from siftlake.commands.maintenance import UndoOptions
from siftlake.errors import SiftlakeError, format_names
from siftlake.lake.deletion_rules import DELETE_VERB
from siftlake.lake.runs import find_run, read_runs
from siftlake.lake.store import Lake, LakeLike
from siftlake.lake.writing import RunOutcome, begin_run


@dataclass(frozen=True, kw_only=True)
class UndoResult(RunOutcome):
    """The result of `undo`."""

    dataset: str | None  # the data set of the reverted run
    undone: str  # the id of the reverted run
    rows: dict[str, int]  # table -> the number of rows that are now hidden


@define_command(UndoOptions)
def undo(lake: LakeLike, options: UndoOptions) -> UndoResult:
    """Hide the rows that a run wrote. Nothing is deleted, so undoing the undo restores them."""
    lake = Lake.open(lake)
    run_id = options.run
    target = find_run(read_runs(lake), run_id)
    if target.verb == DELETE_VERB:
        raise SiftlakeError(
            f"{run_id} is a deletion, which is permanent. To add the files again, run `ingest --restore-deleted`."
        )
    if target.verb == "job":
        step_run_ids = [step_run_id for step in target.outcome.get("steps", ()) for step_run_id in step["runs"]]
        raise SiftlakeError(
            f"{run_id} is a job, and wrote nothing itself. "
            f"Undo the runs of its steps: {format_names(step_run_ids) or 'none'}."
        )
    with begin_run(lake, "undo", target.dataset, {"run": run_id}, input_tables=(), undoes=run_id) as undo_run:
        runs = read_runs(lake)  # again under the lock, because a concurrent undo may have finished
        if find_run(runs, run_id).status == "undone":
            earlier_undo_id = next(run.id for run in runs if run.undoes == run_id and run.status == "done")
            raise SiftlakeError(f"{run_id} is already undone. To restore it, run `siftlake undo {earlier_undo_id}`.")
        result = UndoResult(dataset=target.dataset, undone=run_id, rows=target.outputs)
        return undo_run.finish(result, even_if_empty=True)
