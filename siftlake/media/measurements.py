"""The size, quality measurements and thumbnail of an image, all from a single decode."""

from typing import Any, NamedTuple

import cv2
import numpy as np
import simplejpeg
from numpy.typing import NDArray

from siftlake.arrays import Pixels
from siftlake.media.image import DecodedImage, decode_image

THUMBNAIL_SIDE = 256  # quality is measured at this size too, which is close to an encoder's input size
THUMBNAIL_QUALITY = 75
MAX_THUMBNAIL_BYTES = 2**15  # a JPEG within this and THUMBNAIL_SIDE serves as its own thumbnail
SKETCH_SIDE = 32
FULL_QUALITY = 95


class ImageMeasurements(NamedTuple):
    """The field names are columns of the `samples` and `thumbnails` tables."""

    width: int
    height: int
    pages: int
    scaling: str | None
    brightness: float  # mean grey level, 0 to 1
    highlight: float  # grey level of the brightest cell of a 32 x 32 grid, 0 to 1
    sharpness: float  # peak Laplacian over the grey-level range; 0 is uniform, about 0.4 is sharp
    sketch: bytes  # the grey levels of that grid, by which near-duplicates are confirmed
    jpeg: bytes  # the thumbnail


def measure_image(data: bytes) -> ImageMeasurements:
    """Decode and measure the image file `data`."""
    return measure_decoded_image(decode_image(data, min_longer_side=THUMBNAIL_SIDE), data)


def measure_decoded_image(image: DecodedImage, data: bytes) -> ImageMeasurements:
    """Measure `image`, which is `data` decoded with a longer side of at least THUMBNAIL_SIDE."""
    thumbnail = shrink_image(image.rgb, THUMBNAIL_SIDE)
    grey = cv2.cvtColor(thumbnail, cv2.COLOR_RGB2GRAY)
    cells = cv2.resize(grey, (SKETCH_SIDE, SKETCH_SIDE), interpolation=cv2.INTER_AREA)
    fits_thumbnail = max(image.width, image.height) <= THUMBNAIL_SIDE and len(data) <= MAX_THUMBNAIL_BYTES
    return ImageMeasurements(
        image.width,
        image.height,
        image.pages,
        image.scaling,
        brightness=cv2.mean(grey)[0] / 255,
        highlight=cv2.minMaxLoc(cells)[1] / 255,
        sharpness=_measure_sharpness(grey),
        sketch=cells.tobytes(),
        jpeg=data if image.is_plain_jpeg and fits_thumbnail else _encode_thumbnail(thumbnail),
    )


def shrink_image(rgb: Pixels, max_side: int) -> Pixels:
    """Downscale `rgb` so that its longer side is at most `max_side`."""
    scale = max_side / max(rgb.shape[:2])
    if scale >= 1:
        return rgb
    size = max(1, round(rgb.shape[1] * scale)), max(1, round(rgb.shape[0] * scale))
    factor = min(int(1 / scale), *rgb.shape[:2])
    if factor > 1:  # area interpolation is fast only for an integer factor
        rgb = np.asarray(cv2.resize(rgb, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA))
    return np.asarray(cv2.resize(rgb, size, interpolation=cv2.INTER_LINEAR))


def encode_full_quality_jpeg(rgb: Pixels) -> bytes:
    """Encode `rgb` at a quality that is suitable for training, without chroma subsampling."""
    return bytes(simplejpeg.encode_jpeg(rgb, FULL_QUALITY, colorsubsampling="444"))


def _encode_thumbnail(rgb: Pixels) -> bytes:
    return bytes(simplejpeg.encode_jpeg(rgb, THUMBNAIL_QUALITY, colorsubsampling="420", fastdct=True))


def _measure_sharpness(grey: NDArray[Any]) -> float:
    """Use the maximum response, so that a focused subject on a blurred background counts as sharp."""
    darkest, brightest, _, _ = cv2.minMaxLoc(grey)
    laplacian = cv2.Laplacian(grey, cv2.CV_16S, ksize=5, borderType=cv2.BORDER_REPLICATE)
    return cv2.norm(laplacian, cv2.NORM_INF) / 64 / (brightest - darkest + 1)  # the kernel has a gain of 64
