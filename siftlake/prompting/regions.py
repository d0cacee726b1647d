"""The encoder's input size for an image, and the crops on which the small objects of a large image are prompted."""

import math

import numpy as np

from siftlake.prompting.schema import Region, Size
from siftlake.ssl.object_pooling import Box

# These have about 60% of the pixels of SAM 2's own 1024 x 1024. Smaller inputs need more clicks, even for small images.
INPUT_SIZES = ((896, 672), (800, 800), (672, 896))
INPUT_SIDE = 896
MIN_CROP_SIDE = 448
CROP_CONTEXT = 3  # a crop's side, at least, relative to its object's
MIN_OBJECT_INPUT_SIDE = 64  # an object that covers fewer input pixels gains from a crop
MIN_CROP_GAIN = 1.5  # in resolution


def choose_input_size(size: Size) -> Size:
    """Return the (width, height) at which an image or a crop of `size` is encoded: that of the nearest aspect ratio."""
    return min(INPUT_SIZES, key=lambda input_size: abs(math.log(input_size[0] * size[1] / (input_size[1] * size[0]))))


def choose_region(image_size: Size, box: Box) -> Region:
    """Return the region in which to prompt the object in `box`: the whole image, or a crop if that adds detail.

    Crops lie on a grid, so that neighbouring objects of similar size share one encoding.
    """
    crop_side = choose_crop_side(image_size, max(box[2] - box[0], box[3] - box[1]))
    if crop_side is None:
        return 0, 0, *image_size
    step = crop_side // 2
    centre = np.reshape(box, (2, 2)).mean(axis=0)
    sides = np.minimum(crop_side, image_size)
    x1, y1 = np.clip(np.round(centre / step - 1) * step, 0, image_size - sides).astype(int).tolist()
    return x1, y1, x1 + int(sides[0]), y1 + int(sides[1])


def choose_crop_side(image_size: Size, object_side: float) -> int | None:
    """Return the side of the crop for an object whose longer side is `object_side`, or None if it needs no crop."""
    crop_side = MIN_CROP_SIDE << math.ceil(math.log2(max(CROP_CONTEXT * object_side / MIN_CROP_SIDE, 1)))
    image_scale, crop_scale = (min(1, INPUT_SIDE / side) for side in (max(image_size), crop_side))
    has_gain = object_side * image_scale < MIN_OBJECT_INPUT_SIDE and crop_scale >= MIN_CROP_GAIN * image_scale
    return crop_side if has_gain else None
