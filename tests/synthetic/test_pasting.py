import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from siftlake.synthetic.pasting import MAX_OCCLUSION, blend_cutout, cut_out_object, find_paste_window


def create_box_mask(shape, top, left, height, width):
    mask = np.zeros(shape, bool)
    mask[top : top + height, left : left + width] = True
    return mask


def test_an_object_is_placed_in_its_own_context_unless_that_is_occupied():
    image = np.random.default_rng(0).integers(256, size=(60, 80, 3), dtype=np.uint8)
    mask = create_box_mask((60, 80), 20, 30, 10, 12)
    cutout = cut_out_object(image, mask, 1)
    shifted_image, shifted_mask = np.roll(image, 25, axis=1), np.roll(mask, 25, axis=1)
    window = find_paste_window(shifted_image, cutout, np.zeros((60, 80), np.float32))
    assert (shifted_mask[window] == cutout.mask).all()
    window = find_paste_window(shifted_image, cutout, np.float32(shifted_mask / shifted_mask.sum()))
    assert (shifted_mask[window] & cutout.mask).sum() <= MAX_OCCLUSION * shifted_mask.sum()
    assert find_paste_window(shifted_image, cutout, np.ones((60, 80), np.float32)) is None


@given(st.integers(0, 99))
def test_any_cutout_fits_its_window_and_changes_only_the_object_and_its_seam(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(4, 400, 2))
    image = rng.integers(256, size=(*shape, 3), dtype=np.uint8)
    mask = create_box_mask(shape, *rng.integers(shape), *rng.integers(1, 40, 2))
    cutout = cut_out_object(image, mask, rng.uniform(0.05, 2))
    assert cutout.mask.any()
    if window := find_paste_window(image, cutout, np.zeros(shape, np.float32)):
        is_protected = rng.random(cutout.mask.shape) < 0.3
        blended, is_seam = blend_cutout(image[window], cutout, is_protected)
        assert (blended == image[window])[~(cutout.mask | is_seam)].all()
        assert not (is_seam & is_protected).any()
