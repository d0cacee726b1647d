"""Carries a semantic mask along the optical flow.

The coordinates are chained from frame to frame, and the labelled mask is sampled once, so its edges never blur.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from siftlake.arrays import Floats, Pixels
from siftlake.media.mask import MaskValues, find_distinct_values
from siftlake.propagation.optical_flow import (
    MISMATCH_THRESHOLD,
    compute_mismatch,
    create_pixel_grid,
    estimate_motion,
    reduce_frame,
    warp_values,
)

MIN_MASK_CONFIDENCE = 0.7
MISMATCH_DECAY = 4  # of the logarithm of a pixel's vote
MIN_VOTE = 0.01
VOID_VOTE = 0.3  # a void pixel is one that its annotator could not name, so any class outweighs it
SMOOTHING_SIGMA = 0.75  # in pixels; a line of one pixel survives it


@dataclass(frozen=True)
class MaskEstimate:
    """The mask of one frame according to one labelled frame. The arrays are small, because many are held at once."""

    labelled_mask: MaskValues
    displacement: NDArray[np.float16]  # (height, width, 2): from each reduced pixel to its source in the labelled frame
    votes: NDArray[np.float16]  # (height, width): the weight of each reduced pixel
    confidence: float  # the fraction of the pixels that still match the labelled frame, times the edge similarity
    is_cut: bool

    @property
    def is_sure(self) -> bool:
        return self.confidence >= MIN_MASK_CONFIDENCE and not self.is_cut

    def warp_mask(self) -> tuple[MaskValues, Floats]:
        """Return the pixel values and their votes, at full resolution."""
        height, width = self.labelled_mask.shape
        scale = np.array([width / self.votes.shape[1], height / self.votes.shape[0]], np.float32)
        displacement = cv2.resize(self.displacement * scale, (width, height))
        coordinates = create_pixel_grid(height, width) + displacement
        values = warp_values(self.labelled_mask, coordinates, interpolation=cv2.INTER_NEAREST)
        return values, np.asarray(cv2.resize(self.votes.astype(np.float32), (width, height)))


class MaskTracker:
    """Follows `mask` from the labelled frame `pixels` through the frames that are passed to `advance`."""

    def __init__(self, pixels: Pixels, mask: MaskValues) -> None:
        self._mask = mask.astype(np.uint16)
        self._labelled_frame = self._frame = reduce_frame(pixels)
        height, width = self._frame.shape[:2]
        self._grid = self._coordinates = create_pixel_grid(height, width)
        self._visibility = np.ones((height, width), np.float32)  # 0 for what has entered through the border
        reduced_mask = np.asarray(cv2.resize(self._mask, (width, height), interpolation=cv2.INTER_NEAREST), np.uint16)
        self._foreground = (reduced_mask != np.bincount(reduced_mask.ravel()).argmax()).astype(np.float32)
        self._distance = 0

    def advance(self, pixels: Pixels) -> MaskEstimate:
        """Return the estimate for the next frame."""
        frame = reduce_frame(pixels)
        motion = estimate_motion(self._frame, frame)
        self._frame = frame
        self._distance += 1
        self._coordinates = warp_values(self._coordinates, motion.source_coordinates)
        self._visibility = warp_values(self._visibility, motion.source_coordinates, outside_value=0)
        mismatch = compute_mismatch(frame, warp_values(self._labelled_frame, self._coordinates))
        votes = (self._visibility * np.exp(-MISMATCH_DECAY * mismatch) + MIN_VOTE) / self._distance**0.5
        return MaskEstimate(
            self._mask,
            (self._coordinates - self._grid).astype(np.float16),
            votes.astype(np.float16),
            motion.compute_edge_similarity()
            * self._compute_confidence(self._visibility * (mismatch < MISMATCH_THRESHOLD)),
            motion.detect_cut(),
        )

    def _compute_confidence(self, matches: Floats) -> float:
        """The foreground counts separately, so that a still background cannot hide the loss of a small object."""
        foreground = warp_values(self._foreground, self._coordinates)
        expected_area = max(foreground.sum(), self._foreground.sum() / 2)
        foreground_confidence = (matches * foreground).sum() / expected_area if expected_area else 1
        return float(min(matches.mean(), foreground_confidence))


def fuse_masks(estimates: Sequence[MaskEstimate], void_values: Collection[int]) -> MaskValues:
    """Return for each pixel the value with the most votes of `estimates` in its neighbourhood."""
    warped = [estimate.warp_mask() for estimate in estimates]
    fused = np.zeros_like(warped[0][0])
    best_votes = np.zeros(fused.shape, np.float32)
    for value in sorted({value for values, _ in warped for value in find_distinct_values(values)}):
        votes = np.sum([weights * (values == value) for values, weights in warped], axis=0)
        votes = cv2.GaussianBlur(votes, (0, 0), SMOOTHING_SIGMA) * (VOID_VOTE if value in void_values else 1)
        fused[votes > best_votes] = value
        best_votes = np.maximum(best_votes, votes)
    return fused
