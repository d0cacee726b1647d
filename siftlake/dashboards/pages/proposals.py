"""The Proposals page: start `propose`, look through its proposals, and accept or reject them."""

import math

import polars as pl
import streamlit as st

import siftlake
from siftlake.cli.summaries.proposals import format_decision_counts
from siftlake.dashboards.pages.job_status import launch_job
from siftlake.dashboards.pages.labeller import open_sample_editor
from siftlake.dashboards.services.dataset_view import DatasetView, SamplePreview, build_id_filter, encode_overlay
from siftlake.dashboards.services.proposals import UNDECIDED_PROPOSALS_QUERY, load_proposed_annotations
from siftlake.dashboards.services.result_window import ResultWindow
from siftlake.dashboards.widgets import (
    display_errors,
    escape_markdown,
    get_annotator,
    render_component,
    require_annotator,
)
from siftlake.formats.annotations.schema import ImageAnnotation
from siftlake.pipelines.datasets.dataset_scope import HOLDOUT_SPLITS
from siftlake.tasks import DETECT, SEGMENT

PAGE_SIZE = 24
TILE_MASK_SIDE = 320
JOB_TITLES = {"boxes": "Outline every box", "frames": "Propagate labelled frames"}
GROUP_TITLES: dict[tuple[object, ...], str] = {  # by task and method
    (DETECT, "boxes"): "Outlines of boxes",
    (DETECT, "frames"): "Propagated objects",
    (SEGMENT, "frames"): "Propagated masks",
}
SORT_COLUMNS = {"By path": "index", "Least confident first": "confidence"}
CAN_ACCEPT_IN_BULK = (pl.col("status") == "pending") & ~pl.col("split").fill_null("train").is_in(HOLDOUT_SPLITS)


def render_page(view: DatasetView) -> None:
    with st.container(horizontal=True):
        for source, title in JOB_TITLES.items():
            if st.button(title):
                launch_job(view.reader.lake, "propose", source=source, **view.get_job_options("propose"))
    if summary := st.session_state.pop("decision_summary", None):
        st.success(escape_markdown(summary))
    proposals = view.query_frame(UNDECIDED_PROPOSALS_QUERY)
    if proposals.is_empty():
        st.info("No proposal is waiting. Draw boxes, or annotate a frame of a video, and use a button above.")
    elif require_annotator():
        _render_proposals(view, proposals)


def _render_proposals(view: DatasetView, proposals: pl.DataFrame) -> None:
    with st.container(horizontal=True, vertical_alignment="bottom"):
        groups = proposals.partition_by("task", "method", as_dict=True)
        titles = {GROUP_TITLES[key]: group for key, group in groups.items()}
        proposals = titles[st.selectbox("Proposals", titles, width=200)]
        proposals = proposals.with_row_index().sort(
            SORT_COLUMNS[st.selectbox("Order", SORT_COLUMNS, width=200)], "index"
        )
        page_count = math.ceil(len(proposals) / PAGE_SIZE)
        page_number = st.number_input(f"Page of {page_count:,}", 1, page_count, width=120)
        page = proposals.slice((page_number - 1) * PAGE_SIZE, PAGE_SIZE)
        _render_decision_button(view, "Accept {:,} on this page", page.filter(CAN_ACCEPT_IN_BULK), is_primary=True)
        _render_decision_button(view, "Accept all {:,}", proposals.filter(CAN_ACCEPT_IN_BULK))
        _render_decision_button(view, "Reject {:,} on this page", page, reject=True)
    st.caption("Click an image to correct or accept it. Unsure frames, and val and test, are accepted only that way.")
    if sample_id := render_component("proposals", view, "proposals", previews=_load_previews(view, page)).event:
        open_sample_editor(sample_id, page["task"][0], ResultWindow.from_results(proposals["id"].to_list(), sample_id))


def _render_decision_button(
    view: DatasetView, title: str, proposals: pl.DataFrame, reject: bool = False, is_primary: bool = False
) -> None:
    """The callback holds the displayed `proposals`, so that it never decides on any that a job has added since."""

    def decide() -> None:
        where = build_id_filter(proposals["id"].to_list())
        options = {"source": proposals["method"][0], "task": proposals["task"][0], "reject": reject}
        with display_errors():
            result = siftlake.accept(where=where, annotator=get_annotator(), **options, **view.scope)
            assert result.proposals
            st.session_state["decision_summary"] = " ".join(format_decision_counts(result.proposals, is_dry_run=False))

    st.button(
        title.format(len(proposals)),
        key=title,
        on_click=decide,
        type="primary" if is_primary else "secondary",
        disabled=proposals.is_empty(),
    )


def _load_previews(view: DatasetView, page: pl.DataFrame) -> list[SamplePreview]:
    """Return the previews of `page`, with the proposed boxes or mask in place of the stored ones."""
    sample_ids = page["id"].to_list()
    annotations = load_proposed_annotations(view, sample_ids, page["task"][0])
    overlays = {
        sample_id: encode_overlay(
            ImageAnnotation(sample_id, shapes=proposal.shapes, mask=proposal.mask), TILE_MASK_SIDE
        )
        for sample_id, proposal in annotations.items()
    }
    rows = page.select("id", "status", "confidence").rows_by_key("id", named=True, unique=True)
    return [
        preview | rows[preview["id"]] | overlays.get(preview["id"], {"boxes": None, "mask": None})
        for preview in view.load_previews(sample_ids)
    ]
