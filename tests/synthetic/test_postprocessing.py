import numpy as np
import pytest
from PIL import ImageFilter

from siftlake.media.measurements import measure_image
from siftlake.media.portable import encode_image
from siftlake.synthetic.inpainting_masks import build_box_mask
from siftlake.synthetic.postprocessing import resize_square, restore_detail
from tests.support.basics import create_image


def measure_sharpness(pixels):
    return measure_image(encode_image(pixels, "PNG")).sharpness


@pytest.mark.parametrize("size", [(16, 16), (200, 90)])
def test_restore_detail_retains_the_source_size_sharpness_and_preserved_pixels(size):
    source = np.asarray(create_image(0, size=size).filter(ImageFilter.GaussianBlur(0.5)).convert("L").convert("RGB"))
    blurred = np.asarray(create_image(0, "blue", size).filter(ImageFilter.GaussianBlur(size[0] / 24)))
    generated = resize_square(blurred, 16) + np.float32(20)
    output = restore_detail(source, generated, np.zeros(source.shape[:2], bool))
    assert output.shape == source.shape
    assert (output == output[..., :1]).all()
    assert measure_sharpness(output) == pytest.approx(measure_sharpness(source), rel=0.3)

    preserve_mask = build_box_mask(np.array([[2, 3, 9, 8]]), source.shape, 0, 0)
    is_changed = (restore_detail(source, generated, preserve_mask) != source).any(axis=2)
    assert not is_changed[3:8, 2:9].any()
    assert is_changed.mean() > 0.4
