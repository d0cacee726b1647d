"""The Review page: accept or dismiss open issues, highest score first."""

import streamlit as st

from siftlake.dashboards.pages.job_status import launch_job
from siftlake.dashboards.pages.labeller import open_sample_editor
from siftlake.dashboards.pages.sample_detail import render_sample_dialog
from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.dashboards.services.overview import find_last_run
from siftlake.dashboards.services.result_window import ResultWindow
from siftlake.dashboards.widgets import render_component, require_annotator
from siftlake.lake.runs import RunRecord


def render_page(view: DatasetView) -> None:
    last_audit = find_last_run(view, "audit")
    with st.container(horizontal=True, vertical_alignment="center"):
        if st.button("Audit again" if last_audit else "Run the audit", type="secondary" if last_audit else "primary"):
            launch_job(view.reader.lake, "audit", **view.get_job_options("audit"))
        if last_audit:
            _render_audit_notes(last_audit)
    if require_annotator():
        # The component stays mounted without open issues, so that the last decision can be undone.
        event = render_component("reviewer", view, "reviewer", has_audit=bool(last_audit)).event or {}
        if "edit" in event:
            open_sample_editor(event["edit"], event["task"], ResultWindow.from_results(event["ids"], event["edit"]))
        render_sample_dialog(view, event.get("open"))


def _render_audit_notes(audit: RunRecord) -> None:
    notes = [f"Not checked, {check}: {reason}" for check, reason in audit.outcome["not_run"].items()]
    if notes := notes + audit.outcome["notes"]:
        st.popover(f"Skipped checks and notes: {len(notes)}", icon=":material/warning:").text("\n".join(notes))
