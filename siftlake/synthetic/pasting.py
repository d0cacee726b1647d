"""Copy-paste augmentation (arXiv 2012.07177) that places each object where the background matches its context."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from siftlake.arrays import Floats, Mask, Pixels

CONTEXT_FRACTION = 0.25  # the width of the context around an object, relative to the square root of its area
MIN_CONTEXT_WIDTH = 4  # pixels
OUTLINE_FEATHER_WIDTH = 2  # pixels
MAX_OCCLUSION = 0.1  # the sum of the fractions of existing objects that one pasted object may cover
MAX_VERTICAL_SHIFT = 0.2  # of the image's height, since scale and context depend on the row in a perspective view
MAX_SEARCH_SIDE = 320  # pixels; positions in larger images are searched at a reduced scale

type Window = tuple[slice, slice]  # rows and columns of an image


class Cutout(NamedTuple):
    """An object with a margin of its context."""

    pixels: Pixels  # (h, w, 3)
    mask: Mask  # (h, w), True on the object
    relative_y: float  # the row of its centre, as a fraction of the source image's height


def cut_out_object(image: Pixels, mask: Mask, scale: float) -> Cutout:
    """Return the object at the non-empty (h, w) `mask` of `image`, resized by `scale`."""
    x, y, width, height = cv2.boundingRect(mask.astype(np.uint8))
    margin = max(MIN_CONTEXT_WIDTH, round(CONTEXT_FRACTION * math.sqrt(mask.sum())))
    rows, columns = np.arange(y - margin, y + height + margin), np.arange(x - margin, x + width + margin)
    pixels = image.take(rows, axis=0, mode="clip").take(columns, axis=1, mode="clip")
    padded_mask = np.pad(mask[y : y + height, x : x + width], margin).astype(np.float32)
    size = max(1, round(scale * len(columns))), max(1, round(scale * len(rows)))
    interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
    coverage = cv2.resize(padded_mask, size, interpolation=cv2.INTER_AREA)
    return Cutout(
        np.asarray(cv2.resize(pixels, size, interpolation=interpolation)),
        np.asarray(coverage >= coverage.max() / 2),
        (y + height / 2) / len(image),
    )


def find_paste_window(image: Pixels, cutout: Cutout, occlusion_costs: Floats) -> Window | None:
    """Return the window of `image` that is most similar to the context of `cutout`, or None if no window is free.

    The (h, w) `occlusion_costs` sum to 1 over each object that must stay visible.
    """
    height, width = cutout.mask.shape
    if height > image.shape[0] or width > image.shape[1]:
        return None
    stride = min(math.ceil(max(image.shape[:2]) / MAX_SEARCH_SIDE), height, width)

    def downsample(array: Pixels | Floats | Mask) -> Floats:
        size = array.shape[1] // stride, array.shape[0] // stride
        cropped = array[: stride * size[1], : stride * size[0]].astype(np.float32)
        return np.asarray(cv2.resize(cropped, size, interpolation=cv2.INTER_AREA))

    coverage = downsample(cutout.mask)
    errors = cv2.matchTemplate(downsample(image), downsample(cutout.pixels), cv2.TM_SQDIFF, mask=1 - coverage)
    occlusions = stride**2 * cv2.matchTemplate(downsample(occlusion_costs), np.ceil(coverage), cv2.TM_CCORR)
    tops, lefts = stride * np.arange(errors.shape[0])[:, None], stride * np.arange(errors.shape[1])
    preferred_top = np.clip(cutout.relative_y * len(image) - height / 2, 0, len(image) - height)
    is_near_row = np.abs(tops - preferred_top) <= MAX_VERTICAL_SHIFT * len(image)
    is_inside = (tops + height <= image.shape[0]) & (lefts + width <= image.shape[1])
    is_free = (occlusions <= MAX_OCCLUSION) & is_near_row & is_inside
    if not is_free.any():
        return None
    row, column = np.unravel_index(np.where(is_free, errors, np.inf).argmin(), errors.shape)
    return np.s_[stride * row : stride * row + height, stride * column : stride * column + width]


def blend_cutout(background: Pixels, cutout: Cutout, is_protected: Mask) -> tuple[Pixels, Mask]:
    """Return `cutout` pasted on the (h, w, 3) `background` of its size, and the mask of the seam around the object.

    A box includes background, so it is shifted by the median difference between the contexts, and fades out over its
    whole context. An outlined object fades out over OUTLINE_FEATHER_WIDTH. The seam avoids `is_protected`.
    """
    distances = cv2.distanceTransform((~cutout.mask).astype(np.uint8), cv2.DIST_L2, 3)
    x, y, width, height = cv2.boundingRect(cutout.mask.astype(np.uint8))
    is_box = cutout.mask.sum() == width * height
    feather_width = max(1, min(x, y)) if is_box else OUTLINE_FEATHER_WIDTH
    alpha = np.where(is_protected, cutout.mask, (1 - distances / (1 + feather_width)).clip(0))
    differences = cutout.pixels.astype(np.float32) - background
    if is_box and not cutout.mask.all():
        differences -= np.median(differences[~cutout.mask], axis=0)
    blended = (background + alpha[..., None] * differences).round().clip(0, 255).astype(np.uint8)
    return blended, (alpha > 0) & ~cutout.mask
