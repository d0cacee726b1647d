"""The dialog that shows one sample."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any
from uuid import uuid4

import streamlit as st

from siftlake.dashboards.editor_routes import load_viewer_sample
from siftlake.dashboards.pages.labeller import open_sample_editor
from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.dashboards.services.labelling_queue import has_human_label
from siftlake.dashboards.services.model_predictions import list_models
from siftlake.dashboards.services.result_window import ResultWindow
from siftlake.dashboards.services.similarity import find_similar_samples
from siftlake.dashboards.widgets import (
    display_errors,
    render_class_selector,
    render_component,
    render_gallery,
    require_annotator,
)
from siftlake.dashboards.write_controls import render_write_button
from siftlake.tasks import DETECT, SEGMENT, TAG

SIMILAR_SAMPLE_COUNT = 20
EDITOR_BUTTONS = {TAG: "Edit tags", DETECT: "Draw boxes", SEGMENT: "Paint a mask"}
HIDDEN_COLUMNS = ("content_hash", "group_id", "folder", "drawn")
LABEL_HISTORY_QUERY = """
    SELECT label, source, annotator, origin, created_at FROM label_history WHERE label_set = $1 AND sample_id = $2
    UNION ALL SELECT CASE task WHEN 'tag' THEN 'tags: ' || if(tags = [], 'none', array_to_string(tags, ', '))
                               WHEN 'detect' THEN len(objects) || ' boxes' ELSE 'a mask' END,
                     source, annotator, origin, created_at
    FROM annotations WHERE label_set = $1 AND sample_id = $2 ORDER BY created_at DESC"""


@dataclass(frozen=True)
class OpenSample:
    """The sample that the dialog was opened on, and the list that the viewer moves through."""

    sample_id: str
    results: ResultWindow
    viewer_options: dict[str, Any]  # see static/viewer.js
    viewer_key: str = field(default_factory=lambda: f"viewer {uuid4()}")

    def get_current_id(self) -> str:
        """Return the id of the sample that the viewer has moved to."""
        return str((st.session_state.get(self.viewer_key) or {}).get("selection") or self.sample_id)


def render_sample_dialog(
    view: DatasetView,
    clicked_id: str | None,
    result_ids: Sequence[str] = (),
    viewer_options: dict[str, Any] | None = None,
) -> None:
    """Open the dialog for `clicked_id` if that is set. An open dialog stays open across reruns until dismissed.

    The viewer's previous and next keys follow `result_ids`.
    """
    if clicked_id:
        _open_sample(clicked_id, result_ids, viewer_options or {})
    if "open_sample" in st.session_state:
        st.dialog("Sample", width="large", on_dismiss=_close_dialog)(_render_sample)(view)


def _open_sample(sample_id: str, result_ids: Sequence[str], viewer_options: dict[str, Any]) -> None:
    results = ResultWindow.from_results(result_ids, sample_id)
    st.session_state["open_sample"] = OpenSample(sample_id, results, viewer_options)


def _close_dialog() -> None:
    st.session_state.pop("open_sample", None)


def _render_sample(view: DatasetView) -> None:
    opened: OpenSample | None = st.session_state.get("open_sample")
    if not opened:
        return
    sample_id = opened.get_current_id()
    rows = view.load_rows([sample_id])
    if rows.is_empty():
        st.info("This sample is no longer in the data set.")
        return
    sample = rows.row(0, named=True)
    preview = load_viewer_sample(view, sample_id)
    data = {"results": asdict(opened.results), "models": list(map(asdict, list_models(view)))}
    render_component("viewer", view, opened.viewer_key, sample=preview, options=opened.viewer_options, **data)
    with display_errors():
        if require_annotator():
            _render_actions(view, sample, opened.results)
    attribute_column, history_column = st.columns([2, 3])
    attribute_column.text(_format_attributes(sample))
    history = view.read_snapshot(lambda snapshot: snapshot.query_frame(LABEL_HISTORY_QUERY, view.label_set, sample_id))
    if len(history):
        history_column.caption("Label history")
        history_column.dataframe(history)
    if similar_ids := find_similar_samples(view, [sample_id], SIMILAR_SAMPLE_COUNT)[sample_id]:
        st.caption("Similar samples")
        if clicked_id := render_gallery(view, similar_ids, f"similar {sample_id}", title="Similar samples").event:
            _open_sample(clicked_id, similar_ids, {"models": opened.viewer_options.get("models", [])})
            st.rerun()


def _format_attributes(sample: dict[str, Any]) -> str:
    values = {name: f"{value:.3g}" if isinstance(value, float) else value for name, value in sample.items()}
    return "\n".join(
        f"{name}: {value}"
        for name, value in values.items()
        if value not in (None, False) and name not in HIDDEN_COLUMNS
    )


def _render_actions(view: DatasetView, sample: dict[str, Any], results: ResultWindow) -> None:
    """The class and its Save button are keyed by sample, so a label never reaches a sample that the viewer moved to."""
    sample_id = sample["id"]
    with st.container(horizontal=True, vertical_alignment="bottom"):
        label = render_class_selector(view, key=f"class {sample_id}")
        fields: dict[str, Any] = {"label": label, "review": has_human_label(sample), "disabled": not label}
        render_write_button(view, "Save", "save label", "annotate", [sample_id], **fields)
        for task, title in EDITOR_BUTTONS.items():
            if st.button(title):
                _close_dialog()
                open_sample_editor(sample_id, task, results)
