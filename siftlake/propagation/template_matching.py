"""Finds an object's patch in another frame, by normalised cross-correlation at a few scales."""

from dataclasses import dataclass

import cv2
import numpy as np

from siftlake.arrays import Floats, Pixels

TEMPLATE_SIDE = 40  # the geometric mean of a template's sides, in pixels
CONTEXT_MARGIN = 0.05  # of the box's size; an object of one colour has nothing to match but its edges
DISTANCE_PENALTY = 0.05  # of the correlation, per object size from the expected position
MIN_VISIBLE_SIDE = 4  # in template pixels


@dataclass(frozen=True)
class TemplateMatch:
    box: Floats  # x1, y1, x2, y2, which may extend beyond the frame
    correlation: float  # from -1 to 1


def get_box_size(box: Floats) -> Floats:
    return box[2:] - box[:2]


def scale_box(box: Floats, factor: float) -> Floats:
    """Return `box` scaled about its centre."""
    margin = get_box_size(box) * np.float32((factor - 1) / 2)
    return np.asarray(box + np.concatenate([-margin, margin]))


def clip_box(box: Floats, pixels: Pixels) -> Floats:
    return np.clip(box, 0, np.tile(pixels.shape[1::-1], 2)).astype(np.float32)


class Template:
    """The appearance of the object in `box` of the frame `pixels`."""

    def __init__(self, pixels: Pixels, box: Floats) -> None:
        region = scale_box(box, 1 + 2 * CONTEXT_MARGIN)
        size = get_box_size(region)
        self._size = np.clip(size * TEMPLATE_SIDE / np.sqrt(size.prod()), 8, 4 * TEMPLATE_SIDE).round().astype(int)
        self._patch = _resample_region(pixels, region, self._size)

    def find_match(self, pixels: Pixels, box: Floats, radius: float, scales: tuple[float, ...]) -> TemplateMatch:
        """Return the best match within `radius` object sizes of `box`, at one of `scales` times its size."""
        matches = [self._match_at_scale(pixels, scale_box(box, scale), radius) for scale in scales]
        return max(matches, key=lambda match: match.correlation)

    def _match_at_scale(self, pixels: Pixels, box: Floats, radius: float) -> TemplateMatch:
        """Only the part of the template that `box` leaves inside the frame is compared."""
        region = scale_box(box, 1 + 2 * CONTEXT_MARGIN)
        step = np.tile(get_box_size(region) / self._size, 2).astype(np.float32)  # frame pixels per template pixel
        origin = np.tile(region[:2], 2)
        crop = ((clip_box(region, pixels) - origin) / step).round().astype(int)
        if min(crop[2:] - crop[:2]) < MIN_VISIBLE_SIDE:
            return TemplateMatch(box, -1)
        margin = round(radius * TEMPLATE_SIDE)
        window = crop + margin * np.array([-1, -1, 1, 1])
        window_pixels = _resample_region(pixels, origin + window * step, window[2:] - window[:2])
        patch = self._patch[crop[1] : crop[3], crop[0] : crop[2]]
        correlations = np.asarray(cv2.matchTemplate(window_pixels, patch, cv2.TM_CCOEFF_NORMED), np.float32)
        distances = np.hypot(*(np.indices(correlations.shape) - margin)) / TEMPLATE_SIDE
        row, column = np.unravel_index((correlations - DISTANCE_PENALTY * distances).argmax(), correlations.shape)
        offset = np.array([_refine_peak(correlations[row], column), _refine_peak(correlations[:, column], row)])
        found_patch = window_pixels[row : row + patch.shape[0], column : column + patch.shape[1]]
        correlation = correlations[row, column] * _compare_contrast(patch, found_patch)
        return TemplateMatch((box + np.tile(offset - margin, 2) * step).astype(np.float32), float(correlation))


def _compare_contrast(*patches: Pixels) -> float:
    """Return 1 for equal contrast, down to 0. Correlation alone also finds an object in the faint texture of a wall."""
    first, second = (float(cv2.meanStdDev(patch)[1].mean()) + 1 for patch in patches)
    return 2 * first * second / (first**2 + second**2)


def _refine_peak(values: Floats, index: int) -> float:
    """Return the position of the vertex of the parabola through the local maximum at `index`."""
    if not 0 < index < len(values) - 1:
        return index
    before, peak, after = values[index - 1 : index + 2]
    return float(index + np.clip((after - before) / max(2 * (2 * peak - before - after), 1e-6), -0.5, 0.5))


def _resample_region(pixels: Pixels, region: Floats, size: np.ndarray) -> Pixels:
    """Return `region` of `pixels` at `size` (width, height), repeating the border where it extends beyond them."""
    factor = int(np.clip(np.ceil((get_box_size(region) / size).max()), 1, 3))  # supersampling, against aliasing
    step = get_box_size(region) / (factor * size)
    matrix = np.column_stack([np.diag(step), region[:2] + step / 2 - 0.5])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    patch = cv2.warpAffine(pixels, matrix, (factor * size).tolist(), flags=flags, borderMode=cv2.BORDER_REPLICATE)
    return np.asarray(cv2.resize(patch, size.tolist(), interpolation=cv2.INTER_AREA))
