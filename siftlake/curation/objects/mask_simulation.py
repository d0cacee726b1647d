"""Simulated errors in a mask."""

import cv2
import numpy as np

from siftlake.arrays import Mask
from siftlake.curation.objects.mask_evidence import ClassMap, label_components

MIN_REGION_PIXELS = 30
ERROR_PROBABILITIES = {"swap": 0.36, "erode": 0.5, "remove": 0.06, "add": 0.08}
FILLER_PROBABILITY = 0.2  # that eroded pixels become background or void, instead of joining the nearest region
ERODED_FRACTION_RANGE = 0.25, 0.85


def simulate_mask_error(mask: ClassMap, is_filler: Mask, rng: np.random.Generator) -> ClassMap:
    """Return a copy of `mask` in which one region has another class, is eroded, is removed or is added.

    `is_filler` marks the classes that mean background or void. At least two classes must exist.
    """
    component_map = label_components(mask)
    areas = np.bincount(component_map.ravel(), ~is_filler[mask].ravel())
    odds = areas**0.6 * (areas >= MIN_REGION_PIXELS)
    error = rng.choice(list(ERROR_PROBABILITIES), p=list(ERROR_PROBABILITIES.values())) if odds.any() else "add"
    if error == "add":
        region = _create_ellipse(mask.shape, rng)
    else:
        region = component_map == rng.choice(len(odds), p=odds / odds.sum())
    result = mask.copy()
    if error in ("swap", "add") or region.all():
        is_other = np.arange(len(is_filler)) != np.bincount(mask[region]).argmax()
        candidates = is_other & ~is_filler
        result[region] = rng.choice(np.flatnonzero(candidates if candidates.any() else is_other))
        return result
    depths, nearest = cv2.distanceTransformWithLabels(
        region.astype(np.uint8), cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL
    )
    fraction = 1 if error == "remove" else rng.uniform(*ERODED_FRACTION_RANGE)
    is_eroded = region & (depths <= np.quantile(depths[region], fraction))
    if is_filler.any() and rng.random() < FILLER_PROBABILITY:
        result[is_eroded] = rng.choice(np.flatnonzero(is_filler))
    else:
        result[is_eroded] = mask[~region][nearest[is_eroded] - 1]
    return result


def _create_ellipse(shape: tuple[int, ...], rng: np.random.Generator) -> Mask:
    ys, xs = (
        (np.arange(side) - rng.integers(side)) / (side * np.exp(rng.uniform(np.log(0.04), np.log(0.25))))
        for side in shape
    )
    return np.asarray(ys[:, None] ** 2 + xs**2 <= 1)
