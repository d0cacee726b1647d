"""The fast post-processing, against direct implementations of its definition."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from siftlake.training.runtime import MAX_BOXES_PER_TILE, NMS_IOU_THRESHOLD, ModelConfig, compute_box_iou

SIZES = st.tuples(st.integers(1, 120), st.integers(1, 120))


def resize_maps(maps, size):
    return np.stack([Image.fromarray(values).resize(size[::-1], Image.Resampling.BILINEAR) for values in maps])


@given(SIZES, SIZES, st.booleans(), st.sampled_from([1, 2, 5, 300]), st.sampled_from([1, 3, 40]))
def test_mask_is_the_argmax_of_the_resized_probabilities(canvas, size, is_enlarged, class_count, grid_side):
    image_size = tuple(np.add(canvas, size).tolist()) if is_enlarged else size
    logits = np.random.default_rng(0).normal(size=(class_count, grid_side, grid_side)).astype(np.float32)
    probabilities = np.exp(resize_maps(logits, canvas))
    probabilities /= probabilities.sum(axis=0)
    config = ModelConfig("segment", list(map(str, range(class_count))), canvas, canvas)

    prediction = config.decode_outputs([probabilities[None]], image_size)

    resized = resize_maps(probabilities, image_size)
    expected = resized[np.unique(probabilities.argmax(axis=0))].max(axis=0)
    np.testing.assert_allclose(np.take_along_axis(resized, prediction.labels[None], 0)[0], expected, atol=1e-6)
    assert np.array_equal(prediction.confidences, probabilities.max(axis=0))


@pytest.mark.parametrize("box_count", [0, 1, 40, MAX_BOXES_PER_TILE])
def test_boxes_of_two_tiles_survive_as_in_greedy_suppression(box_count):
    generator = np.random.default_rng(box_count)
    config = ModelConfig("detect", ["a", "b"], (100, 110), (100, 100))
    starts = generator.uniform(0.1, 0.5, (2, box_count, 2))
    boxes = np.concatenate([starts, starts + generator.uniform(0.1, 0.4, starts.shape)], axis=2)
    labels, confidences = generator.integers(0, 2, 2 * box_count), generator.uniform(0.1, 1, 2 * box_count)
    scores = (np.eye(2)[labels] * confidences[:, None]).reshape(2, box_count, 2)

    prediction = config.decode_outputs([scores, boxes], config.canvas)

    xyxy = np.concatenate([100 * boxes[0], 100 * boxes[1] + [10, 0, 10, 0]])
    suppresses = (compute_box_iou(xyxy, xyxy) > NMS_IOU_THRESHOLD) & (labels[:, None] == labels)
    expected = []
    for index in np.argsort(-confidences):
        if not suppresses[expected, index].any():
            expected.append(index)
    np.testing.assert_allclose(prediction.boxes, xyxy[expected])
    assert np.array_equal(prediction.labels, labels[expected])
