"""Prompts, image encodings and candidate masks. All coordinates are in the pixels of the whole image."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from siftlake.arrays import Floats, Mask
from siftlake.formats.annotations.geometry import Polygons
from siftlake.prompting.outlines import MAX_TOLERANCE, simplify_mask
from siftlake.ssl.object_pooling import Box, Footprint

type Region = tuple[int, int, int, int]  # x1, y1, x2, y2
type Size = tuple[int, int]  # width, height

STABILITY_MARGIN = 1.0  # in logits
MIN_COMPONENT_FRACTION = 0.1
MAX_TRACED_SIDE = 2048  # a larger mask is traced at this size, which still exceeds that of its logits


class Click(NamedTuple):
    x: float
    y: float
    is_positive: bool = True  # whether the point belongs to the object


@dataclass(frozen=True)
class Prompt:
    points: tuple[Click, ...] = ()
    box: Box | None = None
    previous_logits: Floats | None = None  # those of the candidate that the last of `points` corrects


@dataclass(frozen=True)
class ImageEncoding:
    """The output of SAM 2's image encoder for `region` of an image of `image_size`."""

    region: Region
    image_size: Size
    feature_maps: list[Floats]  # (rows, columns, channels), at strides of 4, 8 and 16 input pixels


@dataclass(frozen=True, eq=False)
class Candidate:
    """One of the masks that a prompt may mean."""

    logits: Floats  # (rows, columns), covering `region`; positive inside the mask
    score: float  # the IoU that SAM 2 predicts for it
    region: Region
    image_size: Size

    @cached_property
    def stability(self) -> float:
        """The IoU between the masks at a higher and a lower threshold. It is near 1 for a sharp boundary."""
        outer_count = int(np.count_nonzero(self.logits > -STABILITY_MARGIN))
        return int(np.count_nonzero(self.logits > STABILITY_MARGIN)) / max(outer_count, 1)

    @cached_property
    def cells(self) -> Mask:
        """The mask at the resolution of `logits`, without the components that are much smaller than its largest."""
        _, components, statistics, _ = cv2.connectedComponentsWithStats((self.logits > 0).view(np.uint8))
        areas = np.append(0, statistics[1:, cv2.CC_STAT_AREA])
        return np.asarray((areas > MIN_COMPONENT_FRACTION * areas.max())[components])

    @cached_property
    def footprint(self) -> Footprint:
        """The box of `cells`, which must not be empty, and the cells in it."""
        left, top, width, height = cv2.boundingRect(self.cells.view(np.uint8))
        corners = np.array([(left, top), (left + width, top + height)]) / self.logits.shape[::-1]
        x1, y1, x2, y2 = (self.region[:2] + corners * np.subtract(self.region[2:], self.region[:2])).ravel().tolist()
        return Footprint((x1, y1, x2, y2), self.cells[top : top + height, left : left + width])

    def contains(self, x: float, y: float) -> bool:
        """Return whether the mask covers the point (`x`, `y`) of `region`."""
        fractions = np.subtract((x, y), self.region[:2]) / np.subtract(self.region[2:], self.region[:2])
        return bool(cv2.getRectSubPix(self.logits, (1, 1), (fractions * self.logits.shape[::-1] - 0.5).tolist()) > 0)

    def to_mask(self) -> Mask:
        """Return the (height, width) mask of the whole image."""
        x1, y1, x2, y2 = self.region
        mask = np.zeros(self.image_size[::-1], bool)
        mask[y1:y2, x1:x2] = cv2.resize(self.logits, (x2 - x1, y2 - y1)) > 0
        return mask

    def to_polygons(self, max_tolerance: float = MAX_TOLERANCE) -> Polygons:
        """Return the outline as COCO polygons; see `simplify_mask`. There are none if the mask is empty."""
        origin = np.array(self.region[:2])
        size = self.region[2:] - origin
        traced_size = np.ceil(size * min(1, MAX_TRACED_SIDE / size.max())).astype(int)
        polygons = simplify_mask(cv2.resize(self.logits, traced_size.tolist()) > 0, max_tolerance)
        points = (np.reshape(polygon, (-1, 2)) * size / traced_size + origin for polygon in polygons)
        return [vertices.round(1).ravel().tolist() for vertices in points]
