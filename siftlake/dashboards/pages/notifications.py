"""Notifications on every page: the last write, running and finished jobs, and new data sets."""

import time
from dataclasses import dataclass, field
from pathlib import Path

import streamlit as st

from siftlake.dashboards.background_jobs import BackgroundJob, list_jobs
from siftlake.dashboards.pages.job_status import render_running_jobs
from siftlake.dashboards.pages.scope_selectors import switch_dataset
from siftlake.dashboards.services.cached_reader import CachedReader
from siftlake.dashboards.widgets import escape_markdown
from siftlake.dashboards.write_controls import render_write_status

MAX_HEADLINE_LENGTH = 400
MAX_JOB_NOTIFICATIONS = 3


@dataclass
class NotificationState:
    """What one browser session has been told."""

    known_datasets: set[str]
    start_time: float = field(default_factory=time.time)
    observed_jobs: set[Path] = field(default_factory=set)  # directories of the jobs that it saw running
    dismissed_jobs: set[Path] = field(default_factory=set)

    def should_announce(self, job: BackgroundJob) -> bool:
        is_recent = job.directory in self.observed_jobs or job.start_time >= self.start_time
        return is_recent and not job.is_running and job.directory not in self.dismissed_jobs


def render_notifications(reader: CachedReader, datasets: list[str]) -> None:
    state: NotificationState = st.session_state.setdefault("notification_state", NotificationState(set(datasets)))
    jobs = list_jobs(reader.lake)
    running_directories = {job.directory for job in jobs if job.is_running}
    state.observed_jobs |= running_directories
    if datasets:
        state.known_datasets.add(st.session_state["dataset"])

    with st.container(key="notifications", gap="xsmall"):
        render_write_status(reader)
        for dataset in sorted(set(datasets) - state.known_datasets):
            _render_new_dataset(dataset, state)
        for job in list(filter(state.should_announce, jobs))[:MAX_JOB_NOTIFICATIONS]:
            _render_finished_job(job, state)
    # page.css moves the container with this key into the top bar, which an empty lake does not have.
    with st.container(key="running_jobs" if datasets else None, gap=None):
        if running_directories:
            render_running_jobs(reader.lake, running_directories)


def _render_new_dataset(dataset: str, state: NotificationState) -> None:
    st.info(escape_markdown(f"There is a new data set, {dataset}."))
    with st.container(horizontal=True):
        st.button(escape_markdown(f"Open {dataset}"), type="primary", on_click=switch_dataset, args=(dataset,))
        st.button("Dismiss", f"dismiss data set {dataset}", on_click=state.known_datasets.add, args=(dataset,))


def _render_finished_job(job: BackgroundJob, state: NotificationState) -> None:
    lines = job.message.splitlines() or [job.status]
    if job.status == "done":
        st.success(escape_markdown(lines[0][:MAX_HEADLINE_LENGTH]))
    elif job.status == "stopped":
        st.info(escape_markdown(f"{job.command}: {lines[0]}"))
    else:
        st.error(escape_markdown(f"{job.command}: {job.message[:MAX_HEADLINE_LENGTH]}"))
    for warning in job.warnings:
        st.warning(escape_markdown(warning))
    with st.container(horizontal=True):
        if len(lines) > 1:
            st.popover("Summary", key=f"summary {job.directory.name}").code(job.message, None, wrap_lines=True)
        st.button("Dismiss", f"dismiss {job.directory.name}", on_click=state.dismissed_jobs.add, args=(job.directory,))
