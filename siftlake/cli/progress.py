"""Displays progress on standard error: a live bar on a terminal, and periodic lines otherwise."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from siftlake.progress import Progress

LOG_INTERVAL_SECONDS = 10
LOG_DELAY_SECONDS = 2  # a command that finishes sooner logs nothing


@contextmanager
def show_progress(as_log: bool = False) -> Iterator[Progress]:
    """Yield a progress callback. With `as_log`, it prints lines from the start, even on a terminal."""
    if as_log or not sys.stderr.isatty():
        yield _ProgressLogger(delay_seconds=0 if as_log else LOG_DELAY_SECONDS)
    else:
        with _show_progress_bar() as update_bar:
            yield update_bar


@contextmanager
def _show_progress_bar() -> Iterator[Progress]:
    from rich import progress as rich_progress
    from rich.console import Console
    from rich.markup import escape

    columns = (
        rich_progress.SpinnerColumn(),
        "{task.description}",
        rich_progress.BarColumn(),
        "{task.fields[count]}",
        rich_progress.TimeRemainingColumn(),
    )
    with rich_progress.Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
        task_ids: dict[str, rich_progress.TaskID] = {}  # holds only the current step

        def update_bar(step: str, done: int, total: int) -> None:
            if step not in task_ids:
                if task_ids:
                    bar.remove_task(task_ids.popitem()[1])
                task_ids[step] = bar.add_task(escape(step), total=total or None, count="")
            bar.update(task_ids[step], completed=done, count=f"{done:,}/{total:,}" if total else "")

        yield update_bar


class _ProgressLogger:
    """Prints progress lines, starting after `delay_seconds`. A counted step prints one per LOG_INTERVAL_SECONDS."""

    def __init__(self, delay_seconds: float) -> None:
        self._step = ""
        self._step_start_time = 0.0
        self._next_log_time = time.monotonic() + delay_seconds

    def __call__(self, step: str, done: int, total: int) -> None:
        now = time.monotonic()
        if step != self._step:
            self._step = step
            self._step_start_time = now
        if now < self._next_log_time:
            return
        if not total:
            print(step, file=sys.stderr)
        elif done > 1:  # timing starts at the first item, so the rate is known from the second
            seconds_per_item = (now - self._step_start_time) / (done - 1)
            remaining_time = timedelta(seconds=round(seconds_per_item * (total - done)))
            print(f"{step}: {done:,} of {total:,}, {remaining_time} left", file=sys.stderr)
            self._next_log_time = now + LOG_INTERVAL_SECONDS
