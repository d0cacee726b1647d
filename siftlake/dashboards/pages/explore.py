"""The Explore page. `static/explore.js` owns its filters and selection; this module opens samples and starts jobs."""

import time
from dataclasses import asdict

import msgspec

from siftlake.dashboards.pages.job_status import launch_job
from siftlake.dashboards.pages.sample_detail import render_sample_dialog
from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.dashboards.services.model_predictions import list_models
from siftlake.dashboards.services.sample_query import SampleQuery, run_query
from siftlake.dashboards.widgets import build_bulk_action_data, render_component
from siftlake.tasks import ANNOTATION_TASK_SPECS


def render_page(view: DatasetView) -> None:
    # Streamlit drops the URL's fragment when it changes a parameter. New data makes the component write it again.
    data = {"rerun_time": time.time(), **build_bulk_action_data(view)}
    data["models"] = list(map(asdict, list_models(view)))
    data["has_objects"] = any(
        view.list_classes(task) for task, spec in ANNOTATION_TASK_SPECS.items() if spec.is_spatial
    )
    event = render_component("explore", view, "explore", **data).event or {}
    if text := event.get("prepare_text"):
        launch_job(view.reader.lake, "search", text=text, objects=event["objects"], **view.get_job_options("search"))
    if event.get("embed"):
        launch_job(view.reader.lake, "embed", **view.get_job_options("embed"))
    result_ids: list[str] = []
    if "query" in event:
        result_ids = run_query(view, msgspec.convert(event["query"], SampleQuery)).list_sample_ids()
    render_sample_dialog(view, event.get("sample"), result_ids, event.get("viewer"))
