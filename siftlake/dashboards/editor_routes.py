"""Read-only routes with which the viewer and the editor move between samples without a page rerun."""

from collections.abc import Callable
from typing import Any

import msgspec
import polars as pl
from starlette.responses import Response

from siftlake.dashboards.services.cached_reader import CachedReader
from siftlake.dashboards.services.dataset_view import DatasetView, SamplePreview
from siftlake.dashboards.services.labelling_queue import load_queue_previews
from siftlake.dashboards.services.model_predictions import ModelChoice, Overlay, load_overlays, resolve_models
from siftlake.errors import get_choice
from siftlake.tasks import ANNOTATION_TASK_SPECS

VIEWER_MASK_SIDE = 2048
MAX_FINISHED_SAMPLES = 1000
FINISHED_SAMPLES_QUERY = f"""
    SELECT sample_id FROM (
        SELECT sample_id, label_set, annotator, source, created_at, 'classify' AS task FROM label_history
        UNION ALL SELECT sample_id, label_set, annotator, source, created_at, task FROM annotations
    ) WHERE label_set = ? AND annotator = ? AND task = ? AND source <> 'model'
    GROUP BY 1 ORDER BY max(created_at) DESC, 1 LIMIT {MAX_FINISHED_SAMPLES}"""

type Parameters = dict[str, str]


def load_viewer_sample(view: DatasetView, sample_id: str) -> SamplePreview:
    """Return the preview of `sample_id` with its stored annotations. Raise KeyError if there is no such sample."""
    previews = add_video_names(view, view.load_previews([sample_id], VIEWER_MASK_SIDE))
    return {preview["id"]: preview for preview in previews}[sample_id]


def load_editor_sample(view: DatasetView, sample_id: str, task: str) -> SamplePreview:
    """Return the preview of `sample_id` with its starting point for `task`. Raise KeyError for an unknown sample."""
    get_choice("task", task, ANNOTATION_TASK_SPECS)
    queue = pl.DataFrame({"id": [sample_id], "reason": [""]})
    previews = add_video_names(view, load_queue_previews(view, queue, task))
    return {preview["id"]: preview for preview in previews}[sample_id]


def add_video_names(view: DatasetView, previews: list[SamplePreview]) -> list[SamplePreview]:
    """Return `previews`, each with its `video`, which is None for a still image."""
    videos = view.load_rows([preview["id"] for preview in previews])["video"]
    return [preview | {"video": video} for preview, video in zip(previews, videos, strict=True)]


def _get_sample(view: DatasetView, parameters: Parameters) -> SamplePreview:
    sample_id, task = parameters["sample"], parameters.get("task")
    sample = load_editor_sample(view, sample_id, task) if task else load_viewer_sample(view, sample_id)
    return sample | {"version": view.version}


def _get_overlay(view: DatasetView, parameters: Parameters) -> Overlay | None:
    """Return the overlay of `model` for `sample`, or None if the model has not predicted it."""
    (model,) = resolve_models(view, [ModelChoice(parameters["model"])])
    return load_overlays(view, model, [parameters["sample"]], VIEWER_MASK_SIDE).get(parameters["sample"])


def _list_video_frames(view: DatasetView, parameters: Parameters) -> dict[str, list[Any]]:
    """Return the `id` and `time_s` columns of the frames of one video, in presentation order."""
    frames = view.load_table().select("id", "time_s", "video").filter(video=parameters["video"])
    return frames.sort("time_s").drop("video").to_dict(as_series=False)


def _list_finished_samples(view: DatasetView, parameters: Parameters) -> list[str]:
    """Return the ids of the samples that the annotator labelled most recently, oldest first."""
    rows = view.query_frame(FINISHED_SAMPLES_QUERY, parameters["annotator"], parameters["task"])
    return view.load_rows(rows["sample_id"].reverse().to_list())["id"].to_list()


def _create_handler(
    read: Callable[[DatasetView, Parameters], object],
) -> Callable[[CachedReader, Parameters, bytes], Response]:
    def handle_request(reader: CachedReader, parameters: Parameters, body: bytes) -> Response:
        reader.refresh()
        view = DatasetView(reader, parameters["dataset"], parameters["label_set"])
        return Response(msgspec.json.encode(read(view, parameters)), media_type="application/json")

    return handle_request


EDITOR_HANDLERS = {
    "/lake/editor/sample": _create_handler(_get_sample),
    "/lake/editor/overlay": _create_handler(_get_overlay),
    "/lake/editor/frames": _create_handler(_list_video_frames),
    "/lake/editor/finished": _create_handler(_list_finished_samples),
}
