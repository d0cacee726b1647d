"""The layout around every page: a top bar with the navigation and the scope, and the notifications."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import streamlit as st
from starlette.responses import RedirectResponse
from starlette.routing import Route

from siftlake import defaults
from siftlake.dashboards.component_data import build_component_data, load_class_data
from siftlake.dashboards.explore_routes import ResultRequest, load_result
from siftlake.dashboards.pages import (
    explore,
    history,
    label,
    models,
    notifications,
    overview,
    proposals,
    review,
    sql_editor,
)
from siftlake.dashboards.pages.scope_selectors import LABEL_SETS_QUERY, render_scope_selectors
from siftlake.dashboards.services.cached_reader import CachedReader
from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.dashboards.services.overview import DATASETS_QUERY, compute_overview
from siftlake.dashboards.services.sample_query import SampleQuery
from siftlake.dashboards.services.sql_condition import CLASS_USES_QUERY
from siftlake.dashboards.widgets import display_errors, get_scope_parameters
from siftlake.errors import SiftlakeError
from siftlake.lake.snapshot import list_datasets

type PageRenderer = Callable[[DatasetView], None]

# URL path -> title and renderer
PAGES: dict[str, tuple[str, PageRenderer]] = {
    "overview": ("Overview", overview.render_page),
    "explore": ("Explore", explore.render_page),
    "label": ("Label", label.render_page),
    "proposals": ("Proposals", proposals.render_page),
    "review": ("Review", review.render_page),
    "sql": ("SQL", sql_editor.render_page),
    "models": ("Models and jobs", models.render_page),
}
STYLESHEET_PATH = Path(__file__).with_name("page.css")
# Streamlit serves the first page only at the root.
OVERVIEW_REDIRECT = Route("/overview", lambda request: RedirectResponse(f"/?{request.url.query}"))
FIRST_PAGE_TIMEOUT_SECONDS = 15

_has_rendered_page = threading.Event()


def render_app(reader: CachedReader) -> None:
    """Render the current page. Streamlit calls this on every rerun."""
    st.set_page_config("Siftlake", layout="wide")
    st.html(STYLESHEET_PATH)
    pages = {
        url_path: st.Page(partial(_render_layout, reader, url_path), title=title, url_path=url_path)
        for url_path, (title, _) in PAGES.items()
    }
    st.session_state["pages"] = pages
    st.navigation(list(pages.values()), position="hidden").run()
    _has_rendered_page.set()


def warm_cache(reader: CachedReader) -> None:
    """Load the first data set, so that the first page request does not wait for it.

    The table of a large lake takes seconds and the Overview does not need it, so it is loaded after the first page.
    """
    with suppress(SiftlakeError):
        if datasets := list_datasets(reader.refresh()):
            view = DatasetView(reader, datasets[0], defaults.LABEL_SET)
            reader.query_frame(view.dataset, LABEL_SETS_QUERY)
            if view.read_snapshot(lambda snapshot: snapshot.uses_view_cache):
                compute_overview(view)
                load_class_data(view)
                reader.query_frame(None, DATASETS_QUERY)
                _has_rendered_page.wait(FIRST_PAGE_TIMEOUT_SECONDS)
            load_result(view, ResultRequest(SampleQuery()))
            build_component_data(view, "")
            view.list_classes()
            reader.query_frame(view.dataset, CLASS_USES_QUERY)
            reader.load_original_uris()


def _render_layout(reader: CachedReader, url_path: str) -> None:
    if st.session_state.get("url_path") != url_path:
        st.session_state["url_path"] = url_path
        st.session_state.pop("open_sample", None)  # the Back button leaves a page without dismissing its dialog
    with display_errors():
        datasets = list_datasets(reader.refresh())
        view = _render_top_bar(reader, datasets, url_path) if datasets else None
        notifications.render_notifications(reader, datasets)
        if view:
            PAGES[url_path][1](view)
        else:
            overview.render_empty_lake(reader.lake)
            if reader.refresh():
                st.subheader("History")
                history.render_history(reader, None)


def _render_top_bar(reader: CachedReader, datasets: list[str], current_url_path: str) -> DatasetView:
    """Render the page links and the scope. Unlike Streamlit's own navigation, these links keep the scope in the URL."""
    with st.container(key="top_bar", horizontal=True, horizontal_alignment="distribute", gap="xsmall"):
        navigation = st.container(
            horizontal=True, width="content", height="stretch", vertical_alignment="center", gap="xxsmall"
        )
        with st.container(key="scope", horizontal=True, width="content"):
            view = render_scope_selectors(reader, datasets)
    for url_path, page in st.session_state["pages"].items():
        key = "current_page" if url_path == current_url_path else None
        navigation.container(key=key, width="content").page_link(page, query_params=get_scope_parameters())
    return view
