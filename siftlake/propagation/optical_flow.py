"""Dense motion between consecutive frames, and the pixels that it fails to explain."""

from dataclasses import dataclass
from types import EllipsisType
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from siftlake.arrays import Floats, Mask, Pixels

MAX_FLOW_SIDE = 480
MIN_FLOW_SIDE = 32  # DIS needs several patches along each axis
DARK_OFFSET = 40  # in grey levels; it keeps the noise of dark pixels from counting as a relative change
MISMATCH_THRESHOLD = 0.15  # from which a pixel shows something else
MAX_EXPOSURE_CHANGE = 1.5
NOISE_VARIANCE = 4  # of the band-pass filtered grey levels; two frames with less structure than this are similar
MIN_STILL_FRACTION = 0.75  # of the pixels, from which the camera counts as still
# Two frames show different scenes if their edges differ, and over a fifth of the pixels differ by most of the contrast.
MIN_EDGE_SIMILARITY = 0.65
MAX_RELATIVE_MISMATCH = 0.75


@dataclass(frozen=True)
class FrameMotion:
    """The motion from one reduced frame to the next. The arrays have the frames' height and width."""

    source_coordinates: Floats  # (height, width, 2): the x and y of each pixel in the previous frame
    warped_frame: Pixels  # the previous frame, sampled there
    mismatch: Floats  # the result of `compute_mismatch` for `warped_frame`
    edges: Floats  # (2, height, width): the band-pass filtered frame and warped previous frame
    contrast: float  # of the frame, on the scale of `mismatch`

    def compute_edge_similarity(self, region: Mask | EllipsisType = ...) -> float:
        """Return 1 if the edges in `region` coincide, and about 0 if they are unrelated."""
        first, second = (edges[region] for edges in self.edges)
        return float((2 * (first * second).mean() + NOISE_VARIANCE) / ((first**2 + second**2).mean() + NOISE_VARIANCE))

    def detect_cut(self, region: Mask | EllipsisType = ...) -> bool:
        """Return whether the frames show different scenes, judging by `region`."""
        if not self.mismatch[region].size or self.compute_edge_similarity(region) >= MIN_EDGE_SIMILARITY:
            return False
        return bool(np.quantile(self.mismatch[region], 0.8) > MAX_RELATIVE_MISMATCH * self.contrast)


def reduce_frame(pixels: Pixels) -> Pixels:
    """Return the RGB `pixels` at the resolution at which motion is estimated."""
    height, width = pixels.shape[:2]
    scale = min(1, MAX_FLOW_SIDE / max(width, height))
    size = [max(round(side * scale), MIN_FLOW_SIDE) for side in (width, height)]
    return np.asarray(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA))


def create_pixel_grid(height: int, width: int) -> Floats:
    """Return the x and y of each pixel, (height, width, 2)."""
    return np.dstack(np.meshgrid(np.arange(width, dtype=np.float32), np.arange(height, dtype=np.float32)))


def warp_values[T: np.integer[Any] | np.floating[Any]](
    values: NDArray[T], coordinates: Floats, outside_value: float | None = None, interpolation: int = cv2.INTER_LINEAR
) -> NDArray[T]:
    """Sample `values` at `coordinates`. Beyond the border, use `outside_value`, or else the nearest pixel."""
    border = cv2.BORDER_REPLICATE if outside_value is None else cv2.BORDER_CONSTANT
    warped: Any = cv2.remap(values, coordinates, None, interpolation, borderMode=border, borderValue=outside_value or 0)
    return np.asarray(warped)


def compute_mismatch(frame: Pixels, warped_frame: Pixels) -> Floats:
    """Return each pixel's relative difference in colour, after compensating for exposure. 0 is a perfect match."""
    difference = np.log((frame + np.float32(DARK_OFFSET)) / (warped_frame + np.float32(DARK_OFFSET)))
    exposure_limit = np.log(MAX_EXPOSURE_CHANGE)
    difference -= np.clip(np.median(difference[::8, ::8]), -exposure_limit, exposure_limit)
    return np.asarray(cv2.blur(cv2.transform(np.abs(difference), np.full((1, 3), 1 / 3)), (3, 3)))


def estimate_motion(previous_frame: Pixels, frame: Pixels) -> FrameMotion:
    """Match two reduced frames by dense inverse search (DIS)."""
    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    estimator.setFinestScale(0)
    estimator.setVariationalRefinementAlpha(5)  # little smoothing, which keeps the boundaries of moving objects
    previous_grey, grey = (cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) for pixels in (previous_frame, frame))
    flow = estimator.calc(grey, previous_grey, None)  # type: ignore[call-overload]
    coordinates = create_pixel_grid(*grey.shape) + flow
    is_still = _find_still_pixels(previous_grey, grey, coordinates)
    if is_still.mean() >= MIN_STILL_FRACTION:  # on plain surfaces, the flow's noise would add up to a drift
        is_still &= compute_mismatch(frame, previous_frame) < MISMATCH_THRESHOLD / 2  # a soft shadow has no edges
        coordinates -= flow * is_still[..., None]
    warped_frame = warp_values(previous_frame, coordinates)
    edges = np.stack([_filter_band(grey), _filter_band(warp_values(previous_grey, coordinates))])
    brightness = np.log(grey[::4, ::4] + np.float32(DARK_OFFSET))
    contrast = float(np.abs(brightness - np.median(brightness)).mean())
    return FrameMotion(coordinates, warped_frame, compute_mismatch(frame, warped_frame), edges, contrast)


def _find_still_pixels(previous_grey: NDArray[Any], grey: NDArray[Any], coordinates: Floats) -> Mask:
    """Return the pixels whose edges match the previous frame about as well without the flow as with it."""
    still_error, flow_error = (
        _filter_band(cv2.subtract(grey, source, dtype=cv2.CV_32F)) ** 2
        for source in (previous_grey, warp_values(previous_grey, coordinates))
    )
    return np.asarray(cv2.blur(still_error - 2 * flow_error, (9, 9)) < NOISE_VARIANCE)


def _filter_band(grey: NDArray[Any]) -> Floats:
    """Remove the noise and the illumination."""
    return np.asarray(cv2.boxFilter(grey, cv2.CV_32F, (3, 3)) - cv2.boxFilter(grey, cv2.CV_32F, (15, 15)))
