"""The history of runs, each with what it did and a button that undoes it."""

import math

import streamlit as st

from siftlake.dashboards.services.cached_reader import CachedReader
from siftlake.dashboards.services.run_descriptions import describe_runs
from siftlake.dashboards.widgets import escape_markdown
from siftlake.dashboards.write_controls import render_undo_button
from siftlake.lake.runs import RunRecord
from siftlake.lake.snapshot import list_datasets

PAGE_SIZE = 20


def render_history(reader: CachedReader, dataset: str | None) -> None:
    """List the runs on `dataset`, newest first, and those on data sets whose ingests are all undone."""
    all_runs = reader.refresh()
    descriptions = describe_runs(reader, all_runs)
    other_datasets = set(list_datasets(all_runs)) - {dataset}
    undo_ids = {run.undoes: run.id for run in all_runs if run.undoes and run.status == "done"}
    with st.container(horizontal=True, vertical_alignment="center"):
        placeholder = "Find by action, class, file, name or run id"
        text = st.text_input("Find", placeholder=placeholder, label_visibility="collapsed", width=380).lower()
        runs = [
            run
            for run in reversed(all_runs)
            if run.dataset not in other_datasets and text in f"{descriptions[run.id]} {_format_details(run)}".lower()
        ]
        page_number = st.pagination(max(1, math.ceil(len(runs) / PAGE_SIZE)))
        st.caption("Undo hides a run's rows and deletes nothing.")
    with st.container(gap="xsmall"):
        for run in runs[(page_number - 1) * PAGE_SIZE :][:PAGE_SIZE]:
            _render_run(reader, run, descriptions[run.id], undo_ids.get(run.id))


def _format_details(run: RunRecord) -> str:
    parts = [run.settings.get("annotator"), run.dataset, run.id, None if run.status == "done" else run.status]
    return " · ".join([f"{run.started_at:%d %b %H:%M} UTC", *filter(None, parts)])


def _render_run(reader: CachedReader, run: RunRecord, description: str, undo_id: str | None) -> None:
    title = f"~~{escape_markdown(description)}~~" if undo_id else escape_markdown(description)
    with st.container(key=f"run_{run.id}", horizontal=True, vertical_alignment="center", border=True):
        st.markdown(f"{title}  \n:gray[:small[{escape_markdown(_format_details(run))}]]", width="stretch")
        if undo_id:
            render_undo_button(reader, "Redo", undo_id, "redo")
        elif run.status == "done" and run.verb not in ("job", "undo", "delete"):
            render_undo_button(reader, "Undo", run.id)
