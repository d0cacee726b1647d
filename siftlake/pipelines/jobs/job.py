"""`job`: run the steps of a TOML file, once or on its schedule."""

import json
import os
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from typing import Literal

from siftlake import defaults
from siftlake.commands.definition import define_command
from siftlake.commands.maintenance import JobOptions
from siftlake.errors import EmptySourceError, LockTimeoutError, SiftlakeError, get_choice
from siftlake.lake.runs import RunRecord, read_runs
from siftlake.lake.store import Lake, LakeLike
from siftlake.lake.writing import DatasetOutcome, Run, begin_run
from siftlake.pipelines.jobs.config import REFERABLE_COMMANDS, JobConfig, Step, format_reference, read_job
from siftlake.pipelines.jobs.step_execution import StepResult, compute_input_digest, is_dataset_missing, run_step
from siftlake.progress import Progress

MAX_RECORDED_RESULT_BYTES = 16_384  # every command reads the run records, so they must stay small
LOCK_TIMEOUT_SECONDS = 1  # a reader may hold the job's lock for a moment; another run of the job holds it for longer


@dataclass(frozen=True, kw_only=True)
class JobResult(DatasetOutcome):
    """The result of `job`."""

    ok: bool  # False if a step failed or the job was busy
    status: Literal["done", "failed", "busy", "stopped"]  # busy: it is already running; stopped: its scheduler ended
    lake: str  # the path or URL of the lake that was used
    steps: list[StepResult] = field(default_factory=list)  # one result per step, in order


def _validate_options(options: JobOptions) -> None:
    get_choice("action", options.action, dict.fromkeys(("run", "schedule")))


@define_command(JobOptions, _validate_options)
def job(lake: LakeLike | None, options: JobOptions) -> JobResult:
    """Run a job file once (`action="run"`), or whenever it is due until interrupted (`action="schedule"`).

    If `lake` is None, the job file's `lake` is used, then SIFTLAKE_LAKE, then `./lake`. After a step such as
    `validate` returns a failure, only the steps marked `always` run. A step that raises an error ends the job, which
    is recorded as failed before the error propagates.
    """
    config = read_job(options.file)
    lake = Lake.open(lake or config.lake or os.environ.get("SIFTLAKE_LAKE") or defaults.LAKE, allow_missing=True)
    result = JobResult(dataset=config.dataset or "", ok=True, status="stopped", lake=lake.address)
    if options.action == "schedule":
        from siftlake.pipelines.jobs.scheduler import run_on_schedule  # defers APScheduler

        run_on_schedule(config, lake, options.progress)
        return result

    settings = {"file": config.path, "steps": [vars(step) for step in config.steps]}
    try:
        with begin_run(
            lake, "job", config.dataset, settings, input_tables=(), lock_timeout_seconds=LOCK_TIMEOUT_SECONDS
        ) as run:
            previous_run = _record_job_start(run)
            steps, error = _run_steps(lake, config, previous_run, options.progress)
            ok = all(step.status != "failed" for step in steps)
            recorded_steps = [_trim_for_record(step) for step in steps]
            result = replace(result, ok=ok, status="done" if ok else "failed", steps=recorded_steps)
            result = run.finish(result, even_if_empty=True)
    except LockTimeoutError:
        return replace(result, ok=False, status="busy")
    if error:
        raise error
    return replace(result, steps=steps)


def _record_job_start(run: Run) -> RunRecord | None:
    """Record that `run` has started, and that this job's unfinished runs were killed. Return its previous run."""
    job_file = run.record.settings["file"]
    earlier_runs = [record for record in run.all_runs if record.verb == "job" and record.settings["file"] == job_file]
    for record in earlier_runs:
        if not record.finished_at:
            run.write_record(replace(record, outcome={"status": "killed"}, finished_at=datetime.now(UTC)))
    run.write_record(run.record)
    return max(earlier_runs, key=lambda record: record.started_at, default=None)


def _run_steps(
    lake: Lake, config: JobConfig, previous_run: RunRecord | None, progress: Progress
) -> tuple[list[StepResult], Exception | None]:
    """Return each step's result, and the error that ended the job, which the caller raises after recording them."""
    previous_steps = previous_run.outcome.get("steps", ()) if previous_run else ()
    previous_digests = {number: step["inputs"] for number, step in enumerate(previous_steps, 1)}
    results: list[StepResult] = []
    fatal_error: Exception | None = None
    referenced_run_ids: dict[str, str] = {}  # command -> the run that `{command}` stands for
    is_source_empty = False
    for number, unresolved_step in enumerate(config.steps, 1):
        step = unresolved_step.resolve_references(referenced_run_ids)
        has_failed = any(result.status == "failed" for result in results)
        if fatal_error or (has_failed and not step.always):
            result = StepResult(step.verb, "stopped", inputs=previous_digests.get(number))
        elif is_source_empty and is_dataset_missing(lake, step):
            result = StepResult(step.verb, "not possible", message="The data set has no samples yet.")
        elif (digest := compute_input_digest(lake, step)) and digest in previous_digests.values():
            result = StepResult(step.verb, "unchanged", inputs=digest)
        else:
            result, error = run_step(lake, step, progress)
            is_source_empty |= isinstance(error, EmptySourceError)
            if result.status != "failed":
                result = replace(result, inputs=digest)
            elif isinstance(error, SiftlakeError | OSError):
                fatal_error = SiftlakeError(f"Step {number} ({step.verb}) of {config.path.name} failed. {error}")
            else:
                fatal_error = error
        results.append(result)
        if step.verb in REFERABLE_COMMANDS and not fatal_error:
            referenced_run_ids[step.verb] = _find_referenced_run(lake, step, result)
    return results, fatal_error


def _find_referenced_run(lake: Lake, step: Step, step_result: StepResult) -> str:
    """Return the run id of a `train` or `pretrain` step.

    If the step produced no weights, return the data set's latest such run, or else the unresolved placeholder.
    """
    run_ids = [
        run.id
        for run in read_runs(lake)
        if (run.verb, run.status) == (step.verb, "done")
        and run.affects_dataset(step.options.get("dataset"))
        and (step.verb == "train" or run.outcome["folder"])
    ]
    step_run_id = getattr(step_result.result, "run", None) or getattr(step_result.result, "model", None)
    if step_run_id in run_ids:
        return str(step_run_id)
    return run_ids[-1] if run_ids else format_reference(step.verb)


def _trim_for_record(step: StepResult) -> StepResult:
    """Drop the command's result if its own run already stores it, if nothing changed, or if it is large."""
    if step.result is None or getattr(step.result, "run", None) or step.status == "unchanged":
        return replace(step, result=None)
    is_small = len(json.dumps(asdict(step.result), default=str)) <= MAX_RECORDED_RESULT_BYTES
    return step if is_small else replace(step, result=None)
