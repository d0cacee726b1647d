"""Simplified outlines keep their masks, and a crop contains its object."""

import cv2
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from siftlake.formats.annotations.geometry import rasterise_outline
from siftlake.prompting.outlines import simplify_mask
from siftlake.prompting.regions import choose_region
from siftlake.prompting.schema import Candidate


def test_an_outline_keeps_parts_holes_and_thin_lines_but_no_specks():
    pixels = np.zeros((200, 300), np.uint8)
    cv2.circle(pixels, (80, 80), 60, 1, thickness=-1)
    cv2.circle(pixels, (80, 80), 25, 0, thickness=-1)
    pixels[180:182, 20:280] = 1
    expected = pixels > 0
    pixels[10:13, 250:253] = 1
    polygons = simplify_mask(pixels > 0)
    actual = rasterise_outline(polygons, 300, 200)
    assert len(polygons) == 2
    assert sum(map(len, polygons)) // 2 < 50
    assert (actual & expected).sum() / (actual | expected).sum() > 0.93
    assert actual[180:182, 20:280].all()
    assert not actual[80, 80]
    assert simplify_mask(np.zeros((5, 5), bool)) == []


def test_a_candidate_of_a_crop_is_in_the_pixels_of_its_image():
    logits = np.full((50, 50), -5, np.float32)
    logits[10:20, 30:40] = 5
    candidate = Candidate(logits, 1, (1000, 500, 1200, 700), (3000, 2000))
    assert candidate.footprint.box == (1120, 540, 1160, 580)
    assert cv2.boundingRect(candidate.to_mask().view(np.uint8)) == (1120, 540, 40, 40)
    assert cv2.boundingRect(rasterise_outline(candidate.to_polygons(), 3000, 2000).astype(np.uint8)) == (
        1120,
        540,
        40,
        40,
    )
    assert [candidate.contains(x, 560) for x in (1119, 1121, 1159, 1161)] == [False, True, True, False]


@given(st.tuples(*[st.integers(8, 20_000)] * 2), st.tuples(*[st.floats(0, 1)] * 2), st.floats(0.001, 0.2))
def test_a_region_lies_in_its_image_and_contains_its_box(image_size, position, fraction):
    sides = np.multiply(image_size, fraction)
    start = np.multiply(position, image_size - sides)
    region = choose_region(image_size, (*start, *(start + sides)))
    assert np.all(np.diff([(0, 0), region[:2], start, start + sides, region[2:], image_size], axis=0) > -1e-6)


def test_only_the_small_objects_of_large_images_get_crops():
    assert choose_region((640, 480), (10, 10, 20, 20)) == (0, 0, 640, 480)
    assert choose_region((4000, 3000), (500, 500, 2500, 2500)) == (0, 0, 4000, 3000)
    assert choose_region((4000, 3000), (2000, 1000, 2030, 1030)) == (1792, 896, 2240, 1344)
