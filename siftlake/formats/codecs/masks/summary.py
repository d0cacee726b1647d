"""The distinct values of a mask file, with its pixels cached as runs or else decoded again on demand."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from siftlake.errors import InvalidImageError
from siftlake.media.files import read_and_hash_file
from siftlake.media.mask import MaskValues, decode_mask, find_runs, remap_values

GREY_STEP = 0x010101  # a grey level times this is its 0xRRGGBB
MIN_MEAN_RUN_LENGTH = 16  # pixels
ALWAYS_CACHED_RUN_COUNT = 4096
MAX_INSPECTED_SIDE = 2048  # pixels


class MaskRuns(NamedTuple):
    """A decoded mask, run-length encoded in row-major order."""

    values: MaskValues  # (runs,)
    lengths: NDArray[np.uint32]  # (runs,)


@dataclass
class MaskSummary:
    path: Path
    shape: tuple[int, ...]  # rows, columns
    values: list[int]  # the distinct values as stored, in ascending order
    colours: list[int] | None  # of those values, for a palette or colour image
    is_rgb: bool
    is_lossy: bool
    content_hash: str
    runs: MaskRuns | None  # None if the mask is not cached

    def get_colours(self) -> list[int]:
        """Return the 0xRRGGBB of each of `values`."""
        return self.colours or [min(value, 255) * GREY_STEP for value in self.values]

    def load(self, value_mapping: Mapping[int, int] | None = None) -> MaskValues:
        """Return the pixels, with each stored value replaced by its entry in `value_mapping`."""
        runs = self.runs
        values = runs.values if runs else decode_mask(read_and_hash_file(str(self.path))[0]).values
        if value_mapping and any(stored != mapped for stored, mapped in value_mapping.items()):
            values = remap_values(values, value_mapping)
        return np.repeat(values, runs.lengths).reshape(self.shape) if runs else values

    def load_colours(self) -> MaskValues:
        """Return the 0xRRGGBB of each pixel, or of the central pixels of a large mask."""
        top, left = (max(0, side - MAX_INSPECTED_SIDE) // 2 for side in self.shape)
        values = self.load()[top : top + MAX_INSPECTED_SIDE, left : left + MAX_INSPECTED_SIDE]
        return np.array(self.get_colours(), np.int32)[np.searchsorted(self.values, values)]


def summarise_mask_file(path: Path) -> MaskSummary | str:
    """Return the summary of a mask file, or the reason that it cannot be read."""
    try:
        content, content_hash = read_and_hash_file(str(path))
        mask = decode_mask(content)
    except InvalidImageError as error:
        return str(error)
    run_values, run_lengths = find_runs(mask.values)
    values = np.unique(run_values).tolist()
    colours = values if mask.is_rgb else mask.palette and [mask.palette[value] for value in values]
    # Only masks that compress well are cached, which also bounds the results that the threads have in flight.
    is_compact = len(run_values) <= max(mask.values.size // MIN_MEAN_RUN_LENGTH, ALWAYS_CACHED_RUN_COUNT)
    runs = MaskRuns(run_values, run_lengths.astype(np.uint32)) if is_compact else None
    return MaskSummary(path, mask.values.shape, values, colours or None, mask.is_rgb, mask.is_lossy, content_hash, runs)
