"""Ranking, class suggestion and search, on rectangles whose embedding is their colour."""

import cv2
import numpy as np
import pytest

from siftlake.prompting.examples import Example, describe_objects, rank_candidates, suggest_label
from siftlake.prompting.schema import Candidate, Click, ImageEncoding
from siftlake.prompting.search import find_similar_objects
from siftlake.ssl.object_pooling import Footprint

SIDE = 256
RED_BOXES = [(16, 16, 64, 64), (112, 16, 160, 64), (176, 176, 224, 240)]
BLUE_BOX = (16, 160, 64, 208)
COLOURS = np.zeros((SIDE, SIDE), np.uint8)
for colour, (x1, y1, x2, y2) in zip((1, 1, 1, 2), [*RED_BOXES, BLUE_BOX], strict=True):
    COLOURS[y1:y2, x1:x2] = colour
ENCODING = ImageEncoding(
    (0, 0, SIDE, SIDE), (SIDE, SIDE), [np.eye(3, dtype=np.float32)[COLOURS[::step, ::step]] for step in (4, 8, 16)]
)


def create_candidate(box, score=0.9):
    logits = np.full((SIDE, SIDE), -5, np.float32)
    logits[box[1] : box[3], box[0] : box[2]] = 5
    return Candidate(logits[::4, ::4].copy(), score, ENCODING.region, ENCODING.image_size)


def create_example(label, box, box_scale=1):
    return Example(label, describe_objects(ENCODING, [Footprint(box)])[0], box_scale)


class FloodFillSegmenter:
    """Answers a prompt with the box of the uniform area at its first click, or at the centre of its box."""

    def decode(self, encoding, prompts):
        results = []
        for prompt in prompts:
            x, y = prompt.points[0][:2] if prompt.points else np.reshape(prompt.box, (2, 2)).mean(axis=0)
            left, top, width, height = cv2.floodFill(COLOURS.copy(), None, (int(x), int(y)), 9)[3]
            results.append([create_candidate((left, top, left + width, top + height))])
        return results


def test_examples_outrank_the_score_and_clicks_outrank_both():
    part, whole, empty = (
        create_candidate(*row) for row in [((16, 16, 32, 32), 0.95), (RED_BOXES[0], 0.6), ([0] * 4, 1)]
    )
    examples = [create_example("red", RED_BOXES[1])]
    background = create_candidate((0, 0, SIDE, SIDE), 0.6)
    assert rank_candidates([empty, background, part, whole], ENCODING, []) == [whole, background, part]
    assert rank_candidates([whole, part], ENCODING, [create_example("corner", (112, 16, 128, 32))]) == [part, whole]
    assert rank_candidates([empty, part, whole], ENCODING, examples) == [whole, part]
    assert rank_candidates([whole, part], ENCODING, examples, [Click(20, 20), Click(50, 50, False)]) == [part, whole]


def test_the_suggested_class_is_that_of_the_most_similar_example():
    examples = [create_example("blue", BLUE_BOX), create_example("red", RED_BOXES[0])]
    assert suggest_label(create_candidate(RED_BOXES[2]), ENCODING, examples) == "red"
    assert suggest_label(create_candidate(BLUE_BOX), ENCODING, examples) == "blue"


def test_the_search_finds_the_other_objects_of_the_class_once_each():
    examples = [create_example("red", RED_BOXES[0], box_scale=1.25)]
    matches = find_similar_objects(FloodFillSegmenter(), ENCODING, examples, [Footprint(RED_BOXES[0])])
    assert [match.candidate.footprint.box for match in matches] == RED_BOXES[1:]
    assert matches[0].confidence > matches[1].confidence > 0.5
    assert matches[0].box == pytest.approx((106, 10, 166, 70))
