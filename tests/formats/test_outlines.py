import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from pycocotools import mask as coco_mask

from siftlake.formats.annotations import geometry
from siftlake.formats.annotations.geometry import Rle
from siftlake.formats.codecs.label_studio import brush_rle
from siftlake.formats.paths.escaping import escape_path_part, unescape_path_part


@st.composite
def draw_block_mask(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32 - 1)))
    grid_shape = draw(st.integers(1, 12)), draw(st.integers(1, 12))
    blocks = rng.random(grid_shape) < draw(st.sampled_from([0, 0.1, 0.5, 1]))
    block_size = draw(st.sampled_from([1, 3, 40]))
    return np.kron(blocks, np.ones((block_size, block_size), bool))


@given(draw_block_mask())
def test_compressed_and_uncompressed_rle_decode_to_the_encoded_mask(pixels):
    compressed_counts = coco_mask.encode(np.asfortranarray(pixels, np.uint8))["counts"].decode()
    for counts in (compressed_counts, geometry.encode_runs(pixels.T)):
        assert np.array_equal(geometry.rasterise_outline(Rle(pixels.shape, counts), *pixels.shape[::-1]), pixels)


@given(draw_block_mask())
def test_brush_rle_round_trips(pixels):
    assert np.array_equal(brush_rle.decode_brush(brush_rle.encode_brush(pixels), *pixels.shape[::-1]), pixels)


def test_brush_rle_from_the_label_studio_sdk_is_decoded():
    stroke = [0, 0, 0, 24, 57, 27, 252, 96, 19, 255, 206, 1, 31, 248]
    assert brush_rle.decode_brush(stroke, 3, 2).tolist() == [[False, True, True], [False, False, True]]


@pytest.mark.parametrize("counts", ["", "0o", "o" * 50 + "0", "é", "14", [5], [-1, 5], [2**40, 4 - 2**40]])
def test_malformed_rle_is_rejected_before_the_c_decoder(counts):
    with pytest.raises(ValueError, match="RLE"):
        Rle((2, 2), counts).parse_runs()


@example(name=":%2a", escape_first=False)
@given(name=st.text("a%2F./\\- :é\n", min_size=1), escape_first=st.booleans())
def test_an_escaped_name_is_one_safe_path_component_and_round_trips(name, escape_first):
    part = escape_path_part(name, escape_first=escape_first)
    assert not set(part) & set("/\\:\n")
    assert part[0] not in ".-"
    assert unescape_path_part(part) == name
