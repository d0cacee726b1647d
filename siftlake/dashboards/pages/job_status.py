"""Launching background jobs, and showing their progress and results."""

from datetime import datetime
from pathlib import Path

import streamlit as st

from siftlake.dashboards.background_jobs import list_jobs, list_running_jobs, start_job_once, stop_job
from siftlake.dashboards.widgets import escape_markdown
from siftlake.lake.store import Lake

POLL_INTERVAL_SECONDS = 1
STATUS_MARKDOWN = {"done": ":green[done]", "failed": ":red[failed]", "killed": ":red[killed]", "stopped": "stopped"}


def launch_job(lake: Lake, command: str, **options: object) -> None:
    """Start a job unless an identical one is running, and rerun the page."""
    start_job_once(lake, command, **options)
    st.rerun()


@st.fragment(run_every=POLL_INTERVAL_SECONDS)
def render_running_jobs(lake: Lake, job_directories: set[Path]) -> None:
    """Show live progress, and rerun the page once the running jobs are no longer those of `job_directories`."""
    running_jobs = list_running_jobs(lake)
    if {job.directory for job in running_jobs} != job_directories:
        st.rerun()
    for job in running_jobs:
        with st.container(horizontal=True, vertical_alignment="center", wrap=False):
            text = f"**{escape_markdown(job.command)}**: {escape_markdown(job.message)}"
            st.progress(job.progress_fraction or 0.0, text)
            st.button("Stop", key=f"stop {job.directory.name}", on_click=stop_job, args=(job,), type="tertiary")


def render_finished_jobs(lake: Lake) -> None:
    for index, job in enumerate(job for job in list_jobs(lake) if not job.is_running):
        start_time = datetime.fromtimestamp(job.start_time)
        title = f"{job.command} {job.options.get('dataset') or ''}, {start_time:%d %b %H:%M}"
        with st.expander(f"{escape_markdown(title)}: {STATUS_MARKDOWN[job.status]}", expanded=index == 0):
            st.code(job.message, language=None, wrap_lines=True)
