"""Segmentation masks. Their pixel values are class ids, so they are never scaled, blended or interpolated."""

import io
from collections.abc import Mapping
from colorsys import hsv_to_rgb
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from siftlake.errors import InvalidImageError
from siftlake.media.image import open_image, translate_decoder_errors
from siftlake.media.limits import MAX_PIXELS

MaskValues = NDArray[Any]  # integers, of shape (rows, columns)
MAX_MASK_VALUE = 2**16 - 1
MIN_UNIFORM_FRACTION = 0.9  # of pixels equal to their left neighbour; far lower in a photo or a depth map
MAX_DISTINCT_VALUES = 32
MIN_UNIFORM_OBJECT_FRACTION = 0.6  # of the non-zero pixels of a 16-bit mask, which may have many small objects
MAX_NOISE_LEVEL = 32  # the deviation from black or white in a compressed or antialiased mask
MIN_BINARY_FRACTION = 0.9  # of pixels that are nearly black or nearly white
MIN_BLACK_FRACTION = 0.1
MIN_DOMINANT_FRACTION = 0.4  # of the other pixels, that have one of their three most frequent values
STRIP_PIXELS = 2**22  # a colour mask is converted in strips, which bounds the temporary arrays


class StoredMask(NamedTuple):
    """A decoded mask file."""

    values: MaskValues  # 0xRRGGBB in an RGB file
    is_rgb: bool
    palette: list[int] | None  # 0xRRGGBB for each value
    is_lossy: bool

    def looks_like_mask(self) -> bool:
        """Return whether the image has large uniform regions, few values or nearly two, unlike a photo."""
        rows = self.values[:: max(1, self.values.size // STRIP_PIXELS)]
        is_uniform = rows[:, 1:] == rows[:, :-1]
        if not is_uniform.size or is_uniform.mean() >= MIN_UNIFORM_FRACTION:
            return True
        if len(find_distinct_values(rows)) <= MAX_DISTINCT_VALUES:
            return True
        if rows.itemsize == 2:
            return bool(is_uniform[rows[:, 1:] > 0].mean() >= MIN_UNIFORM_OBJECT_FRACTION)
        colours = np.array(self.palette)[rows] if self.palette else rows
        is_colour = self.is_rgb or self.palette
        return _looks_smoothed(colours, [colours >> shift & 255 for shift in (16, 8, 0)] if is_colour else [colours])


def _looks_smoothed(values: MaskValues, channels: list[MaskValues]) -> bool:
    """Return whether `values` are a few colours on black, apart from edges and noise."""
    is_black = np.max(channels, axis=0) < MAX_NOISE_LEVEL
    is_white = np.min(channels, axis=0) > 255 - MAX_NOISE_LEVEL
    if is_black.mean() < MIN_BLACK_FRACTION or is_black.all():
        return False
    counts = np.sort(np.unique(values[~is_black], return_counts=True)[1])
    is_binary = (is_black | is_white).mean() >= MIN_BINARY_FRACTION and is_white.any()
    return bool(is_binary or counts[-3:].sum() >= MIN_DOMINANT_FRACTION * counts.sum())


@dataclass(frozen=True)
class RunLengthMask:
    """A mask as exchanged with the browser. `runs` alternates an index into `classes` and a length, row-major."""

    width: int
    height: int
    runs: list[int]
    classes: list[str]

    @classmethod
    def from_values(cls, values: MaskValues, legend: Mapping[int, str], max_side: int | None = None) -> "RunLengthMask":
        """Encode `values`, subsampled if a side exceeds `max_side`. `legend` maps each value to its class."""
        stride = -(-max(values.shape) // max_side) if max_side else 1
        if min(values.shape) >= stride:
            values = values[stride // 2 :: stride, stride // 2 :: stride]
        legend_values = sorted(legend)
        run_values, run_lengths = find_runs(values)
        runs = np.column_stack([np.searchsorted(legend_values, run_values), run_lengths])
        return cls(values.shape[1], values.shape[0], runs.ravel().tolist(), [legend[value] for value in legend_values])

    def decode(self) -> MaskValues:
        """Return indices into `classes`, of shape (height, width). Raise InvalidImageError for invalid `runs`."""
        class_indices = self.runs[::2]
        run_lengths = self.runs[1::2]
        pixel_count = self.width * self.height
        is_valid = (
            len(class_indices) == len(run_lengths)
            and sum(run_lengths) == pixel_count
            and min(self.width, self.height, *self.runs) >= 0
            and 0 < pixel_count <= MAX_PIXELS
            and max(class_indices) <= MAX_MASK_VALUE
        )
        if not is_valid:
            raise InvalidImageError("the mask's runs do not add up to its size")
        return np.repeat(np.array(class_indices, np.uint16), run_lengths).reshape(self.height, self.width)


def decode_mask(data: bytes) -> StoredMask:
    """Decode a palette, RGB or single-channel image file into upright mask values. Transparent pixels become 0."""
    with translate_decoder_errors():
        image = open_image(data)
        is_lossy = image.format in ("JPEG", "MPO")
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "P":
            palette = _pack_rgb(np.array(image.getpalette("RGB"), np.uint8).reshape(-1, 3)).tolist()
            return StoredMask(np.asarray(image), False, (palette + [0] * 256)[:256], is_lossy)
        if len(image.getbands()) > 1:
            return StoredMask(_convert_to_colours(image), True, None, is_lossy)
        pixels = np.asarray(image.convert("L") if image.mode == "1" else image)
    return StoredMask(_convert_to_unsigned(pixels), False, None, is_lossy)


def _convert_to_colours(image: Image.Image) -> MaskValues:
    """Return 0xRRGGBB values. Pixels under half the highest opacity become 0, so antialiased edges do not grow."""
    max_alpha = int(np.asarray(image.getchannel("A")).max()) if "A" in image.getbands() else 255
    colours = np.empty((image.height, image.width), np.int32)
    strip_height = max(1, STRIP_PIXELS // image.width)
    for top in range(0, image.height, strip_height):
        bounds = 0, top, image.width, min(top + strip_height, image.height)
        strip = image if strip_height >= image.height else image.crop(bounds)
        if image.mode == "RGB" and not image.has_transparency_data:
            colours[top : top + strip_height] = _pack_rgb(np.asarray(strip))
        else:
            rgba = np.asarray(strip.convert("RGBA"))
            colours[top : top + strip_height] = _pack_rgb(rgba) * (rgba[..., 3] > max_alpha // 2)
    return colours


def encode_mask(values: MaskValues, colours: Mapping[int, int]) -> bytes:
    """Encode `values` as a PNG. An 8-bit mask gets `colours` (value to 0xRRGGBB) as its palette, if there are any."""
    is_16_bit = values.max() > 255
    image = Image.fromarray(values.astype(np.uint16 if is_16_bit else np.uint8))
    if colours and not is_16_bit:
        image.putpalette(b"".join(colours.get(value, value * 0x010101).to_bytes(3) for value in range(256)))
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()


def get_class_colour(class_index: int) -> int:
    """Return a colour as 0xRRGGBB. Consecutive indices are far apart in hue."""
    rgb = hsv_to_rgb(class_index * 0.618 % 1, 0.85, 1 - class_index % 3 * 0.2)
    return int.from_bytes(int(255 * channel) for channel in rgb)


def find_distinct_values(values: MaskValues) -> list[int]:
    """Return the sorted distinct values. Only the first pixel of each run is sorted, which is many times faster."""
    flattened = values.ravel()
    is_run_start = flattened[1:] != flattened[:-1]
    return sorted({int(flattened[0]), *np.unique(flattened[1:][is_run_start]).tolist()})


def remap_values(values: MaskValues, value_map: Mapping[int, int]) -> MaskValues:
    """Return a uint16 mask with each value replaced by its entry in `value_map`, which must contain them all."""
    run_values, run_lengths = find_runs(values)
    old_values = sorted(value_map)
    new_values = np.array([value_map[value] for value in old_values], np.uint16)
    return np.repeat(new_values[np.searchsorted(old_values, run_values)], run_lengths).reshape(values.shape)


def _convert_to_unsigned(pixels: NDArray[Any]) -> MaskValues:
    if pixels.dtype.kind == "u" and pixels.itemsize <= 2:
        return pixels
    values: MaskValues = np.nan_to_num(pixels).clip(0, MAX_MASK_VALUE).astype(np.uint16)
    if (values != pixels).any():
        raise InvalidImageError(f"a mask's values must be whole numbers from 0 to {MAX_MASK_VALUE}")
    return values


def find_runs(values: MaskValues) -> tuple[MaskValues, MaskValues]:
    """Return the value and the length of each run, in row-major order."""
    flattened = values.ravel()
    starts = np.flatnonzero(np.concatenate([[True], flattened[1:] != flattened[:-1]]))
    return flattened[starts], np.diff(starts, append=len(flattened))


def _pack_rgb(rgb: NDArray[np.uint8]) -> NDArray[np.int32]:
    red, green, blue = (rgb[..., channel].astype(np.int32) for channel in range(3))
    return red << 16 | green << 8 | blue
