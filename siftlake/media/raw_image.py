"""Pixel values as a file stores them, and their conversion to upright 8-bit RGB."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from siftlake.arrays import Pixels
from siftlake.media.bit_depth import Scales, ValueRange, convert_to_8_bit, measure_range
from siftlake.media.blocks import iterate_blocks

BANDS_SEPARATOR = "; "  # in `samples.scaling`, between the intensity scale and the band choice
# EXIF orientation -> (swap the axes, then row step, then column step)
EXIF_TRANSFORMS = {
    2: (0, 1, -1),
    3: (0, -1, -1),
    4: (0, -1, 1),
    5: (1, 1, 1),
    6: (1, 1, -1),
    7: (1, -1, -1),
    8: (1, -1, 1),
}


@dataclass(frozen=True)
class RawImage:
    """The values of an image of more than 8 bits, or of the chosen bands of a TIFF file."""

    values: NDArray[Any]  # (rows, columns, 1 or 3)
    alpha: NDArray[Any] | None = None  # (rows, columns); its maximum is opaque
    is_premultiplied: bool = False  # whether `values` are multiplied by `alpha`
    nodata: float | None = None  # the value that marks a missing measurement
    band_choice: str | None = None  # such as "bands 4,3,2 of 13"; None if the file left no choice

    def orient(self, orientation: int) -> "RawImage":
        """Return a view of this image as it is displayed under the EXIF `orientation`."""
        alpha = None if self.alpha is None else _view_upright(self.alpha, orientation)
        return replace(self, values=_view_upright(self.values, orientation), alpha=alpha)

    def measure_range(self) -> ValueRange:
        return measure_range(self.values, self.nodata)

    def render(self, scales: Scales | None) -> tuple[Pixels, str]:
        """Return 8-bit RGB pixels (rows, columns, 3), and the value of `samples.scaling` that describes them."""
        pixels, scale_name = convert_to_8_bit(self.values, scales, self.nodata)
        rgb = pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels
        if self.alpha is not None:
            composite_on_white(rgb, self.alpha, self.alpha.max() or 1, self.is_premultiplied)
        return rgb, BANDS_SEPARATOR.join(filter(None, [scale_name, self.band_choice]))


def replace_scale_name(scaling: str | None, scale_name: str) -> str:
    """Return the `samples.scaling` value `scaling` with another intensity scale and the same band choice."""
    return BANDS_SEPARATOR.join([scale_name, *(scaling or "").split(BANDS_SEPARATOR)[1:]])


def apply_orientation(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Return the stored `pixels` (rows, columns, ...) as they are displayed under the EXIF `orientation`."""
    return pixels if orientation == 1 else np.ascontiguousarray(_view_upright(pixels, orientation))


def composite_on_white(rgb: Pixels, alpha: NDArray[Any], opaque_value: float, is_premultiplied: bool = False) -> None:
    """Blend `rgb` with white in place. A constant `alpha`, even 0, carries no information and is ignored."""
    if alpha.min() == alpha.max():
        return
    for block in iterate_blocks(rgb.shape):
        opacity = alpha[block][..., None] / np.float32(opaque_value)
        if is_premultiplied:
            rgb[block] = np.minimum(255.5 + rgb[block] - 255 * opacity, 255)
        else:
            rgb[block] = 255.5 - (255 - rgb[block]) * opacity


def _view_upright(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    swap_axes, row_step, column_step = EXIF_TRANSFORMS.get(orientation, (0, 1, 1))
    return (pixels.swapaxes(0, 1) if swap_axes else pixels)[::row_step, ::column_step]
