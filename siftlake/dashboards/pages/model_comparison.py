"""The tab that scores one model or compares two, and shows the report of `evaluate`."""

from pathlib import Path
from urllib.parse import urlencode

import msgspec
import streamlit as st

from siftlake.dashboards.background_jobs import list_jobs
from siftlake.dashboards.pages.job_status import launch_job
from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.dashboards.services.model_predictions import ModelInfo, list_models
from siftlake.dashboards.widgets import escape_markdown, get_scope_parameters
from siftlake.lake.schema import IMPORTED_ARCHITECTURE

SPLITS = {None: "default", "test": "test", "val": "val", "train": "train", "all": "all"}
SLICE_COLUMNS = ("domain", "video", "brightness", "sharpness", "width", "height")
REPORT_HEIGHT = 800  # pixels
PREDICTED_COUNT_QUERY = "SELECT count(*) FROM _full_outputs WHERE model = ?"


def render_model_comparison(view: DatasetView) -> None:
    models = list_models(view)
    if not models:
        st.caption("Train a model, or import predictions on the Models tab.")
        return
    with st.container(horizontal=True, vertical_alignment="bottom"):
        chosen_models = _render_model_selectors(models)
        options: dict[str, object] = {
            "model": [model.id for model in chosen_models],
            "split": st.selectbox("Split", SPLITS, format_func=SPLITS.__getitem__, width=120),
            "by": st.selectbox("Slice by", _list_slice_columns(view), None, placeholder="Nothing", width=180),
            **view.get_job_options("evaluate"),
        }
        if st.button("Compare" if len(chosen_models) > 1 else "Evaluate", type="primary"):
            launch_job(view.reader.lake, "evaluate", **options)
        st.link_button("Show in Explore", _build_explore_url(chosen_models))
    for model in chosen_models:
        _render_predict_button(view, model)
    _render_report(view, options)


def _render_model_selectors(models: list[ModelInfo]) -> list[ModelInfo]:
    """Return model A and, if there is one, model B. By default B is the newest model, and A the one before it."""
    models_by_id = {model.id: model for model in models}
    same_task_ids = [model.id for model in models if model.task == models[0].task]

    def format_model(model_id: str) -> str:
        return f"{model_id} ({models_by_id[model_id].architecture})"

    default_index = list(models_by_id).index(same_task_ids[:2][-1])
    first = models_by_id[st.selectbox("Model A", models_by_id, default_index, format_model)]
    other_ids = [model.id for model in models if model.task == first.task and model != first]
    second_id = st.selectbox(
        "Model B", [*other_ids, None], format_func=lambda model_id: format_model(model_id) if model_id else "None"
    )
    return [first, models_by_id[second_id]] if second_id else [first]


def _list_slice_columns(view: DatasetView) -> list[str]:
    table = view.load_table()
    columns = [*(name for name in table.columns if name.startswith("meta.")), *SLICE_COLUMNS]
    return [name.removeprefix("meta.") for name in columns if table[name].count()]


def _build_explore_url(models: list[ModelInfo]) -> str:
    """Return the address of Explore with the predictions of `models`, as static/explore/state.js encodes it."""
    fields = {"models": msgspec.json.encode([{"id": model.id} for model in models]).decode()}
    return f"/explore?{urlencode(get_scope_parameters())}#{urlencode(fields)}"


def _render_predict_button(view: DatasetView, model: ModelInfo) -> None:
    sample_count = len(view.load_table())
    predicted_count = view.reader.query_frame(view.dataset, PREDICTED_COUNT_QUERY, model.id).item()
    if predicted_count >= sample_count:
        return
    with st.container(horizontal=True, vertical_alignment="center"):
        text = f"{model.id} has stored predictions for {predicted_count:,} of {sample_count:,} samples."
        st.caption(escape_markdown(text), width="content")
        if model.architecture != IMPORTED_ARCHITECTURE and st.button("Predict the others", f"predict {model.id}"):
            launch_job(view.reader.lake, "predict", model=model.id, **view.get_job_options("predict"))


def _render_report(view: DatasetView, options: dict[str, object]) -> None:
    """Show the outcome of the latest `evaluate` job with exactly these `options`."""
    jobs = (job for job in list_jobs(view.reader.lake) if (job.command, job.options) == ("evaluate", options))
    job = next(jobs, None)
    if not job:
        return
    if job.is_running:
        st.info("Evaluating. The report appears here.")
    elif job.status != "done":
        st.error(escape_markdown(job.message))
    elif job.report and Path(job.report).exists():
        later_runs = [run for run in view.reader.refresh() if run.started_at.timestamp() > job.start_time]
        if any(run.affects_dataset(view.dataset) and run.outputs for run in later_runs):
            st.warning("The data set has changed since this report. Run it again for the current scores.")
        st.iframe(Path(job.report), height=REPORT_HEIGHT, alt="Evaluation report")
