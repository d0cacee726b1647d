"""The Models and jobs page: jobs, models and their comparison, the confusion matrix, validation and run history."""

from collections.abc import Callable
from typing import Any

import msgspec
import polars as pl
import streamlit as st

from siftlake.dashboards.pages.history import render_history
from siftlake.dashboards.pages.job_form import render_job_form
from siftlake.dashboards.pages.job_status import render_finished_jobs
from siftlake.dashboards.pages.model_comparison import render_model_comparison
from siftlake.dashboards.pages.prediction_import import render_import_form
from siftlake.dashboards.pages.sample_detail import render_sample_dialog
from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.dashboards.services.overview import find_last_run
from siftlake.dashboards.widgets import (
    display_errors,
    escape_markdown,
    render_component,
    render_gallery,
)
from siftlake.lake.runs import RunRecord
from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.datasets.dataset_scope import POOL_TABLES
from siftlake.pipelines.models.current_model import describe_current_models, load_held_out_predictions
from siftlake.pipelines.models.exposure import find_outdated_scores
from siftlake.training.planning.plan import TrainingPlan

MODELS_QUERY = """
    SELECT id, task, architecture, current, outcome->>'trained_on' AS "trained on",
           coalesce(metrics->>'$.val.macro_f1', metrics->>'$.val.miou', metrics->>'$.val.map50')::DOUBLE AS val,
           coalesce(metrics->>'$.test.macro_f1', metrics->>'$.test.miou', metrics->>'$.test.map50')::DOUBLE AS test,
           finished_at AS added, outcome->>'plan' AS plan
    FROM (SELECT * EXCLUDE (dataset) FROM models) JOIN (SELECT id AS run, outcome, finished_at FROM runs) USING (run)
    WHERE label_set = ? ORDER BY added DESC"""
MAX_MATRIX_CLASSES = 40


def render_page(view: DatasetView) -> None:
    renderers: dict[str, Callable[[DatasetView], None]] = {
        "Jobs": _render_jobs,
        "Models": _render_models,
        "Compare": render_model_comparison,
        "Confusion": _render_confusion_matrix,
        "Gates": _render_validation,
        "History": lambda view: render_history(view.reader, view.dataset),
    }
    tabs = st.tabs(list(renderers), key="tab", on_change="rerun")
    for tab, render_tab in zip(tabs, renderers.values(), strict=True):
        if tab.open:
            with tab, display_errors():
                render_tab(view)


def _read_cached[T](view: DatasetView, key: str, read: Callable[[Snapshot], T]) -> T:
    """Call `read` again only after the samples, labels, splits, models or predictions have changed."""
    return view.get_cached(key, (*POOL_TABLES, "models", "outputs"), lambda: view.read_snapshot(read))


def _list_runs(view: DatasetView) -> list[RunRecord]:
    """Return the runs that affect the view's data set, newest first."""
    return [run for run in reversed(view.reader.refresh()) if run.affects_dataset(view.dataset)]


def _render_jobs(view: DatasetView) -> None:
    form_column, results_column = st.columns([1, 2], gap="medium")
    with form_column, st.container(border=True):
        render_job_form(view)
    with results_column:
        render_finished_jobs(view.reader.lake)


def _render_models(view: DatasetView) -> None:
    if len(models := view.query_frame(MODELS_QUERY)):
        _render_model_table(view, models)
    else:
        st.caption("No model has been trained or imported.")
    render_import_form(view)
    _render_training_curves(view)


