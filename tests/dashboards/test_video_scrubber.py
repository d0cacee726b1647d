"""The scrubber moves through a video's frames in presentation order."""

from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

import siftlake
from tests.support.basics import query_rows
from tests.support.browser import drag_pointer, serve_dashboard
from tests.support.editor import Editor
from tests.support.videos import write_video


@pytest.fixture
def dashboard(tmp_path, chromium):
    """A lake with two videos, of 12 and 3 sampled frames."""
    (tmp_path / "videos").mkdir()
    for name, frame_count in (("long.mp4", 120), ("short.mp4", 30)):
        write_video(tmp_path / "videos" / name, frame_count)
    lake = tmp_path / "lake"
    siftlake.ingest(lake, tmp_path / "videos", dataset="images")
    with serve_dashboard(lake) as url:
        yield SimpleNamespace(lake=lake, url=url, browser=chromium)


def test_a_box_is_carried_to_the_following_frames(dashboard, open_page):
    frames = query_rows(dashboard.lake, "SELECT id, path FROM samples WHERE video LIKE '%long%' ORDER BY time_s")
    page = open_page("label", query={"task": "detect", "sample": frames[2][0]})
    editor = Editor(page, dashboard.lake, "default")
    expect(page.locator(".scrubber")).to_contain_text("0:02.00, frame 3 of 12")
    editor.press(",")
    editor.expect_path(frames[1][1])
    slider = page.get_by_label("Video frame")
    slider.fill("9")
    slider.blur()
    editor.expect_path(frames[9][1])
    editor.add_classes("car")
    drag_pointer(page, page.locator(".stage .frame"), (0.25, 0.25), (0.5, 0.5))
    editor.press("Control+c", "Enter")
    editor.expect_path(frames[10][1])
    editor.press("Control+v", "Enter")
    editor.expect_path(frames[11][1])
    editor.expect_save_state()
    assert editor.list_annotated_paths() == [frames[9][1], frames[10][1]]
    assert editor.load_boxes(frames[9][1]) == editor.load_boxes(frames[10][1]) != []
