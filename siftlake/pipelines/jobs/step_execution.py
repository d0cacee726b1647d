"""Runs one step of a job, and decides whether it needs to run."""

import hashlib
import json
import time
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from siftlake import defaults
from siftlake.commands.registry import COMMANDS
from siftlake.commands.shared import build_selection_condition
from siftlake.errors import EmptySourceError, NotEnoughLabelsError, SiftlakeError
from siftlake.lake.runs import read_runs
from siftlake.lake.snapshot import Snapshot, list_datasets
from siftlake.lake.store import Lake
from siftlake.lake.writing import collect_run_ids
from siftlake.pipelines.datasets.dataset_scope import POOL_TABLES, RESULT_TABLES, compute_selection_digest
from siftlake.pipelines.jobs.config import OUTPUT_DIRECTORY_OPTIONS, Step
from siftlake.pipelines.jobs.step_messages import build_step_message
from siftlake.progress import Progress

_DERIVED_TABLES = ("splits", "groups", "verdicts", "object_verdicts")
_SOURCE_TABLES = (*(table for table in POOL_TABLES if table not in _DERIVED_TABLES), "imports")
# A job skips these commands unless one of their input tables has changed. The others detect that themselves.
INPUT_TABLES = {
    "clean": _SOURCE_TABLES,
    "pretrain": ("samples", "locations"),
    "select": (*_SOURCE_TABLES, "verdicts"),
    "study": tuple(table for table in POOL_TABLES if table != "vectors"),
    "export": (*POOL_TABLES, *RESULT_TABLES),
}
INPUT_VERBS = {"clean": ("import_predictions",)}  # the commands whose runs are inputs too
UNRECORDED_COMMANDS = ("export", "evaluate", "outlook", "check", "compact")  # they never record a run
COMMANDS_WITHOUT_DATASET = ("ingest", "run", "check", "compact")  # they need no existing data set

# unchanged: there was nothing to do. not possible: there are too few labels or samples.
# failed: the command raised an error or returned `ok=False`. stopped: not run, because an earlier step failed.
StepStatus = Literal["done", "unchanged", "not possible", "failed", "stopped"]


@dataclass(frozen=True)
class StepResult:
    """The result of one step of a job."""

    verb: str  # the step's command
    status: StepStatus  # done, unchanged, not possible, failed or stopped
    seconds: float = 0  # the step's duration
    runs: list[str] = field(default_factory=list)  # the ids of the runs that it recorded
    message: str | None = None  # its main findings, or its error
    inputs: str | None = None  # a digest of the step and its input tables at its last success, for change detection
    label_set: str = defaults.LABEL_SET  # the label set that it used
    result: Any = None  # the command's result; None if it was skipped or raised an error


def run_step(lake: Lake, step: Step, progress: Progress) -> tuple[StepResult, Exception | None]:
    """Call the step's command. Return the step's result, and the exception that the command raised, if any."""

    def report_progress(description: str, done: int, total: int) -> None:
        progress(f"{step.verb}: {description}", done, total)

    start_time = time.monotonic()
    arguments = dict(step.options)
    for name in arguments.keys() & OUTPUT_DIRECTORY_OPTIONS:
        arguments[name] = arguments[name].replace("{now}", f"{datetime.now():%Y-%m-%d-%H%M%S}")
    command = COMMANDS[step.verb].load_function()
    with collect_run_ids() as run_ids:
        try:
            result = command(lake, **arguments, progress=report_progress)
        except Exception as error:
            seconds = time.monotonic() - start_time
            return StepResult(step.verb, _get_error_status(error), seconds, run_ids, str(error)), error
    step_result = StepResult(
        verb=step.verb,
        status=_get_result_status(step, result, run_ids),
        seconds=time.monotonic() - start_time,
        runs=run_ids,
        message=build_step_message(result),
        label_set=arguments.get("label_set", defaults.LABEL_SET),
        result=result,
    )
    return step_result, None


def _get_error_status(error: Exception) -> StepStatus:
    if isinstance(error, NotEnoughLabelsError):
        return "not possible"
    return "unchanged" if isinstance(error, EmptySourceError) else "failed"


def _get_result_status(step: Step, result: Any, run_ids: list[str]) -> StepStatus:
    if not getattr(result, "ok", True):
        return "failed"
    predicts_files = step.verb == "predict" and "source" in step.options
    never_records_run = step.verb in UNRECORDED_COMMANDS or step.options.get("dry_run") or predicts_files
    return "done" if run_ids or never_records_run else "unchanged"


def compute_input_digest(lake: Lake, step: Step) -> str | None:
    """Return a digest of the step, the runs that wrote its INPUT_TABLES and the samples that it selects.

    It is None if the step has no entry in INPUT_TABLES, or a selection that cannot be evaluated.
    Call it before the step, so that rows written concurrently count as new for the job's next run.
    """
    if step.verb not in INPUT_TABLES:
        return None
    runs = read_runs(lake)
    inputs = [
        run.id
        for run in runs
        if run.status == "done"
        and run.affects_dataset(step.options.get("dataset"))
        and (run.outputs.keys() & INPUT_TABLES[step.verb] or run.verb in INPUT_VERBS.get(step.verb, ()))
    ]
    if where := build_selection_condition(step.options.get("where"), step.options.get("subset")):
        try:
            inputs.append(compute_selection_digest(Snapshot(lake, runs, step.options.get("dataset")), where))
        except SiftlakeError:
            return None  # the command reports the error
    return hashlib.sha256(json.dumps([vars(step), inputs]).encode()).hexdigest()[:16]


def is_dataset_missing(lake: Lake, step: Step) -> bool:
    """Return whether the step needs a data set that the lake does not have."""
    if step.verb in COMMANDS_WITHOUT_DATASET:
        return False
    existing_names = list_datasets(read_runs(lake))
    dataset = step.options.get("dataset")
    return dataset not in existing_names if dataset else not existing_names
