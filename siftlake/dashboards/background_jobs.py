"""Commands that run in their own process, so that they outlive the page and the server.

A job is a directory in the lake's cache. It holds `request.json`, `log.txt`, and `state.json` with the latest progress
or the outcome. The worker process holds a lock while it runs, so a free lock without an outcome means it was killed.
"""

import json
import os
import shutil
import subprocess
import sys
import time
import traceback
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from siftlake.cache_files import write_atomically
from siftlake.commands.registry import COMMANDS
from siftlake.errors import SiftlakeError
from siftlake.lake.storage import get_job_lock_name
from siftlake.lake.store import Lake

MAX_FINISHED_JOBS = 20
STARTUP_TIMEOUT_SECONDS = 60
PROGRESS_INTERVAL_SECONDS = 0.5


@dataclass(frozen=True)
class BackgroundJob:
    directory: Path
    command: str
    options: dict[str, Any]
    start_time: float  # Unix time
    status: str  # running, done, failed, stopped or killed
    message: str  # the current step; once finished, the summary or the error
    progress_fraction: float | None  # None if the step cannot be counted
    warnings: list[str]  # on a finished job's result
    report: str | None  # the path of the HTML report that it wrote

    @property
    def is_running(self) -> bool:
        return self.status == "running"


def start_job(lake: Lake, command: str, **options: Any) -> None:
    """Start `command` in a detached process, and delete the oldest finished jobs. `options` must be JSON values."""
    directory = lake.root / "cache" / "jobs" / f"{time.time_ns()}-{uuid.uuid4().hex[:6]}"
    request = {"lake": lake.address, "verb": command, "options": options, "started": time.time()}
    Lake(lake.root).store_file(directory / "request.json", json.dumps(request).encode())
    with (directory / "log.txt").open("wb") as log_file:
        arguments = [sys.executable, "-P", "-m", __name__, str(directory)]
        subprocess.Popen(arguments, stdin=subprocess.DEVNULL, stdout=log_file, stderr=log_file, start_new_session=True)
    finished_jobs = [job for job in list_jobs(lake) if not job.is_running]
    for job in finished_jobs[MAX_FINISHED_JOBS:]:
        shutil.rmtree(job.directory, ignore_errors=True)


def start_job_once(lake: Lake, command: str, **options: Any) -> None:
    """Start a job unless an identical one is running."""
    if all((job.command, job.options) != (command, options) for job in list_running_jobs(lake)):
        start_job(lake, command, **options)


def list_jobs(lake: Lake) -> list[BackgroundJob]:
    """Return the lake's jobs, newest first. Jobs with unreadable files are omitted."""
    jobs = []
    for request_path in sorted(lake.root.glob("cache/jobs/*/request.json"), reverse=True):
        with suppress(OSError, ValueError, TypeError, KeyError):
            jobs.append(_read_job(Lake(lake.root), request_path.parent))
    return jobs


def list_running_jobs(lake: Lake) -> list[BackgroundJob]:
    return [job for job in list_jobs(lake) if job.is_running]


def stop_job(job: BackgroundJob) -> None:
    """Make `job` exit at its next progress report. If it is started again, training resumes from its checkpoint."""
    (job.directory / "stop").touch()


def _read_state(directory: Path) -> dict[str, Any]:
    path = directory / "state.json"
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def _write_state(directory: Path, **state: object) -> None:
    with write_atomically(directory / "state.json") as file:
        file.write(json.dumps(state).encode())


def _read_job(local_lake: Lake, directory: Path) -> BackgroundJob:
    request = json.loads((directory / "request.json").read_bytes())
    state = _read_state(directory)
    should_hold_lock = state or time.time() - request["started"] > STARTUP_TIMEOUT_SECONDS
    if should_hold_lock and "status" not in state:
        with suppress(SiftlakeError), local_lake.lock(get_job_lock_name(directory.name), timeout_seconds=0):
            state = _read_state(directory)  # the worker may have finished since the first read
            if "status" not in state:
                state = {"status": "killed", "text": "The process ended without a result."}
    return BackgroundJob(
        directory=directory,
        command=request["verb"],
        options=request["options"],
        start_time=request["started"],
        status=state.get("status", "running"),
        message=state.get("text", "Starting"),
        progress_fraction=state.get("share"),
        warnings=state.get("warnings", []),
        report=state.get("report"),
    )


def _list_warnings(command: str, result: Any) -> list[str]:
    """Return what the user must learn from `result` without reading its summary."""
    warnings = []
    if command in ("run", "ingest"):
        ingest_result = result.ingest if command == "run" else result
        advice = f"See the Overview of {result.dataset}."
        if ingest_result.rejected:
            warnings.append(f"Rejected files: {ingest_result.rejected:,}. {advice}")
        if ingest_result.unused_labels:
            warnings.append(f"No labels were imported, but the source seems to have some. {advice}")
    elif command == "export" and (omitted_count := sum(result.excluded.values()) + len(result.skipped)):
        warnings.append(f"Samples left out: {omitted_count:,}. The summary says why.")
    return warnings


def _run_worker(directory: Path) -> None:
    from siftlake.cli.summaries import format_summary

    request = json.loads((directory / "request.json").read_bytes())
    command, options = request["verb"], request["options"]
    run_command = COMMANDS[command].load_function()
    next_report_time = 0.0

    def report_progress(step: str, done: int, total: int) -> None:
        nonlocal next_report_time
        if time.monotonic() >= next_report_time or not total:
            next_report_time = time.monotonic() + PROGRESS_INTERVAL_SECONDS
            if (directory / "stop").exists():
                raise KeyboardInterrupt
            _write_state(directory, text=step, share=min(1, done / total) if total else None)

    with Lake(directory.parents[2]).lock(get_job_lock_name(directory.name)):
        try:
            report_progress("Starting", 0, 0)
            result = run_command(request["lake"], progress=report_progress, **options)
            summary = format_summary(command, result, options | {"lake": request["lake"]})
            status = "done" if getattr(result, "ok", True) else "failed"
            report = result.report if command == "evaluate" else None
            _write_state(
                directory, status=status, text=summary, warnings=_list_warnings(command, result), report=report
            )
        except KeyboardInterrupt:
            _write_state(directory, status="stopped", text="Stopped. Start it again to resume.")
        except Exception as error:
            message = str(error) if isinstance(error, SiftlakeError | OSError) else traceback.format_exc()
            _write_state(directory, status="failed", text=message)


if __name__ == "__main__":
    if hasattr(os, "nice"):
        os.nice(10)  # keep the dashboard responsive
    _run_worker(Path(sys.argv[1]))
