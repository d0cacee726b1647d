"""Streamlit widgets and session state that the pages share."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import streamlit as st

from siftlake.dashboards.component_data import build_component_data
from siftlake.dashboards.explore_routes import PAGE_SIZE
from siftlake.dashboards.routes import STATIC_DIRECTORY
from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.errors import SiftlakeError
from siftlake.formats.export_formats import FORMATS
from siftlake.tasks import CLASSIFY

MODULE_LOADER = """
export default function (component) {
  import(`${location.origin}/lake/static/${component.data.module}.js`).then((module) => module.default(component));
}"""
COMPONENT_OUTPUTS = ("selection", "event", "refresh", "navigation")
SCOPE_KEYS = ("dataset", "label_set", "annotator")  # in the session state and in the URL


@cache
def _register_component() -> Any:
    stylesheets = sorted(STATIC_DIRECTORY.rglob("*.css"), key=lambda path: (path.name != "style.css", path))
    css = "\n".join(path.read_text() for path in stylesheets)
    return st.components.v2.component("siftlake", css=css, js=MODULE_LOADER)


def render_component(module: str, view: DatasetView, key: str, **data: Any) -> Any:
    """Mount `static/MODULE.js`, which receives `data` as `component.data`.

    In the result, `selection` persists across reruns, and `event` is set for one rerun only. A component that triggers
    `refresh` reruns the whole page, also from inside a dialog, and `navigation` opens the page with that URL path.
    """
    shared_data = {"module": module, **build_component_data(view, get_annotator())}
    callbacks = {f"on_{output}_change": lambda: None for output in COMPONENT_OUTPUTS}
    outputs = _register_component()(key=key, data=shared_data | data, **callbacks)
    if outputs.refresh:
        st.rerun()
    if outputs.navigation:
        switch_page(outputs.navigation)
    return outputs


def render_gallery(view: DatasetView, sample_ids: Sequence[str], key: str, **options: Any) -> Any:
    """Render a grid of thumbnails with bulk actions. `static/gallery.js` describes the `options`."""
    ids = view.load_rows(sample_ids)["id"].to_list()
    data = {"title": key, "max_height": "60dvh", **build_bulk_action_data(view), **options}
    return render_component("gallery", view, key, ids=ids, previews=view.load_previews(ids[:PAGE_SIZE]), **data)


def build_bulk_action_data(view: DatasetView) -> dict[str, list[str]]:
    """Return the choices that the forms of `static/explore/bulk_actions.js` offer."""
    return {
        "label_classes": view.list_classes(CLASSIFY),
        "export_formats": list(FORMATS),
        "subset_names": view.list_subsets(),
    }


def render_class_selector(view: DatasetView, key: str | None = None) -> str | None:
    """Return the class label that the user selected or typed, if any."""
    classes = view.list_classes(CLASSIFY)
    return st.selectbox("Class", classes, None, accept_new_options=True, placeholder="Choose or type", key=key)


def get_scope_parameters() -> dict[str, str]:
    """Return the URL parameters that name the data set, the label set and the annotator."""
    return {key: st.session_state[key] for key in SCOPE_KEYS}


def get_annotator() -> str:
    return str(st.session_state.get("annotator", "")).strip()


def require_annotator() -> bool:
    """Return whether the user has entered a name, and ask for one if not."""
    if not get_annotator():
        st.info("Enter your name at the top. It is stored with your labels, and gives you a queue of your own.")
    return bool(get_annotator())


def escape_markdown(text: object) -> str:
    """Escape all ASCII punctuation, since most Streamlit elements interpret their text as Markdown."""
    return re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", str(text))


@contextmanager
def display_errors() -> Iterator[None]:
    """Show a SiftlakeError as a message instead of a traceback."""
    try:
        yield
    except SiftlakeError as error:
        st.error(escape_markdown(error))


def switch_page(url_path: str) -> None:
    """Close any sample dialog, and open the page `url_path` in the same scope."""
    st.session_state.pop("open_sample", None)
    if url_path == st.session_state["url_path"]:
        st.rerun()  # unlike `st.switch_page`, this leaves the URL as it is
    st.switch_page(st.session_state["pages"][url_path], query_params=get_scope_parameters())
