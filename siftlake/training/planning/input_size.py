"""The resolutions that suit a data set, and the tiling of the resized images."""

import math
from typing import NamedTuple

import numpy as np

from siftlake.tasks import TASK_SPECS
from siftlake.training.planning.plan import DataProfile, EncoderProfile
from siftlake.training.runtime import MIN_TILE_OVERLAP, ModelConfig

# All sides are in pixels.
MAX_TILE_SIDE = 1024
MAX_TRANSFORMER_TILE_SIDE = 560  # the cost of attention is quadratic in a tile's area
MIN_TRANSFORMER_SIDE = 224
MIN_CLASSIFICATION_SIDE = 96
DETAIL_SIDE = 160  # a classifier shrinks large images no further, or small defects would vanish
MAX_CLASSIFICATION_UPSCALING = 2.5  # for a CNN
SEGMENTATION_SIDES = (256, 1024)
MIN_DETECTION_SIDE, DEFAULT_DETECTION_SIDE, MAX_DETECTION_SIDE = 128, 448, 4096
# The size of the small boxes after resizing.
MIN_BOX_SIDE, MIN_TRANSFORMER_BOX_SIDE, PREFERRED_BOX_SIDE = 13, 20, 28
SMALL_BOX_QUANTILE = 0.05


class SideRange(NamedTuple):
    """Limits on the longer side of a resized image."""

    minimum: float  # below it, the task's details are lost
    preferred: float  # above it, more pixels gain little


def compute_side_range(data: DataProfile, encoder: EncoderProfile) -> SideRange:
    """Return the resolutions at which `encoder` can learn `data`."""
    longer_side = max(data.typical_size)
    if not TASK_SPECS[data.task].is_spatial:
        if encoder.is_transformer:
            return SideRange(encoder.default_side, encoder.default_side)
        preferred = min(encoder.default_side, max(MIN_CLASSIFICATION_SIDE, MAX_CLASSIFICATION_UPSCALING * longer_side))
        return SideRange(
            min(preferred, float(np.clip(2 * longer_side, MIN_CLASSIFICATION_SIDE, DETAIL_SIDE))), preferred
        )
    if TASK_SPECS[data.task].has_mask:
        return SideRange(SEGMENTATION_SIDES[0], float(np.clip(longer_side, *SEGMENTATION_SIDES)))
    small_box_fraction = np.quantile(data.box_sides, SMALL_BOX_QUANTILE) * math.sqrt(
        min(data.typical_size) / longer_side
    )
    max_side = min(max(longer_side, DEFAULT_DETECTION_SIDE), MAX_DETECTION_SIDE)
    minimum: float = max(MIN_DETECTION_SIDE, MIN_BOX_SIDE / small_box_fraction)
    if encoder.is_transformer:
        minimum = max(MIN_TRANSFORMER_SIDE, MIN_TRANSFORMER_BOX_SIDE / small_box_fraction)
    preferred = max(minimum, PREFERRED_BOX_SIDE / small_box_fraction, min(DEFAULT_DETECTION_SIDE, 1.5 * longer_side))
    return SideRange(float(min(minimum, max_side)), float(min(preferred, max_side)))


def create_model_config(data: DataProfile, encoder: EncoderProfile, longer_side: float) -> ModelConfig:
    """Return a configuration that resizes images to about `longer_side` pixels.

    A classifier's input is square. Other tasks preserve the typical aspect ratio.
    """
    if not TASK_SPECS[data.task].is_spatial:
        return ModelConfig.create_square(data.task, data.classes, encoder.round_input_side(longer_side))
    (height, tile_height), (width, tile_width) = (
        _fit_tiles(encoder, side * longer_side / max(data.typical_size)) for side in data.typical_size
    )
    return ModelConfig(data.task, data.classes, (height, width), (tile_height, tile_width))


def _fit_tiles(encoder: EncoderProfile, side: float) -> tuple[int, int]:
    """Return an image side close to `side`, and the side of the fewest overlapping tiles that cover it."""
    max_tile_side = min(MAX_TILE_SIDE, MAX_TRANSFORMER_TILE_SIDE) if encoder.is_transformer else MAX_TILE_SIDE
    tile_count = max(1, math.ceil((side / max_tile_side - MIN_TILE_OVERLAP) / (1 - MIN_TILE_OVERLAP)))
    span_in_tiles = MIN_TILE_OVERLAP + (1 - MIN_TILE_OVERLAP) * tile_count
    tile_side = encoder.round_input_side(side / span_in_tiles)
    return int(tile_side * span_in_tiles), tile_side
