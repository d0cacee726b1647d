"""The inputs for the data set, the label set and the annotator, which are kept in the URL."""

import streamlit as st

from siftlake import defaults
from siftlake.dashboards.services.cached_reader import CachedReader
from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.dashboards.widgets import SCOPE_KEYS, get_scope_parameters

LABEL_SETS_QUERY = "SELECT label_set FROM _classes WHERE live UNION SELECT label_set FROM _last_picks"
# The session state that does not belong to one data set or label set.
SESSION_KEYS = (*SCOPE_KEYS, "scope_of_state", "pages", "url_path", "notification_state", "last_write", "sql_query")


def render_scope_selectors(reader: CachedReader, datasets: list[str]) -> DatasetView:
    """Render the inputs, and return the view that they choose.

    The URL determines the data set and the label set, so the browser's Back button restores them.
    """
    state, parameters = st.session_state, st.query_params
    dataset = parameters.get("dataset") or state.get("dataset")
    state["dataset"] = dataset = dataset if dataset in datasets else datasets[0]
    state["label_set"] = label_set = parameters.get("label_set") or state.get("label_set") or defaults.LABEL_SET
    state.setdefault("annotator", parameters.get("annotator", ""))
    if state.setdefault("scope_of_state", (dataset, label_set)) != (dataset, label_set):
        for stale_key in state.keys() - set(SESSION_KEYS):
            del state[stale_key]
        state["scope_of_state"] = dataset, label_set

    label_sets = sorted({defaults.LABEL_SET, label_set, *reader.query_frame(dataset, LABEL_SETS_QUERY)["label_set"]})
    st.selectbox("Data set", datasets, key="dataset", on_change=_write_scope_to_url, width=230)
    st.selectbox(
        "Label set", label_sets, key="label_set", on_change=_write_scope_to_url, accept_new_options=True, width=190
    )
    # Streamlit resets a widget to its default on another page, so the name is stored under a key of its own.
    st.text_input("Your name", state["annotator"], key="annotator_input", on_change=_store_annotator, width=180)
    _write_scope_to_url()
    return DatasetView(reader, dataset, label_set)


def switch_dataset(dataset: str) -> None:
    st.query_params["dataset"] = dataset


def _store_annotator() -> None:
    st.session_state["annotator"] = st.session_state["annotator_input"]


def _write_scope_to_url() -> None:
    """Put the scope in the URL, and remove the token. Each write is an entry of the browser's history."""
    current_parameters = st.query_params.to_dict()
    parameters = {name: value for name, value in current_parameters.items() if name != "token"} | get_scope_parameters()
    if parameters != current_parameters:
        st.query_params.from_dict(parameters)
