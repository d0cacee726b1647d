"""The labeller for one image at a time, on an annotator's queue or on samples that were opened on another page."""

import hashlib
from dataclasses import asdict
from typing import Any

import polars as pl
import streamlit as st

from siftlake.dashboards.editor_routes import add_video_names
from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.dashboards.services.labelling_queue import load_queue_previews
from siftlake.dashboards.services.result_window import ResultWindow
from siftlake.dashboards.widgets import get_annotator, get_scope_parameters, render_component


def render_labeller(view: DatasetView, task: str, queue: pl.DataFrame, is_exhausted: bool = False) -> bool:
    """Show the samples of `queue`. Return True on the rerun after the last one is saved."""
    samples = add_video_names(view, load_queue_previews(view, queue, task))
    return bool(_mount_labeller(view, task, samples=samples, is_exhausted=is_exhausted).event)


def open_sample_editor(sample_id: str, task: str, results: ResultWindow | None = None) -> None:
    """Switch to the Label page to edit `sample_id`. The previous and next keys follow `results`."""
    st.session_state["edited_results"] = {sample_id: results}
    st.session_state["task"] = task
    parameters = get_scope_parameters() | {"task": task, "sample": sample_id}
    st.switch_page(st.session_state["pages"]["label"], query_params=parameters)


def render_sample_editor(view: DatasetView, task: str) -> bool:
    """Show the sample that the URL's `sample` parameter names. Return False if it names none of this data set."""
    sample_id = st.query_params.get("sample", "")
    if view.load_rows([sample_id]).is_empty():
        return False
    results = st.session_state.get("edited_results", {}).get(sample_id) or ResultWindow([sample_id])
    _mount_labeller(view, task, samples=[], edited_id=sample_id, results=asdict(results))
    return True


def render_queue_button() -> None:
    """Render the button that leaves an opened sample, if there is one."""
    if "sample" in st.query_params:
        st.button("Back to the queue", on_click=_close_sample_editor)


def _close_sample_editor() -> None:
    st.query_params.pop("sample", None)


def _mount_labeller(view: DatasetView, task: str, **data: Any) -> Any:
    # The browser's drafts are shared by every lake that is served at one address, so their keys hold `lake_id`.
    lake_id = hashlib.sha256(str(view.reader.lake.address).encode()).hexdigest()[:16]
    key = f"labeller {(view.dataset, view.label_set, get_annotator(), task, data.get('edited_id'))}"
    return render_component("labeller", view, key, task=task, lake_id=lake_id, **data)
