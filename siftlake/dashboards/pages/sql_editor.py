"""The SQL page: a read-only query editor."""

import polars as pl
import streamlit as st

import siftlake
from siftlake.cli.sql_output import format_query_csv
from siftlake.dashboards.pages.sample_detail import render_sample_dialog
from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.dashboards.widgets import display_errors, render_gallery
from siftlake.lake.sql_guard import PUBLIC_VIEWS

MAX_ROWS = 10_000
TIMEOUT_SECONDS = 30
EXAMPLE_QUERIES = {
    "The blurriest samples": "SELECT id, path, sharpness FROM samples ORDER BY sharpness LIMIT 48",
    "Labels by class and split": "SELECT label, split, count(*) AS samples\n"
    "FROM labels JOIN samples ON id = sample_id GROUP BY ALL ORDER BY ALL",
    "Where the model and the label differ": "SELECT sample_id, l.label, p.label AS prediction, confidence\n"
    "FROM labels l JOIN predictions p USING (sample_id, label_set, task)\n"
    "WHERE task = 'classify' AND l.label <> p.label ORDER BY confidence DESC",
    "The neighbours of a sample": "FROM neighbours((SELECT min(sample_id) FROM embeddings), 24)",
    "Labels by annotator": "SELECT annotator, count(*) AS labels FROM label_history GROUP BY ALL ORDER BY 2 DESC",
}
SCHEMA_QUERY = """
    SELECT table_name, string_agg(column_name, ', ' ORDER BY ordinal_position)
    FROM information_schema.columns GROUP BY 1"""


def render_page(view: DatasetView) -> None:
    # Streamlit discards a widget's state on another page, so the query has a key of its own.
    query = st.session_state.setdefault("sql_query", next(iter(EXAMPLE_QUERIES.values())))
    st.session_state.setdefault("sql_editor", query)
    editor_column, reference_column = st.columns([3, 1])
    with reference_column:
        st.selectbox("Examples", EXAMPLE_QUERIES, None, key="sql_example", on_change=_load_example)
    with editor_column:
        label = "One SELECT, over this data set. Ctrl+Enter runs it."
        st.text_area(label, height=140, key="sql_editor", on_change=_store_query)
        st.button("Run", type="primary")  # the text area commits when it loses the focus
        with display_errors():
            _render_result(view, query)
    with reference_column:
        _render_schema(view)


def _store_query() -> None:
    st.session_state["sql_query"] = st.session_state["sql_editor"]


def _load_example() -> None:
    if example := st.session_state["sql_example"]:
        st.session_state["sql_editor"] = EXAMPLE_QUERIES[example]
        _store_query()


def _render_schema(view: DatasetView) -> None:
    schema = view.reader.get_cached("schema", None, (), lambda: siftlake.sql(view.reader.lake, SCHEMA_QUERY))
    column_names = dict(schema.iter_rows())
    with st.container(height=620, border=False):
        st.markdown("\n\n".join(f"**{name}**  \n:gray[:small[{column_names[name]}]]" for name in PUBLIC_VIEWS))


def _render_result(view: DatasetView, query: str) -> None:
    def run_query() -> pl.DataFrame:
        return siftlake.sql(view.reader.lake, query, dataset=view.dataset, limit=MAX_ROWS + 1, seconds=TIMEOUT_SECONDS)

    all_rows = view.get_recent(("sql", query), run_query)
    rows = all_rows.head(MAX_ROWS)
    with st.container(horizontal=True, vertical_alignment="center"):
        if len(all_rows) > MAX_ROWS:
            st.caption(f"The first {MAX_ROWS:,} rows. `siftlake sql` returns all.")
        else:
            st.caption(f"{len(rows):,} rows")
        st.download_button(
            "CSV", lambda: format_query_csv(rows).encode("utf-8-sig"), "rows.csv", "text/csv", type="tertiary"
        )
    st.dataframe(rows, height="auto" if len(rows) < 6 else 240)
    if id_column := next((name for name in ("sample_id", "id") if rows.schema.get(name) == pl.String), None):
        sample_ids = rows[id_column].drop_nulls().unique(maintain_order=True).to_list()
        gallery = render_gallery(view, sample_ids, "rows", title=f"Rows of {query}")
        render_sample_dialog(view, gallery.event, sample_ids)
