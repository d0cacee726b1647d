import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from siftlake.training.runtime import ModelConfig


@given(st.integers(16, 40), st.integers(16, 40), st.integers(0, 90), st.integers(0, 90))
def test_mask_round_trips_through_tiles(tile_height, tile_width, extra_height, extra_width):
    image_size = tile_height + extra_height, tile_width + extra_width
    config = ModelConfig("segment", ["a", "b", "c"], image_size, (tile_height, tile_width))
    mask = np.random.default_rng(0).integers(0, 3, image_size)
    outputs = np.eye(3, dtype=np.float32)[config.cut_tiles(mask)].transpose(0, 3, 1, 2)
    assert np.array_equal(config.decode_outputs([outputs], image_size).labels, mask)


def test_complete_box_suppresses_box_truncated_by_tile_edge():
    config = ModelConfig("detect", ["a"], (100, 175), (100, 100))
    truncated_box, complete_box = [0.8, 0.1, 1, 0.3], [0.05, 0.1, 0.55, 0.3]
    outputs = [np.array([[[0.9]], [[0.8]]]), np.array([[truncated_box], [complete_box]])]
    assert config.decode_outputs(outputs, (200, 350)).boxes.tolist() == [pytest.approx([160, 20, 260, 60])]