def _render_model_table(view: DatasetView, models: pl.DataFrame) -> None:
    descriptions = _read_cached(view, "current", lambda snapshot: describe_current_models(snapshot, view.label_set))
    for description in descriptions.values():
        st.info(escape_markdown(description))
    st.caption("Val and test are macro F1, mIoU, or box or mask mAP at 0.5, as of each model's training or import.")
    is_outdated = pl.col("id").is_in(list(_read_cached(view, "outdated scores", find_outdated_scores)))
    if len(models.filter(is_outdated)):
        st.caption("A model that was fitted on groups that are now in val or test has no score here.")
        models = models.with_columns(pl.when(~is_outdated).then(pl.col("val", "test")))
    plans = [plan and msgspec.json.decode(plan, type=TrainingPlan).describe() for plan in models["plan"]]
    models = models.with_columns(plan=pl.Series(plans, dtype=pl.String).fill_null(""))
    st.dataframe(models, column_config=dict.fromkeys(("val", "test"), st.column_config.NumberColumn(format="percent")))


def _render_training_curves(view: DatasetView) -> None:
    curves: dict[str, Any] = {}
    for run in _list_runs(view):
        if run.status == "done" and run.verb in ("train", "pretrain"):
            stages = run.outcome.get("stages") or [(run.outcome.get("learned") or {}) | {"name": "pretraining"}]
            curves |= {f"{run.id}: {stage['name']}": stage["curve"] for stage in stages if stage.get("curve")}
    if not curves:
        return
    points = pl.DataFrame(curves[st.selectbox("Curves", curves)], infer_schema_length=None)
    x_name, *metric_names = (name for name in points.columns if name != "seconds")
    for column, metric_name in zip(st.columns(len(metric_names)), metric_names, strict=True):
        column.line_chart(points, x=x_name, y=metric_name, height=220)


def _render_confusion_matrix(view: DatasetView) -> None:
    split = st.segmented_control("Split", ("val", "test"), default="val", required=True, label_visibility="collapsed")
    predictions = _read_cached(
        view, "held-out predictions", lambda snapshot: load_held_out_predictions(snapshot, view.label_set)
    ).filter(split=split)
    if exposed_count := predictions["exposed"].sum():
        st.caption(f"{exposed_count:,} samples are left out: the model or its encoder was fitted on their groups.")
    predictions = predictions.filter(~pl.col("exposed")).drop_nulls("predicted")
    if predictions.is_empty():
        st.caption(f"This needs a classifier, and labels in {split}.")
        return
    classes = _find_most_confused_classes(predictions)
    cells = predictions.group_by("label", "predicted").len().sort(pl.all()).rows()
    matrix_column, gallery_column = st.columns(2)
    with matrix_column:
        selected_cell = (st.session_state.get("matrix") or {}).get("selection")
        render_component("matrix", view, "matrix", matrix_classes=classes, cells=cells, selected_cell=selected_cell)
    with gallery_column:
        if not selected_cell:
            st.caption("Click a cell to see its images.")
            return
        label, predicted = selected_cell
        title = f"Labelled {label}, predicted as {predicted}, in {split}"
        st.caption(escape_markdown(title))
        sample_ids = predictions.filter(label=label, predicted=predicted)["id"].to_list()
        render_sample_dialog(view, render_gallery(view, sample_ids, "matrix cell", title=title).event, sample_ids)


def _find_most_confused_classes(predictions: pl.DataFrame) -> list[str]:
    """Return, sorted by name, the MAX_MATRIX_CLASSES classes with the most false positives and false negatives."""
    is_error = pl.col("label") != pl.col("predicted")
    errors = pl.concat(predictions.select(name=column, errors=is_error) for column in ("label", "predicted"))
    ranking = errors.group_by("name").sum().sort("errors", "name", descending=[True, False])
    return ranking["name"].head(MAX_MATRIX_CLASSES).sort().to_list()


def _render_validation(view: DatasetView) -> None:
    run = find_last_run(view, "validate")
    if not run:
        st.caption("The gates have not been checked. Start the job `validate`.")
        return
    timestamp = f"{run.started_at:%d %b at %H:%M} UTC"
    if run.outcome["ok"]:
        st.success(f"Validation passed on {timestamp}.")
    else:
        st.error(f"Validation failed on {timestamp}.")
    st.dataframe(pl.DataFrame(run.outcome["checks"]), height="content")
