"""Conversion of a small, blurry diffusion output to an image with its source's resolution and sharpness."""

import cv2
import numpy as np

from siftlake.arrays import Floats, Mask, Pixels

MAX_DETAIL_GAIN = 2.0
DETAIL_SIGMA = 0.8  # pixels


def resize_square(rgb: Pixels, side: int) -> Pixels:
    interpolation = cv2.INTER_AREA if min(rgb.shape[:2]) > side else cv2.INTER_CUBIC
    return np.asarray(cv2.resize(rgb, (side, side), interpolation=interpolation))


def resize_square_mask(mask: Mask, side: int) -> Mask:
    return np.asarray(cv2.resize(mask.astype(np.float32), (side, side), interpolation=cv2.INTER_AREA) > 0.25)


def restore_detail(source: Pixels, generated: Floats, preserve_mask: Mask) -> Pixels:
    """Return the (h, w, 3) `source` plus the difference between the (side, side, 3) `generated` and a resized source.

    Detail beyond the model's resolution thus comes from the source, and is rescaled to the source's amplitude. A
    greyscale source stays greyscale, and the pixels in the (h, w) `preserve_mask` stay exactly as they are.
    """
    original = source.astype(np.float32)
    side = len(generated)
    interpolation = cv2.INTER_CUBIC if max(source.shape[:2]) > side else cv2.INTER_AREA
    residual = cv2.resize(generated - resize_square(source, side), source.shape[1::-1], interpolation=interpolation)
    is_greyscale = (source == source[..., :1]).all()
    output = original + (residual.mean(axis=2, keepdims=True) if is_greyscale else residual)

    source_detail, output_detail = (
        image - cv2.GaussianBlur(image, (0, 0), DETAIL_SIGMA) for image in (original, output)
    )
    detail_gain = np.clip(source_detail.std() / (output_detail.std() + 1e-6), 1 / MAX_DETAIL_GAIN, MAX_DETAIL_GAIN)
    output += output_detail * (detail_gain - 1)

    if preserve_mask.any():
        feather_width = max(1, max(preserve_mask.shape) / side)  # one generated pixel
        distances = cv2.distanceTransform((~preserve_mask).astype(np.uint8), cv2.DIST_L2, 3)
        output = original + (output - original) * np.minimum(distances / feather_width, 1)[..., None]
    return np.asarray(output.round().clip(0, 255), np.uint8)
