"""The conversion of 16-bit, 12-in-16-bit and float pixels to 8 bits, and the fitting of its scale."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from siftlake.arrays import Mask, Pixels
from siftlake.media.blocks import Block, iterate_blocks

FULL_SCALES = (255, 1023, 4095, 16383, 65535)
MIN_SPAN_FRACTION = 0.25  # of full scale; a narrower range would have little contrast, so it is stretched
MIN_PEAK_LEVEL = 0.1  # of white; an image whose peak maps lower is nearly black
MIN_EXPONENT = 1 / 16
FLOAT32_LIMIT = 3.39e38
MAX_CLIPPED_FRACTION = 0.1  # of the pixels of a file outside the lake; above it the scale is widened for that file


class ValueRange(NamedTuple):
    pixel_format: str  # such as "integer grey"; the images of a data set that have one format share one scale
    low: float  # NaN, like `high`, if the image has no valid value
    high: float


class IntensityScale(NamedTuple):
    """Maps a value to `255 * ((value - low) / (high - low)) ** exponent`."""

    low: float
    high: float
    exponent: float = 1

    def __str__(self) -> str:
        return f"{self.low:g}..{self.high:g}" + (f"^{self.exponent:g}" if self.exponent != 1 else "")

    def quantize_values(self, values: NDArray[Any]) -> Pixels:
        levels = (values.astype(np.float64).clip(self.low, self.high) - self.low) / (self.high - self.low)
        return np.asarray((255 * levels**self.exponent).round(), np.uint8)

    def restore_values(self, pixels: Pixels) -> NDArray[Any]:
        """Invert `quantize_values`, up to its rounding."""
        return np.asarray(self.low + (pixels / 255) ** (1 / self.exponent) * (self.high - self.low))


Scales = Mapping[str, IntensityScale]  # by pixel format
EIGHT_BIT_SCALE = IntensityScale(0, 255)


def get_pixel_format(raw_pixels: NDArray[Any]) -> str:
    channels = "colour" if raw_pixels.ndim == 3 and raw_pixels.shape[2] > 1 else "grey"
    kind = "8-bit" if raw_pixels.dtype == np.uint8 else "float" if raw_pixels.dtype.kind == "f" else "integer"
    return f"{kind} {channels}"


def measure_range(raw_pixels: NDArray[Any], nodata: float | None = None) -> ValueRange:
    """Return the range of `raw_pixels`, ignoring `nodata`, non-finite values and isolated hot or dead pixels."""
    if raw_pixels.dtype == np.uint8:
        return ValueRange(get_pixel_format(raw_pixels), *EIGHT_BIT_SCALE[:2])
    return ValueRange(get_pixel_format(raw_pixels), *_find_robust_range(raw_pixels, nodata))


def convert_to_8_bit(
    raw_pixels: NDArray[Any], scales: Scales | None = None, nodata: float | None = None
) -> tuple[Pixels, str]:
    """Return new uint8 pixels of the same shape, and the text form of the scale. NaN and `nodata` become black.

    An image whose pixel format is not in `scales` is scaled by its own range, as in lakes of formats 1 to 4.
    """
    if raw_pixels.dtype == np.uint8:
        return raw_pixels.copy(), str(EIGHT_BIT_SCALE)
    shared_scale = (scales or {}).get(get_pixel_format(raw_pixels))
    scale = _widen_scale(shared_scale, raw_pixels, nodata) if shared_scale else _fit_image_scale(raw_pixels, nodata)
    low, high, _ = scale
    pixels = np.empty(raw_pixels.shape, np.uint8)
    for block in iterate_blocks(raw_pixels.shape):
        values, is_valid = _read_block(raw_pixels, block, nodata)
        values[~is_valid] = low
        if shared_scale:
            pixels[block] = scale.quantize_values(values)
        else:  # this order of operations gives the pixels of formats 1 to 4 exactly
            pixels[block] = ((values.clip(low, high).astype(np.float64) - low) * (255 / ((high - low) or 1))).round()
    return pixels, str(scale)


def fit_scale(
    pixel_format: str, lows: NDArray[Any], highs: NDArray[Any], current: IntensityScale | None = None
) -> IntensityScale:
    """Return one scale that clips none of the images whose value ranges are `lows` to `highs`.

    The range of `current` is reused if it covers them. Otherwise the width is based on a power of two,
    so that the scale changes rarely as images are added.
    """
    lows, highs = lows[~np.isnan(lows)], highs[~np.isnan(highs)]
    if not len(lows):
        return current or EIGHT_BIT_SCALE
    low, high = float(lows.min()), float(highs.max())
    if current and current.low <= low and high <= current.high:
        return current._replace(exponent=min(current.exponent, _fit_exponent(current.low, current.high, highs)))
    is_integer = not pixel_format.startswith("float")
    full_scale = max(255, _round_up_to_power_of_two(high + 1) - 1) if is_integer else _round_up_to_power_of_two(high)
    if not is_integer and MIN_SPAN_FRACTION <= high <= 1:  # normalised data
        full_scale = 1
    if low >= 0 and (high - low >= MIN_SPAN_FRACTION * full_scale or high == low):
        low, high = 0, full_scale
    else:  # an offset or signed signal, as from a thermal camera or a CT scanner
        step = _round_up_to_power_of_two(high - low) / 4
        low, high = step * (math.ceil(low / step) - 1), step * (math.floor(high / step) + 1)
    return IntensityScale(low, high, _fit_exponent(low, high, highs))


def _fit_exponent(low: float, high: float, peaks: NDArray[Any]) -> float:
    """Return 1, or less if a linear scale would leave a tenth of the images with these `peaks` nearly black."""
    levels = (peaks[peaks > low] - low) / (high - low)  # no exponent brightens a blank image
    if not len(levels):
        return 1
    first_decile, median = np.quantile(levels, [0.1, 0.5], method="lower")
    exponent = 0.5 if first_decile < MIN_PEAK_LEVEL else 1
    while median**exponent < MIN_PEAK_LEVEL and exponent > MIN_EXPONENT:
        exponent /= 2
    return exponent


def _round_up_to_power_of_two(value: float) -> float:
    return 2.0 ** math.ceil(math.log2(value)) if value > 0 else 1


def _widen_scale(scale: IntensityScale, raw_pixels: NDArray[Any], nodata: float | None) -> IntensityScale:
    """Return `scale`, or one that also covers `raw_pixels` if more than MAX_CLIPPED_FRACTION of them lie outside."""
    clipped_count = valid_count = 0
    for block in iterate_blocks(raw_pixels.shape):
        values, is_valid = _read_block(raw_pixels, block, nodata)
        clipped_count += int(np.count_nonzero(((values < scale.low) | (values > scale.high)) & is_valid))
        valid_count += int(np.count_nonzero(is_valid))
    if clipped_count <= MAX_CLIPPED_FRACTION * valid_count:
        return scale
    low, high = _find_robust_range(raw_pixels, nodata)
    if scale.low <= low and high <= scale.high:
        return scale
    return fit_scale(get_pixel_format(raw_pixels), np.array([scale.low, low]), np.array([scale.high, high]))


def _fit_image_scale(raw_pixels: NDArray[Any], nodata: float | None) -> IntensityScale:
    low, high = np.nan_to_num(_find_robust_range(raw_pixels, nodata)).tolist()
    candidates = (1, *FULL_SCALES) if raw_pixels.dtype.kind == "f" else FULL_SCALES
    full_scale = next((candidate for candidate in candidates if high <= candidate), None)
    if full_scale and low >= 0 and (high - low >= MIN_SPAN_FRACTION * full_scale or high == low):
        return IntensityScale(0, full_scale)
    return IntensityScale(low, high)


def _read_block(raw_pixels: NDArray[Any], block: Block, nodata: float | None) -> tuple[NDArray[np.float32], Mask]:
    """Return a float32 copy of `block`, and whether each value is finite and not `nodata`."""
    with np.errstate(over="ignore"):
        values = raw_pixels[block].astype(np.float32, order="C")
        is_valid = np.isfinite(values)
        if nodata is not None:
            is_valid &= values != np.float32(nodata)
            if abs(nodata) > FLOAT32_LIMIT:  # writers round the largest float32 to few digits
                is_valid &= np.abs(values) <= FLOAT32_LIMIT
    return values, is_valid


def _find_robust_range(raw_pixels: NDArray[Any], nodata: float | None) -> tuple[float, float]:
    """Return the range of the valid values, excluding isolated hot or dead pixels that are far outliers."""
    low = filtered_low = math.inf
    high = filtered_high = -math.inf
    for block in iterate_blocks(raw_pixels.shape):
        values, is_valid = _read_block(raw_pixels, block, nodata)
        low = min(low, float(values.min(initial=math.inf, where=is_valid)))
        high = max(high, float(values.max(initial=-math.inf, where=is_valid)))
    if low > high:
        return math.nan, math.nan
    for rows, columns in iterate_blocks(raw_pixels.shape):
        top, left = max(0, rows.start - 1), max(0, columns.start - 1)  # a margin for the 3 x 3 filter
        values, is_valid = _read_block(raw_pixels, (slice(top, rows.stop + 1), slice(left, columns.stop + 1)), nodata)
        values[~is_valid] = low
        filtered = cv2.medianBlur(values, 3)[
            rows.start - top : rows.stop - top, columns.start - left : columns.stop - left
        ]
        filtered_low = min(filtered_low, float(filtered.min()))
        filtered_high = max(filtered_high, float(filtered.max()))
    if 0 < filtered_high - filtered_low < MIN_SPAN_FRACTION * (high - low):
        return filtered_low, filtered_high
    return low, high
