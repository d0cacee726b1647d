"""The canvas at high zoom, on a tablet and in the dark theme, and the viewer's moves through a result list."""

import io

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.editor import Editor, open_queue

LINE_WIDTH = 2
# The total width of the strokes that cross one row of the shape layer.
STROKE_WIDTH_SCRIPT = """(canvas, y) => {
    const { data } = canvas.getContext("2d").getImageData(0, y - canvas.getBoundingClientRect().top, canvas.width, 1);
    return Math.round(data.reduce((sum, value, index) => sum + (index % 4 === 3 ? value : 0), 0) / 255);
}"""

# Whether a separate canvas has drawn anything while it has an overlay, and after that is removed.
OVERLAY_SCRIPT = """async () => {
    const canvas = (await import("/lake/static/canvas/image_canvas.js")).createImageCanvas();
    canvas.element.style.cssText = "width: 200px";
    canvas.element.querySelector(".stage").style.cssText = "height: 200px; overflow: hidden";
    document.body.append(canvas.element);
    canvas.showSample({ id: "a", path: "a", content_hash: "", width: 32, height: 32 }, () => "#ff0000");
    const hasPixels = async () => {
        for (let frame = 0; frame < 3; frame++) await new Promise(requestAnimationFrame);
        const layer = canvas.element.querySelector(".vectors canvas");
        return layer.getContext("2d").getImageData(0, 0, layer.width, layer.height).data.some(Boolean);
    };
    const overlay = canvas.addOverlay([{ label: "dent", confidence: 0.9, x1: 4, y1: 4, x2: 20, y2: 20 }]);
    const isDrawn = await hasPixels();
    overlay.remove();
    return [isDrawn, await hasPixels()];
}"""


def send_touches(session, *frames):
    """Touch the (x, y) points of the first frame, move through the other frames, and lift."""
    for index, points in enumerate([*frames, []]):
        event_type = "touchEnd" if not points else "touchMove" if index else "touchStart"
        touch_points = [{"x": x, "y": y, "id": finger} for finger, (x, y) in enumerate(points)]
        session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": touch_points})


@pytest.mark.long
def test_a_dark_tablet_draws_with_one_finger_and_zooms_with_two_while_lines_keep_their_width(dashboard, open_page):
    options = {"viewport": {"width": 768, "height": 1024}, "has_touch": True, "color_scheme": "dark"}
    editor = open_queue(dashboard, open_page, "editor_tablet", "detect", ["dent"], **options)
    page = editor.page
    assert page.locator(".stage").bounding_box()["width"] > 680
    expect(page.get_by_role("button", name="Save and go on")).to_be_in_viewport(ratio=1)
    assert np.median(Image.open(io.BytesIO(page.locator("aside").screenshot())).convert("L")) < 60

    session = page.context.new_cdp_session(page)
    send_touches(session, *([point] for point in editor.to_screen_points((14, 14), (16, 16), (18, 18))))
    expect(page.locator(".object-rows .chip")).to_have_count(1)
    fitted_width = editor.get_frame_box()["width"]
    ((x, y),) = editor.to_screen_points((16, 16))
    shape_layer = page.locator(".vectors canvas").first
    assert shape_layer.evaluate(STROKE_WIDTH_SCRIPT, y) == 2 * LINE_WIDTH
    send_touches(session, *([(x - offset, y), (x + offset, y)] for offset in (40, 120, 240)))
    assert round(editor.get_frame_box()["width"] / fitted_width) == 6
    assert shape_layer.evaluate(STROKE_WIDTH_SCRIPT, y) == 2 * LINE_WIDTH

    page.get_by_text("Display").click()  # a tap directly after the synthetic pinch is sometimes lost
    page.get_by_label("Brightness").fill("2")
    expect(page.locator(".picture")).to_have_css("filter", "brightness(2) contrast(1)")
    page.get_by_role("button", name="Fit").tap()
    assert editor.get_frame_box()["width"] == fitted_width
    assert editor.load_boxes(editor.save()) == [("dent", 14, 14, 18, 18)]
    assert page.evaluate(OVERLAY_SCRIPT) == [True, False]


@pytest.mark.long
def test_the_viewer_and_the_editor_move_through_the_results_by_key(dashboard, open_page):
    editor = Editor(open_page("explore", "editor_results"), dashboard.lake, "editor_results")
    page = editor.page
    page.locator(".tile", has=page.get_by_alt_text("004.png")).click()
    dialog = page.get_by_role("dialog")
    expect(dialog.locator(".stage img")).to_have_attribute("alt", "004.png")
    editor.press("ArrowRight", "ArrowRight", "ArrowRight", "ArrowLeft")
    expect(dialog.locator(".stage img")).to_have_attribute("alt", "006.png")
    expect(dialog).to_contain_text("path: 006.png")

    dialog.get_by_role("button", name="Draw boxes").click()
    expect(page.locator(".status")).to_contain_text("Result 7 of 150")
    editor.expect_path("006.png")
    editor.add_classes("dent")
    editor.drag((4, 4), (12, 12))
    editor.press("Enter")
    editor.expect_path("007.png")
    editor.press("PageUp")
    editor.expect_path("006.png")
    assert editor.list_objects() == ["dent"]
    page.get_by_role("button", name="Go on").click()  # unchanged, so nothing is written
    editor.expect_path("007.png")
    editor.expect_save_state()
    assert editor.list_annotated_paths() == ["006.png"]
