"""The ground truth of instance segmentation: boxes, each with the mask of its outline if it has one."""

from typing import NamedTuple

import numpy as np

from siftlake.arrays import Mask
from siftlake.training.runtime import Array, Size


class RunLengthMask(NamedTuple):
    """A binary mask at its image's own size, as COCO's alternating runs of background and foreground by column."""

    size: Size
    run_lengths: Array

    @classmethod
    def from_pixels(cls, pixels: Mask) -> "RunLengthMask":
        edges = np.flatnonzero(np.diff(pixels.T.ravel(), prepend=False))
        return cls((pixels.shape[0], pixels.shape[1]), np.diff(edges, prepend=0, append=pixels.size))

    def sample_grid(self, y_fractions: Array, x_fractions: Array) -> Mask:
        """Return the (y, x) values at fractions of the image's height and width. Points outside it are background."""
        height, width = self.size
        rows, columns = np.floor(y_fractions * height)[:, None], np.floor(x_fractions * width)
        run_indices = np.searchsorted(self.run_lengths.cumsum(), (columns * height + rows).astype(np.int64), "right")
        return np.asarray((run_indices % 2 == 1) & (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width))


class InstanceTarget(NamedTuple):
    """The objects of one image."""

    boxes: Array  # (n, 6) of x1, y1, x2, y2, class index and iscrowd, in an image of `size`
    size: Size
    masks: list[RunLengthMask | None]  # None for an object that has only a box


def get_boxes(target: Array | InstanceTarget) -> Array:
    """Return the (n, 6) boxes of a target of either task that has boxes."""
    return target.boxes if isinstance(target, InstanceTarget) else target
