"""Recognises binary masks whose values were spread by antialiasing, resizing or lossy compression.

Such values occur only at edges or as slight noise. A class, in contrast, fills whole neighbourhoods of pixels.
"""

from collections.abc import Collection, Iterable

import cv2
import numpy as np
from numpy.typing import NDArray

from siftlake.media.mask import MaskValues

MIN_FOREGROUND_LEVEL = 100  # darker values are class ids
NOISE_LEVEL = 16  # the largest deviation from the background or the foreground that is not an edge
MIN_NOISE_VALUE_COUNT = 3
MAX_OTHER_FLAT_FRACTION = 0.001  # of the foreground's pixels
MAX_COLOUR_SPREAD = 48  # per channel, within the foreground
MIN_EDGE_VALUE_COUNT = 32  # of a smoothed mask of several classes
NEIGHBOURHOOD = np.ones((3, 3), np.uint8)


def split_channels(colours: MaskValues) -> NDArray[np.uint8]:
    """Return the (..., 3) channels of 0xRRGGBB `colours`."""
    return np.stack([(colours >> shift).astype(np.uint8) for shift in (16, 8, 0)], axis=-1)


def get_level(colour: int) -> int:
    """Return the brightest channel of a 0xRRGGBB `colour`."""
    return max(colour.to_bytes(3))


def has_smoothed_levels(colours: Collection[int]) -> bool:
    """Return whether the distinct `colours` of a lossless mask include edge blends or compression noise."""
    levels = set(map(get_level, colours))
    top = max(levels, default=0)
    edge_halves = {2 * level > top for level in levels if NOISE_LEVEL <= level <= top - NOISE_LEVEL}
    noise_count = sum(top - NOISE_LEVEL < level < top for level in levels)
    return top >= MIN_FOREGROUND_LEVEL and (len(edge_halves) == 2 or noise_count >= MIN_NOISE_VALUE_COUNT)


def count_flat_colours(masks: Iterable[MaskValues]) -> dict[int, int]:
    """Return, for each 0xRRGGBB colour of `masks`, the number of pixels whose eight neighbours have it too."""
    counts = dict[int, int]()
    for colours in masks:
        exact_colours = colours.astype(np.float32)  # OpenCV has no morphology for 32-bit integers
        is_flat = cv2.morphologyEx(exact_colours, cv2.MORPH_GRADIENT, NEIGHBOURHOOD) == 0
        flat_colours, flat_counts = np.unique(colours[is_flat], return_counts=True)
        for colour, count in zip(flat_colours.tolist(), flat_counts.tolist(), strict=True):
            counts[colour] = counts.get(colour, 0) + count
    return counts


def find_binary_threshold(colours: Collection[int], flat_counts: dict[int, int]) -> int | None:
    """Return the lowest level of the foreground, or None unless the masks have one bright colour on black."""
    top = max(map(get_level, colours), default=0)
    bright_counts = {colour: count for colour, count in flat_counts.items() if get_level(colour) > NOISE_LEVEL}
    if top < MIN_FOREGROUND_LEVEL:
        return None
    if not bright_counts:  # thin structures have no flat pixels
        return top // 2 + 1
    foreground = max(bright_counts, key=bright_counts.__getitem__)
    deviations = split_channels(np.array(list(bright_counts))).astype(int) - list(foreground.to_bytes(3))
    is_other = np.abs(deviations).max(axis=1) > MAX_COLOUR_SPREAD
    other_count = np.array(list(bright_counts.values()))[is_other].sum()
    if other_count > MAX_OTHER_FLAT_FRACTION * sum(bright_counts.values()) or 3 * get_level(foreground) < 2 * top:
        return None
    return get_level(foreground) // 2 + 1
