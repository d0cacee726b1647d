"""Variants of an image that need no model: flips, quarter turns, crops and changes of exposure."""

import math

import numpy as np
from PIL import Image, ImageEnhance

from siftlake.arrays import Pixels
from siftlake.media.raw_image import apply_orientation
from siftlake.synthetic.requests import GenerationRequest

MAX_VARIANTS_PER_SOURCE = 28
# The EXIF codes of the seven flips and quarter turns. Any three in a row include both kinds.
ORIENTATIONS = (2, 6, 3, 5, 4, 8, 7)
CROP_AREA_RANGE = 0.5, 0.9
MAX_LOG_ASPECT_RATIO = 0.2
EXPOSURE_FACTOR_RANGE = 0.8, 1.2  # of the brightness, and of the contrast


def augment_image(pixels: Pixels, request: GenerationRequest) -> Pixels:
    """Return a variant of `pixels` at the same resolution.

    Successive variants of a source cycle through ORIENTATIONS. The second of each pair, and each one after the first
    cycle, is also cropped and gets another exposure.
    """
    pixels = apply_orientation(pixels, ORIENTATIONS[(request.source_row + request.variant) % len(ORIENTATIONS)])
    if request.variant % 2 == 0 and request.variant < len(ORIENTATIONS):
        return pixels
    rng = np.random.default_rng(request.seed)
    image = _crop_randomly(Image.fromarray(pixels), rng)
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast):
        image = enhancer(image).enhance(rng.uniform(*EXPOSURE_FACTOR_RANGE))
    return np.asarray(image)


def _crop_randomly(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    area = rng.uniform(*CROP_AREA_RANGE)
    aspect_ratio = math.exp(rng.uniform(-MAX_LOG_ASPECT_RATIO, MAX_LOG_ASPECT_RATIO))
    width, height = np.sqrt([area * aspect_ratio, area / aspect_ratio]).clip(max=1) * image.size
    left, top = rng.uniform(0, image.width - width), rng.uniform(0, image.height - height)
    return image.resize(image.size, Image.Resampling.BICUBIC, (left, top, left + width, top + height))
