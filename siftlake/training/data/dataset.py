"""A data set of resized, labelled images."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from siftlake.arrays import Ints, Mask, Pixels
from siftlake.engine.memmap_array import MemmapArray
from siftlake.training.runtime import ModelConfig


@dataclass(frozen=True)
class ResizedImageDataset:
    """Images that are resized to `config.canvas`, with their ground truth."""

    config: ModelConfig
    images: MemmapArray  # uint8 (n, height, width, 3)
    targets: Any  # one per image, in the coordinates of the resized image: a list, or a MemmapArray of masks
    groups: Ints  # one per image
    flips: tuple[bool, bool] = (False, False)  # whether horizontal and vertical flips are allowed
    is_synthetic: Mask | None = None  # one per image; None if all are real

    @property
    def tile_count(self) -> int:
        return len(self.images) * len(self.config.get_tile_corners())

    def iterate_tiles(self) -> Iterator[Pixels]:
        """Yield the tiles that inference uses, image by image."""
        for index in range(len(self.images)):
            yield from self.config.cut_tiles(self.images[index])

    def select_images(self, indices: Ints) -> "ResizedImageDataset":
        """Return the data set of the images at `indices`."""
        is_on_disk = isinstance(self.targets, MemmapArray)
        return replace(
            self,
            images=self.images.select_rows(indices),
            targets=self.targets.select_rows(indices) if is_on_disk else [self.targets[index] for index in indices],
            groups=np.unique(self.groups[indices], return_inverse=True)[1],
            is_synthetic=None if self.is_synthetic is None else self.is_synthetic[indices],
        )
