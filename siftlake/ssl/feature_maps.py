"""Patch feature maps: the optional engine interface that computes them, and their 4-bit quantisation."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol, TypeGuard

import numpy as np
from numpy.typing import NDArray

from siftlake.arrays import Floats
from siftlake.ssl.precision import Engine
from siftlake.ssl.spec import EncoderInput

CROP_GRID_SIZE = 5  # cells along each side of an object's crop, which has a tenth of the cells of a 16 x 16 image
MAX_LEVEL = 15


class FeatureMapEngine(Engine, Protocol):
    """An engine that also returns the output of its second-to-last block or stage."""

    def get_crop_size(self) -> int:
        """Return the input height and width for a crop, or 0 if this model has no feature map."""

    def compute_feature_maps(
        self, images: Iterable[EncoderInput], precision: str, *, are_crops: bool = False
    ) -> Iterator[tuple[Floats, Floats]]:
        """Yield the result of `embed` for each of `images`, and its (rows, columns, channels) feature map.

        With `are_crops`, the images have the size that `get_crop_size` returns.
        """


def has_feature_maps(engine: Engine) -> TypeGuard[FeatureMapEngine]:
    return hasattr(engine, "get_crop_size") and engine.get_crop_size() > 0


class QuantisedFeatureMap(NamedTuple):
    """A feature map with 16 levels for each channel. The field names are the array names in a cache file."""

    levels: NDArray[np.uint8]  # (rows, columns, channels / 2): the two halves of the channels, as nibbles
    scales: Floats  # (2, channels): each channel's minimum and step

    @classmethod
    def quantise(cls, feature_map: Floats) -> "QuantisedFeatureMap":
        minimum = feature_map.min(axis=(0, 1))
        step = np.maximum(feature_map.max(axis=(0, 1)) - minimum, np.float32(1e-12)) / MAX_LEVEL
        levels = np.rint((feature_map - minimum) / step).astype(np.uint8)
        packed, high_nibbles = np.array_split(levels, 2, axis=2)
        packed[..., : high_nibbles.shape[2]] |= high_nibbles << 4
        return cls(np.ascontiguousarray(packed), np.stack([minimum, step]))

    def dequantise(self) -> Floats:
        minimum, step = self.scales
        levels = np.concatenate([self.levels & MAX_LEVEL, self.levels >> 4], axis=2)[..., : len(step)]
        return np.asarray(levels * step + minimum, np.float32)
