"""Runs a job whenever its cron expression is due, until the process receives SIGINT or SIGTERM."""

import logging
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, tzinfo
from zoneinfo import ZoneInfo

from apscheduler.schedulers.background import BackgroundScheduler
from apscheduler.triggers.base import BaseTrigger
from cronsim import CronSim

from siftlake.errors import SiftlakeError
from siftlake.lake.store import Lake
from siftlake.pipelines.jobs.config import JobConfig
from siftlake.progress import Progress


class StandardCronTrigger(BaseTrigger):  # type: ignore[misc]
    """A trigger with cron's semantics. APScheduler's own CronTrigger reads weekday 0 as Monday, not Sunday."""

    def __init__(self, expression: str, timezone: tzinfo) -> None:
        self._expression = expression
        self._timezone = timezone

    def get_next_fire_time(self, previous_fire_time: datetime | None, now: datetime) -> datetime | None:
        return next(CronSim(self._expression, (previous_fire_time or now).astimezone(self._timezone)), None)


def run_on_schedule(config: JobConfig, lake: Lake, progress: Progress) -> None:
    """Run the job on `lake` at each time of `config.schedule`, and return after a stop signal.

    Each run is a separate process, so a crash affects one run and its memory is released. Times that pass during a run
    are skipped, and times missed while the machine was suspended are coalesced into one run.
    """
    if config.schedule is None:
        raise SiftlakeError(f'{config.path.name} has no schedule. Add a line such as schedule = "0 2 * * *".')
    scheduler = BackgroundScheduler(timezone=ZoneInfo(config.timezone) if config.timezone else None)
    command = [sys.executable, "-m", "siftlake", "job", "run", str(config.path), "--lake", lake.address]

    def report_next_run_time() -> None:
        progress(f"The next run is due at {scheduled_job.next_run_time:%Y-%m-%d %H:%M:%S %Z}", 0, 0)

    def run_job_process() -> None:
        subprocess.run(command, stdout=2, check=False)  # its summary goes to standard error, with the log
        report_next_run_time()

    logging.getLogger("apscheduler").setLevel(logging.ERROR)  # it logs a warning for each skipped time
    trigger = StandardCronTrigger(config.schedule, scheduler.timezone)
    scheduled_job = scheduler.add_job(
        run_job_process, trigger, name=config.path.name, coalesce=True, max_instances=1, misfire_grace_time=None
    )
    with _catch_stop_signals() as stop_requested:
        scheduler.start()
        try:
            report_next_run_time()
            stop_requested.wait()
        finally:
            scheduler.shutdown()  # waits for a run in progress


@contextmanager
def _catch_stop_signals() -> Iterator[threading.Event]:
    """Yield an event that SIGINT and SIGTERM set. Only the main thread can install signal handlers."""
    stop_requested = threading.Event()
    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous_handlers = {number: signal.signal(number, lambda *_: stop_requested.set()) for number in signal_numbers}
    try:
        yield stop_requested
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
