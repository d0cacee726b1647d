"""Streamlit buttons that write to the lake, and the report of their result."""

import hashlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
import streamlit as st

from siftlake.dashboards.services.cached_reader import CachedReader
from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.dashboards.widgets import escape_markdown, get_annotator
from siftlake.dashboards.writes.log import apply_write, has_later_write
from siftlake.dashboards.writes.schema import Action, WriteRequest, WriteResult, format_count
from siftlake.errors import SiftlakeError

DOUBLE_CLICK_SECONDS = 0.5
STATUS_POLL_SECONDS = 2
OVERRULABLE_ACTIONS = ("annotate", "skip", "unusable", "restore")


@dataclass
class LastWrite:
    request: WriteRequest
    result: WriteResult | None  # None if the request failed
    error: str = ""
    finish_time: float = field(default_factory=time.monotonic)
    page_url: str | None = None  # of the page that first showed it, without the query string


def render_write_button(
    view: DatasetView,
    title: str,
    key: str,
    action: Action,
    samples: Sequence[str],
    *,
    type: Literal["primary", "secondary"] = "secondary",
    disabled: bool = False,
    on_done: Callable[[WriteResult], object] | None = None,
    **fields: Any,
) -> None:
    """Render a button that applies `action` to `samples`. `fields` are further fields of the WriteRequest.

    A click sends the request of the rerun that rendered the button, so it acts on what the user saw.
    """
    scope = {"dataset": view.dataset, "label_set": view.label_set, "annotator": get_annotator()}
    fields = {"hand_picked": True, **scope, **fields}
    request = WriteRequest(request_id="", action=action, samples=list(samples), version=view.version, **fields)
    _render_request_button(view.reader, title, key, request, on_done, type=type, disabled=disabled)


def render_undo_button(source: DatasetView | CachedReader, title: str, run_id: str, key: str = "undo") -> None:
    """Render a button that undoes the run `run_id`."""
    reader = source.reader if isinstance(source, DatasetView) else source
    request = WriteRequest(
        request_id="", action="undo", dataset="", label_set="", annotator="", run=run_id, version=reader.get_version()
    )
    _render_request_button(reader, title, key, request)


def render_write_status(reader: CachedReader) -> None:
    """Show the result of this session's last button press, with buttons to undo, overrule or retry it."""
    if last_write := st.session_state.get("last_write"):
        last_write.page_url = last_write.page_url or st.context.url
        _render_last_write(reader, last_write.page_url == st.context.url)


# It polls, since a component can undo or supersede the write without a rerun of the page.
@st.fragment(run_every=STATUS_POLL_SECONDS)
def _render_last_write(reader: CachedReader, is_same_page: bool) -> None:
    last_write: LastWrite | None = st.session_state.get("last_write")
    if not last_write or _is_outdated(reader, last_write.result, is_same_page):
        st.session_state.pop("last_write", None)
        return
    request, result = last_write.request, last_write.result
    if not result:
        st.error(escape_markdown(f"Nothing was changed. {last_write.error}"))
        _render_request_button(reader, "Retry", "retry", request)
        return
    rejected_ids = result.conflicts + result.outranked
    show_message = st.warning if rejected_ids else st.success if result.run else st.info
    show_message(escape_markdown(result.message))
    with st.container(horizontal=True):
        if result.run and request.action != "undo":
            render_undo_button(reader, "Undo that", result.run, "undo last write")
        if rejected_ids and request.action in OVERRULABLE_ACTIONS:
            overruling = msgspec.structs.replace(request, samples=rejected_ids, version=result.version, review=True)
            _render_request_button(reader, f"Overrule for {format_count(len(rejected_ids))}", "overrule", overruling)
        st.button("Dismiss", "dismiss last write", on_click=lambda: st.session_state.pop("last_write", None))


def _is_outdated(reader: CachedReader, result: WriteResult | None, is_same_page: bool) -> bool:
    """Return whether the write is undone, or succeeded and was followed by another write or a change of page."""
    if not result:
        return False
    if any(run.id == result.run and run.status == "undone" for run in reader.refresh()):
        return True
    is_followed = not is_same_page or has_later_write(reader, get_annotator(), result.version)
    return is_followed and not (result.conflicts or result.outranked)


def _render_request_button(
    reader: CachedReader,
    title: str,
    key: str,
    request: WriteRequest,
    on_done: Callable[[WriteResult], object] | None = None,
    **button_options: Any,
) -> None:
    # A button for other samples is another widget, so a late click cannot reach it.
    content_digest = _hash_content(request)
    request = msgspec.structs.replace(request, request_id=f"{content_digest}-{request.version}")
    arguments = reader, request, on_done
    if st.button(title, f"{key} {content_digest}", on_click=_submit_request, args=arguments, **button_options):
        st.rerun()  # the whole page, also if the button is in a dialog


def _hash_content(request: WriteRequest) -> str:
    content = msgspec.json.encode(msgspec.structs.replace(request, request_id="", version=None))
    return hashlib.sha256(content).hexdigest()[:32]


def _submit_request(
    reader: CachedReader, request: WriteRequest, on_done: Callable[[WriteResult], object] | None
) -> None:
    previous: LastWrite | None = st.session_state.get("last_write")
    is_repeat = previous and previous.request.action == request.action
    if previous and is_repeat and time.monotonic() - previous.finish_time < DOUBLE_CLICK_SECONDS:
        return
    try:
        result = apply_write(reader, request)
    except SiftlakeError as error:
        st.session_state["last_write"] = LastWrite(request, None, str(error))
        return
    if (
        previous
        and previous.result
        and not (result.run or result.conflicts)
        and _hash_content(previous.request) == _hash_content(request)
    ):
        return  # a late second click keeps the report of the first, with its undo button
    st.session_state["last_write"] = LastWrite(request, result)
    if on_done:
        on_done(result)
