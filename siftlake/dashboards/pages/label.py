"""The Label page: an annotator's queue, one sample or one grid of similar samples at a time."""

from dataclasses import dataclass, field

import polars as pl
import streamlit as st

from siftlake.dashboards.background_jobs import list_running_jobs, start_job
from siftlake.dashboards.pages.labeller import render_labeller, render_queue_button, render_sample_editor
from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.dashboards.services.grid_batches import find_grid_seed, list_reserved_ids
from siftlake.dashboards.services.labelling_queue import (
    can_train_network,
    list_unpredicted_ids,
    load_queue,
    predict_samples,
    refill_queue,
)
from siftlake.dashboards.widgets import display_errors, get_annotator, render_component, require_annotator
from siftlake.pipelines.datasets.dataset_scope import infer_task
from siftlake.tasks import ANNOTATION_TASK_SPECS

DEFAULT_BATCH_SIZE = 20
MAX_BATCH_SIZE = 1000
MAX_LOADED_SAMPLES = 200
RETRAINING_MINUTES = 2


@dataclass(frozen=True)
class BatchSettings:
    size: int
    target_classes: list[str] = field(default_factory=list)
    suspect_count: int = 0
    retrain: bool = False  # whether to train a network in the background after each batch


def render_page(view: DatasetView) -> None:
    if not require_annotator():
        return
    state = st.session_state
    header = st.container(horizontal=True, vertical_alignment="center")
    with header:
        task = _render_task_selector(view)
        use_grid = ANNOTATION_TASK_SPECS[task].has_class_label and _render_grid_toggle()
        batch_settings = _render_batch_settings(view, task)
        render_queue_button()
    if render_sample_editor(view, task):
        return

    queue = load_queue(view, get_annotator(), task).head(MAX_LOADED_SAMPLES)
    queue_key = view.dataset, view.label_set, get_annotator(), task
    was_grid_shown = state.pop("grid_queue_key", None) == queue_key
    if use_grid and find_grid_seed(view, queue):
        state["grid_queue_key"] = queue_key
        render_component("grid_labeller", view, "grid labeller")
        return
    if use_grid and len(queue):
        header.caption("Validation and test images, and labels to review, are shown one at a time.")
    is_exhausted = queue.is_empty() and state.get("exhausted_queue_key") == queue_key
    is_batch_requested = queue.is_empty() and (header.button("Get a batch", type="primary") or was_grid_shown)
    is_batch_done = render_labeller(view, task, queue, is_exhausted)
    with header, display_errors():
        if is_batch_requested or is_batch_done:
            with st.spinner("Refitting, and selecting the next batch"):
                queue = _start_next_batch(view, task, batch_settings)
            state["exhausted_queue_key"] = queue_key if queue.is_empty() else None
            _predict_queue(view, queue, task)
            st.rerun()
        if _predict_queue(view, queue, task):
            st.rerun()


def _render_task_selector(view: DatasetView) -> str:
    """Return the chosen task, which is kept in the URL to survive a reload."""
    if "task" not in st.session_state:
        url_task = st.query_params.get("task")
        st.session_state["task"] = url_task if url_task in ANNOTATION_TASK_SPECS else _infer_default_task(view)
    task = st.segmented_control(
        "Task",
        list(ANNOTATION_TASK_SPECS),
        required=True,
        format_func=lambda name: ANNOTATION_TASK_SPECS[name].title,
        key="task",
        label_visibility="collapsed",
    )
    if st.query_params.get("task") != task:
        st.query_params["task"] = str(task)
    return str(task)


def _render_grid_toggle() -> bool:
    return st.toggle("Grid", key="grid", bind="query-params", help="Confirm many similar images at once.")


def _infer_default_task(view: DatasetView) -> str:
    def read_task() -> str:
        return view.read_snapshot(lambda snapshot: infer_task(snapshot, view.label_set))

    return view.get_cached("task", ("labels", "annotations"), read_task)


def _render_batch_settings(view: DatasetView, task: str) -> BatchSettings:
    with st.popover("Next batch"):
        size = st.number_input("Samples", 1, MAX_BATCH_SIZE, DEFAULT_BATCH_SIZE)
        if ANNOTATION_TASK_SPECS[task].is_spatial:
            return BatchSettings(
                size, retrain=st.checkbox(f"Train for {RETRAINING_MINUTES} minutes after each batch", True)
            )
        target_classes = st.multiselect("Find more of", view.list_classes(task))
        return BatchSettings(size, target_classes, st.number_input("Suspect labels to review", 0, MAX_BATCH_SIZE, 0))


def _start_next_batch(view: DatasetView, task: str, settings: BatchSettings) -> pl.DataFrame:
    """Refill the annotator's queue, and return it."""
    lake, annotator = view.reader.lake, get_annotator()
    options = {"find": settings.target_classes, "suspects": settings.suspect_count}
    refill_queue(view, annotator, task, settings.size, list_reserved_ids(view, annotator), **options)
    if settings.retrain and can_train_network(view) and all(job.command != "train" for job in list_running_jobs(lake)):
        start_job(lake, "train", task=task, minutes=RETRAINING_MINUTES, **view.get_job_options("train"))
    return load_queue(view, annotator, task).head(MAX_LOADED_SAMPLES)


def _predict_queue(view: DatasetView, queue: pl.DataFrame, task: str) -> bool:
    """Predict the boxes or masks that `queue` lacks, as when training ends during a batch. Return whether it ran."""
    sample_ids = list_unpredicted_ids(view, queue, task)
    if not sample_ids or st.session_state.get("last_predicted_ids") == sample_ids:  # an unreadable image stays listed
        return False
    st.session_state["last_predicted_ids"] = sample_ids
    with st.spinner("Predicting the queue"):
        predict_samples(view, sample_ids, task)
    return True
