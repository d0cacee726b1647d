"""Tone mapping of complex-valued sonar and radar chips in NumPy's .npy format to greyscale images."""

import io
import re

import numpy as np

from siftlake.arrays import Pixels
from siftlake.errors import InvalidImageError
from siftlake.media.blocks import iterate_blocks
from siftlake.media.limits import check_size

COMPLEX_NPY_HEADER = re.compile(rb"\x93NUMPY.{4,6}\{'descr': '[<>]c", re.DOTALL)
MEDIAN_GREY_LEVEL = 0.3


def is_complex_chip(data: bytes) -> bool:
    return bool(COMPLEX_NPY_HEADER.match(data))


def tone_map_chip(data: bytes) -> tuple[Pixels, str]:
    """Return the chip's magnitude as grey levels (rows, columns), and the mapping as the text `0..median..peak`.

    The mapping is Schlick's rational curve, with the parameter that takes the median to MEDIAN_GREY_LEVEL.
    """
    chip = np.squeeze(np.load(io.BytesIO(data), allow_pickle=False))
    if chip.ndim != 2 or not chip.size:
        raise InvalidImageError(
            f"a complex array of shape {chip.shape}; save each chip as rows and columns in its own file"
        )
    check_size(chip.size, chip.itemsize)
    magnitude = np.abs(chip)
    del chip
    magnitude[~np.isfinite(magnitude)] = 0
    peak = float(magnitude.max()) or 1
    is_signal = magnitude > 0  # zeros are padding
    median = np.median(magnitude[is_signal].astype(np.float64), overwrite_input=True) if is_signal.any() else peak
    normalised_median = min(median / peak, 1 - 1e-6)
    gain = MEDIAN_GREY_LEVEL * (1 - normalised_median) / (normalised_median * (1 - MEDIAN_GREY_LEVEL))
    grey = np.empty(magnitude.shape, np.uint8)
    for block in iterate_blocks(grey.shape):
        normalised = magnitude[block].astype(np.float64) / peak
        grey[block] = (255 * gain * normalised / ((gain - 1) * normalised + 1)).round()
    return grey, f"0..{median:g}..{peak:g}"
