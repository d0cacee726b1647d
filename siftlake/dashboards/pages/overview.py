"""The Overview page, and the ingestion form that replaces every page while the lake is empty."""

import altair as alt
import polars as pl
import streamlit as st

from siftlake.dashboards.component_data import load_class_colours
from siftlake.dashboards.pages.job_status import launch_job, render_finished_jobs
from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.dashboards.services.learning_curve import request_learning_curve
from siftlake.dashboards.services.overview import DATASETS_QUERY, Overview, compute_overview, find_unused_labels
from siftlake.dashboards.widgets import display_errors, escape_markdown, switch_page
from siftlake.lake.store import Lake
from siftlake.pipelines.labels.label_import import CLASS_DIRECTORIES

MAX_CHART_CLASSES = 30
CURVE_POLL_SECONDS = 2
ISSUE_COLOUR = "#d97706"
# next step -> its button's label, and the page that the button opens; None starts that command as a job instead
NEXT_STEP_BUTTONS = {
    "embed": ("Embed them", None),
    "audit": ("Run the audit", None),
    "train": ("Train a model", "models"),
    "review": ("Review them", "review"),
    "label": ("Start labelling", "label"),
    "export": ("Explore and export", "explore"),
}
# title -> the value of `--labels`, and an explanation
LABEL_SOURCES = {
    "Annotation files, if any": (None, "COCO, YOLO, VOC, CVAT, Label Studio or masks"),
    "Subdirectory names": (CLASS_DIRECTORIES, "One subdirectory for each class, as in cat/001.jpg"),
    "None": ("none", "Start without labels"),
}


def render_page(view: DatasetView) -> None:
    overview = compute_overview(view)
    _render_counts(overview)
    _render_unused_labels(view)
    _render_next_step(view, overview)
    _render_rejects(view)
    classes_column, curve_column, issues_column = st.columns([3, 4, 2], gap="medium")
    with classes_column:
        st.subheader("Classes")
        colours = load_class_colours(view)
        colour = alt.Color("label:N", scale=alt.Scale(domain=list(colours), range=list(colours.values())), legend=None)
        _render_bar_chart(overview.class_counts.head(MAX_CHART_CLASSES), "label", colour, "No sample has a label yet.")
    with issues_column:
        st.subheader("Open issues")
        empty_message = "The audit has not run." if overview.next_step in ("embed", "audit") else "None."
        _render_bar_chart(overview.issue_counts, "kind", alt.value(ISSUE_COLOUR), empty_message)
    st.subheader("Data sets")
    st.dataframe(view.reader.query_frame(None, DATASETS_QUERY), width="content")
    with st.expander("Add images or video"):
        _render_ingest_form(view.reader.lake)
    with curve_column, display_errors():  # last, because it is the slowest
        st.subheader("Learning curve")
        _render_learning_curve(view)


def render_empty_lake(lake: Lake) -> None:
    st.title("This lake is empty")
    st.write(
        "Enter a directory. Siftlake reads it, embeds and audits the images, and selects the first ones to label. "
        "Your files stay where they are."
    )
    _render_ingest_form(lake)
    render_finished_jobs(lake)


def _render_counts(overview: Overview) -> None:
    counts = {
        "Samples": overview.sample_count,
        "Labelled": overview.labelled_count,
        "Accepted from a model": overview.accepted_count,
        "In the queue": overview.queued_count,
        "Open issues": int(overview.issue_counts["samples"].sum()),
    }
    for column, (title, count) in zip(st.columns(len(counts)), counts.items(), strict=True):
        column.metric(title, f"{count:,}", border=True)


def _render_next_step(view: DatasetView, overview: Overview) -> None:
    button_label, url_path = NEXT_STEP_BUTTONS[overview.next_step]
    with st.container(border=True, horizontal=True, vertical_alignment="center"):
        st.markdown(f"**Next:** {overview.next_step_reason}", width="stretch")
        if st.button(button_label, type="primary"):
            if url_path:
                switch_page(url_path)
            else:
                launch_job(view.reader.lake, overview.next_step, **view.get_job_options(overview.next_step))


def _render_unused_labels(view: DatasetView) -> None:
    for options in find_unused_labels(view):
        if options["labels"] == CLASS_DIRECTORIES:
            finding, button_label = f"The subdirectories of {options['source']} look like classes", "Use them as labels"
        else:
            finding, button_label = f"{options['labels']} looks like a label table", "Import its labels"
        with st.container(border=True, horizontal=True, vertical_alignment="center"):
            st.markdown(escape_markdown(f"{finding}, but no labels were imported."), width="stretch")
            if st.button(button_label, f"unused labels {options['source']}", type="primary"):
                launch_job(view.reader.lake, "ingest", **options, **view.get_job_options("ingest"))


def _render_rejects(view: DatasetView) -> None:
    if len(rejects := view.reader.query_frame(view.dataset, "SELECT uri AS file, reason FROM rejects ORDER BY 1")):
        st.expander(f"Rejected files: {len(rejects):,}", icon=":material/warning:").dataframe(rejects)


def _render_ingest_form(lake: Lake) -> None:
    with st.form("ingest", border=False):
        source = st.text_input("Directory on the server", placeholder="/data/photos").strip()
        dataset = st.text_input("Name of the data set", placeholder="The directory's name").strip()
        captions = [caption for _, caption in LABEL_SOURCES.values()]
        labels, _ = LABEL_SOURCES[st.radio("Take labels from", LABEL_SOURCES, captions=captions, horizontal=True)]
        if st.form_submit_button("Ingest", type="primary") and source:
            launch_job(lake, "run", source=source, dataset=dataset or None, labels=labels)


def _render_bar_chart(counts: pl.DataFrame, category_column: str, colour: object, empty_message: str) -> None:
    if counts.is_empty():
        st.caption(empty_message)
        return
    bars = alt.Chart(counts, height=alt.Step(24)).mark_bar(cornerRadiusEnd=3)
    x_axis = alt.X("samples:Q", title=None, axis=alt.Axis(tickMinStep=1, format=",d"))
    y_axis = alt.Y(f"{category_column}:N", sort=None, title=None)
    st.altair_chart(bars.encode(x_axis, y_axis, color=colour, tooltip=counts.columns))


def _render_learning_curve(view: DatasetView) -> None:
    with st.spinner("Refitting on the earlier labels"):
        result = request_learning_curve(view)
    if result is None:
        st.caption("Refitting on the earlier labels. The curve appears here when that is done.")
        _rerun_when_curve_is_ready(view)
        return
    if result["curve"]:
        label_counts = [point["labels"] for point in result["curve"]]
        x_axis = alt.X("labels:Q", scale=alt.Scale(type="log", nice=False), axis=alt.Axis(values=label_counts))
        y_axis = alt.Y(
            "score:Q", title=f"{result['figure']} on val", scale=alt.Scale(zero=False), axis=alt.Axis(format="%")
        )
        chart = alt.Chart(pl.DataFrame(result["curve"]), height=260).encode(x_axis)
        interval = chart.mark_area(opacity=0.15).encode(y="low:Q", y2="high:Q")
        st.altair_chart(interval + chart.mark_line(point=True).encode(y_axis))
    forecasts = [
        f"{gain['labels']:,} more labels: about {100 * gain['score']:+z.1f} points." for gain in result["gains"]
    ]
    st.caption(escape_markdown(" ".join([*forecasts, result["reason"]])))


@st.fragment(run_every=CURVE_POLL_SECONDS)
def _rerun_when_curve_is_ready(view: DatasetView) -> None:
    with display_errors():
        view.reader.refresh()
        if request_learning_curve(view):
            st.rerun()
