import cv2
import numpy as np
import pytest

from siftlake.propagation.mask_tracking import MaskTracker, fuse_masks
from siftlake.propagation.object_tracking import ObjectTracker
from tests.support.moving_scenes import SIDE, WIDTH, draw_frame, get_corners


def convert_to_boxes(corners):
    return np.float32([[x, y, x + SIDE, y + SIDE] for x, y in corners]).reshape(-1, 4)


def start_tracker(corners):
    return ObjectTracker(draw_frame(corners)[0], convert_to_boxes(corners), [None] * len(corners))


def refuse_segmentation(box):
    pytest.fail(f"The segmenter was called for {box}, whose object has only moved.")


@pytest.mark.parametrize("seed", range(4))
def test_boxes_follow_random_motion_without_the_segmenter(seed):
    rng = np.random.default_rng(seed)
    corners = np.array([[50, 10], [90, 60]])
    tracker = start_tracker(corners)
    for _ in range(3):
        corners = corners + rng.integers([-12, -2], [13, 3], (2, 2))
        estimate = tracker.advance(draw_frame(corners)[0], refuse_segmentation)
        assert estimate.is_sure
        assert np.array([track.box for track in estimate.tracks]) == pytest.approx(convert_to_boxes(corners), abs=1)


def test_a_jump_that_the_flow_misses_is_found():
    estimate = start_tracker([(20, 30)]).advance(draw_frame([(70, 40)])[0], refuse_segmentation)
    assert estimate.is_sure
    assert estimate.tracks[0].box == pytest.approx([70, 40, 94, 64], abs=1)


def test_a_track_is_clipped_and_then_ends_at_the_border():
    tracker = start_tracker([(WIDTH - 32, 30)])
    estimates = [tracker.advance(draw_frame([(WIDTH + x, 30)])[0], refuse_segmentation) for x in (-22, -12, -2, 8)]
    assert all(estimate.is_sure for estimate in estimates)
    assert estimates[1].tracks[0].visible_box == pytest.approx([WIDTH - 12, 30, WIDTH, 54], abs=1)
    assert estimates[-1].tracks == []


@pytest.mark.parametrize(
    ("corners", "scene"),
    [([], 0), ([(60, 30), (110, 60)], 0), ([(60, 30)], 1)],
    ids=["vanished", "appeared", "cut"],
)
def test_objects_become_unsure(corners, scene):
    pixels, mask = draw_frame(corners, scene)
    assert not start_tracker([(60, 30)]).advance(pixels, lambda box: (mask > 0, 0.9)).is_sure


@pytest.mark.parametrize("finds_object", [True, False])
def test_a_changed_object_takes_the_segmenters_outline_if_that_is_plausible(finds_object):
    pixels, mask = draw_frame([(60, 30)])
    tracker = ObjectTracker(pixels, convert_to_boxes([(60, 30)]), [np.ones((SIDE, SIDE), bool)])
    pixels = pixels.copy()
    pixels[30:37, 60:84], mask[30:37] = draw_frame([])[0][30:37, 60:84], 0
    estimate = tracker.advance(pixels, lambda box: (mask > 0 if finds_object else np.ones_like(mask, bool), 0.9))
    assert estimate.is_sure == finds_object
    if finds_object:
        assert (estimate.tracks[0].box.tolist(), estimate.tracks[0].patch.shape) == ([60, 37, 84, 54], (17, SIDE))


@pytest.mark.parametrize("scale", [1, 4])
def test_a_mask_has_under_half_the_error_of_a_copy(scale):
    frames = [
        [cv2.resize(array, None, fx=scale, fy=scale, interpolation=cv2.INTER_NEAREST) for array in draw_frame(corners)]
        for corners in map(get_corners, range(3))
    ]
    tracker = MaskTracker(*frames[0])
    estimate = [tracker.advance(pixels) for pixels, _ in frames[1:]][-1]
    assert estimate.is_sure
    assert (fuse_masks([estimate], ()) != frames[-1][1]).sum() < (frames[0][1] != frames[-1][1]).sum() / 2


def test_a_still_frame_keeps_every_pixel_of_a_thin_line():
    pixels, mask = draw_frame([])
    mask[40] = 7
    assert (fuse_masks([MaskTracker(pixels, mask).advance(pixels)], ()) == mask).all()


def test_a_still_background_does_not_hide_the_loss_of_a_masked_object():
    assert not MaskTracker(*draw_frame([(60, 30)])).advance(draw_frame([])[0]).is_sure


@pytest.mark.parametrize("seed", range(6))
def test_any_box_in_any_frame_stays_in_the_frame(seed):
    rng = np.random.default_rng(seed)
    size = rng.choice([3, 40, 90], 2)
    frames = rng.integers(0, 1 + 255 * (seed % 2), (2, *size[::-1], 3), np.uint8)
    frames[1, 1:] = frames[0, 1:]
    boxes = np.float32([[0, 0, *size], [1, 1, 1.3, 1.3], [0, 2, size[0], 2.5]])
    tracker = ObjectTracker(frames[0], boxes, [None, np.ones((1, 1), bool), np.ones((1, size[0]), bool)])
    estimate = tracker.advance(frames[1], lambda box: (np.ones(size[::-1], bool), 0.9))
    for track in estimate.tracks:
        assert (track.visible_box[:2] < track.visible_box[2:]).all()
        assert np.isfinite(track.confidence)
